"""Radeon cards. From triton_kernels' search for MXFP4, and vLLM's tuned files for the R9700."""

import functools

from ...base import Tile
from ..problem import Problem

tile = functools.partial(Tile, "grouped")


def tiles(problem: Problem) -> list[Tile]:
    return _decode(problem) if problem.is_decode else _prefill(problem)


def _decode(problem: Problem) -> list[Tile]:
    format, rows = problem.gemm.format, problem.rows(64)
    streaming = functools.partial(tile, non_temporal=rows <= 32)
    depth = 512 if format.is_packed else 256
    split = streaming(rows, 16, depth, 4, 1, split_k=4) if problem.first else streaming(rows, 128, 128, 8, 1)
    if format.is_packed:
        deep, shallow = streaming(rows, 64, 512, 4, 1), tile(rows, 64, 128, 4, 2)
        # RDNA 3 holds each operand twice, so the deep tile spills a little there.
        return [deep, shallow, split] if problem.profile.fp8 and rows == 16 else [shallow, deep, split]
    if format.is_fp8:
        return [streaming(rows, 128, 128, 8, 2), tile(rows, 64, 64, 4, 2, waves_per_eu=4), split]
    return [streaming(rows, 64, 128 if rows <= 16 else 64, 4, 2), tile(rows, 64, 64, 4, 1), split]


def _prefill(problem: Problem) -> list[Tile]:
    format, rows = problem.gemm.format, problem.rows(64)
    shorter = tile(min(rows, 32), 128, 128, 4, 2, waves_per_eu=2, non_temporal=problem.rows(128) <= 32)
    if format.is_packed:
        deep, shallow = tile(rows, 128, 128, 8, 1), tile(rows, 128, 64, 8, 2)
        spills = format.name == "Q3_K" and not problem.profile.fp8  # on RDNA 3, at the deep tile
        return [shallow, deep, shorter] if spills else [deep, shallow, shorter]
    if format.is_fp8:
        stages = 2 if problem.fp8_activations else 1  # widened weights leave no registers for a second
        return [tile(min(rows, 32), 128, 128, 8, stages), tile(rows, 128, 128, 8, 1), shorter]
    return [tile(problem.rows(128), 128, 32, 8, 2), tile(rows, 128, 64, 4, 1), shorter]
