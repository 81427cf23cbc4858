"""Instinct cards. From vLLM's tuned files for gfx942, and from AITER's and triton_kernels' tables."""

import functools

from ...base import Tile
from ..problem import Problem

tile = functools.partial(Tile, "grouped")  # BLOCK_M, BLOCK_N, BLOCK_K, warps, stages


def tiles(problem: Problem) -> list[Tile]:
    return _decode(problem) if problem.is_decode else _prefill(problem)


def _decode(problem: Problem) -> list[Tile]:
    """Offer tiles for a small batch. It waits on memory, so a step reads 128 to 256 bytes of each row."""
    format = problem.gemm.format
    rows = problem.rows(64)
    # Where an expert is likely to be read only once, its weights need not stay in cache.
    streaming = functools.partial(tile, non_temporal=rows <= 32)
    if problem.first:
        split = streaming(rows, 32, 256, 4, 1, split_k=4)
    else:
        split = streaming(rows, 128, 256 if format.is_packed else 128, 4, 1)
    if format.family == "mxfp4" and problem.profile.native_fp4:
        return [streaming(rows, 64, 512, 4, 2), tile(rows, 128, 128, 4, 2, waves_per_eu=3), split]
    if format.is_packed:
        return [streaming(rows, 64, 256, 4, 1), tile(rows, 128, 128, 4, 2, kpack=2), split]
    depth = 256 if format.is_fp8 else 128
    if rows > 16:
        depth //= 2
    return [streaming(rows, 64, depth, 4, 2, kpack=2), tile(rows, 64, depth // 2, 4, 2), split]


def _prefill(problem: Problem) -> list[Tile]:
    """Offer tiles for a large batch, which waits on arithmetic. The largest tiles spill with kpack=2."""
    format = problem.gemm.format
    rows = problem.rows(128)
    tallest = problem.rows(256)
    warps = 8 if rows == 128 else 4
    shorter = tile(
        max(16, rows // 2), 128, 128, 4, 2, kpack=2, waves_per_eu=2, non_temporal=rows <= 64, pingpong=True
    )
    if format.family == "mxfp4" and problem.profile.native_fp4:
        return [tile(min(rows, 64), 256, 256, 8, 2), tile(min(rows, 64), 512, 256, 8, 2), shorter]
    if format.is_packed:
        return [tile(rows, 128, 64, warps, 2, kpack=2), tile(rows, 128, 128, warps, 1), shorter]
    if problem.fp8_activations and format.scale_block:
        # With 256 weight rows, the first GEMM holds a whole block of its outputs, and quantises them itself.
        return [tile(rows, 128, 128, warps, 2), tile(rows, 256, 128, 8, 2, kpack=2), shorter]
    depth = 128 if problem.fp8_activations or format.scale_block else 64
    square = tile(rows, 128, depth, warps, 2, kpack=2)
    large = tile(tallest, 256, depth, 8, 2, pingpong=True)
    copies_past_registers = problem.profile.direct_to_shared and format.is_dense
    if problem.fp8_activations or (copies_past_registers and rows == 128):
        return [tile(rows, 256, depth, 8, 2), large if tallest > rows else square, shorter]
    return [square, large, shorter]
