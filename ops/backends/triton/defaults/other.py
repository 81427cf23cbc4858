"""NVIDIA cards, cards that the table lacks, and fp32 on any card."""

import functools

from ...base import Tile
from ..problem import Problem

tile = functools.partial(Tile, "grouped")  # BLOCK_M, BLOCK_N, BLOCK_K, warps, stages


def tiles(problem: Problem) -> list[Tile]:
    """Offer cautious tiles, with larger ones and a deeper pipeline on Hopper."""
    if problem.shape.dtype == "fp32":
        return [_fp32(problem)]
    is_hopper = problem.profile.arch == "sm_90"
    stages = 4 if is_hopper and not problem.gemm.format.is_packed else 2
    if problem.is_decode:
        return _decode(problem, stages)
    return _prefill(problem, stages, is_hopper)


def _fp32(problem: Problem) -> Tile:
    """Return a narrow tile. Without a matrix instruction, a wide one spills."""
    if problem.is_decode:
        return tile(problem.rows(64), 32, 32, 4)
    return tile(problem.rows(64), 64, 32, 8)


def _decode(problem: Problem, stages: int) -> list[Tile]:
    rows = problem.rows(64)
    deep = tile(rows, 32, 256, 4, 2, split_k=4 if problem.first else 1)
    return [tile(rows, 64, 128, 4, stages), tile(rows, 128, 128, 4, 2, non_temporal=True), deep]


def _prefill(problem: Problem, stages: int, is_hopper: bool) -> list[Tile]:
    depth = 128 if problem.fp8_activations else 64
    if is_hopper:
        rows = problem.rows(128)
        usual = tile(rows, 128, depth, 8 if rows == 128 else 4, stages)
        other_width = tile(rows, 256, depth, 8, min(stages, 3))
    else:
        rows = problem.rows(64)
        usual = tile(rows, 128, depth, 8, stages)
        other_width = tile(rows, 64, depth, 4, stages)
    shorter = tile(max(16, rows // 2), 128, 128, 4, 2)
    return [usual, other_width, shorter]
