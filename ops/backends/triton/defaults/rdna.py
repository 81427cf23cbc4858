"""Radeon cards. From triton_kernels' search for MXFP4, and vLLM's tuned files for the R9700."""

import functools

from ...base import Tile
from ..problem import Problem

tile = functools.partial(Tile, "grouped")  # BLOCK_M, BLOCK_N, BLOCK_K, warps, stages


def tiles(problem: Problem) -> list[Tile]:
    return _decode(problem) if problem.is_decode else _prefill(problem)


def _decode(problem: Problem) -> list[Tile]:
    """Offer tiles for a small batch, which waits on memory."""
    format = problem.gemm.format
    rows = problem.rows(64)
    # Where an expert is likely to be read only once, its weights need not stay in cache.
    streaming = functools.partial(tile, non_temporal=rows <= 32)
    if problem.first:
        split = streaming(rows, 16, 512 if format.is_packed else 256, 4, 1, split_k=4)
    else:
        split = streaming(rows, 128, 128, 8, 1)
    if format.is_packed:
        deep = streaming(rows, 64, 512, 4, 1)
        shallow = tile(rows, 64, 128, 4, 2)
        # RDNA 3 holds each operand twice, so the deep tile spills a little there.
        if _is_rdna3(problem) or rows > 16:
            return [shallow, deep, split]
        return [deep, shallow, split]
    if format.is_fp8:
        return [streaming(rows, 128, 128, 8, 2), tile(rows, 64, 64, 4, 2, waves_per_eu=4), split]
    return [streaming(rows, 64, 128 if rows <= 16 else 64, 4, 2), tile(rows, 64, 64, 4, 1), split]


def _prefill(problem: Problem) -> list[Tile]:
    """Offer tiles for a large batch, which waits on arithmetic."""
    format = problem.gemm.format
    rows = problem.rows(64)
    shorter = tile(min(rows, 32), 128, 128, 4, 2, waves_per_eu=2, non_temporal=problem.rows(128) <= 32)
    if format.is_packed:
        deep = tile(rows, 128, 128, 8, 1)
        shallow = tile(rows, 128, 64, 8, 2)
        deep_spills = format.register_heavy and _is_rdna3(problem)
        return [shallow, deep, shorter] if deep_spills else [deep, shallow, shorter]
    if format.is_fp8:
        stages = 2 if problem.fp8_activations else 1  # widened weights leave no registers for a second
        return [tile(min(rows, 32), 128, 128, 8, stages), tile(rows, 128, 128, 8, 1), shorter]
    return [tile(problem.rows(128), 128, 32, 8, 2), tile(rows, 128, 64, 4, 1), shorter]


def _is_rdna3(problem: Problem) -> bool:
    return problem.profile.fp8 is None  # FP8 came with RDNA 4
