"""Bitonic networks over the rows of [rows, n] integers.

Triton's own exchange values by an xor reduction, which its interpreter runs one element at a time.
"""

import triton
import triton.language as tl


@triton.jit
def _merged(keys: tl.tensor, DISTANCE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Bitonic runs of 2 * DISTANCE become sorted. Each RUN keys descend, and the next RUN ascend."""
    if DISTANCE == 0:
        return keys
    else:
        pairs = tl.reshape(keys, (keys.numel // (2 * DISTANCE), 2, DISTANCE))
        others = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)  # an overflow cancels
        place = tl.arange(0, keys.shape[1])[None, :]
        takes_larger = ((place & DISTANCE) == 0) == ((place & RUN) == 0)
        return _merged(tl.where((keys > others) == takes_larger, keys, others), DISTANCE // 2, RUN)


@triton.jit
def sorted_runs(keys: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The first RUN keys descend, the next RUN ascend, and so on."""
    if RUN == 1:
        return keys
    else:
        return _merged(sorted_runs(keys, RUN // 2), RUN // 2, RUN)


@triton.jit
def _halved(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if keys.shape[1] == K:
        return keys
    else:
        # The larger of each pair, from a descending run and an ascending one, are the K largest of the two.
        larger = tl.max(tl.reshape(keys, (keys.numel // (2 * K), 2, K)), 1)
        return _halved(_merged(tl.reshape(larger, (keys.shape[0], keys.shape[1] // 2)), K // 2, K), K)


@triton.jit
def largest(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """[rows, K], descending."""
    return _halved(sorted_runs(keys, K), K)
