"""NVIDIA cards, cards that the table lacks, and fp32 on any card."""

import functools

from ...base import Tile
from ..problem import Problem

tile = functools.partial(Tile, "grouped")


def tiles(problem: Problem) -> list[Tile]:
    if problem.shape.dtype == "fp32":
        # Without a matrix instruction, a wide tile spills.
        columns = 32 if problem.is_decode else 64
        return [tile(problem.rows(64), columns, 32, 4 if problem.is_decode else 8)]
    format, hopper = problem.gemm.format, problem.profile.arch == "sm_90"
    stages = 4 if hopper and not format.is_packed else 2
    if problem.is_decode:
        rows = problem.rows(64)
        deep = tile(rows, 32, 256, 4, 2, split_k=4 if problem.first else 1)
        return [tile(rows, 64, 128, 4, stages), tile(rows, 128, 128, 4, 2, non_temporal=True), deep]
    rows, depth = problem.rows(128 if hopper else 64), 128 if problem.fp8_activations else 64
    return [
        tile(rows, 128, depth, 8 if rows == 128 or not hopper else 4, stages),
        tile(rows, 256 if hopper else 64, depth, 8 if hopper else 4, min(stages, 3)),
        tile(max(16, rows // 2), 128, 128, 4, 2),
    ]
