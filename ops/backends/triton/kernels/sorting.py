"""Bitonic networks over the rows of [rows, n] integers.

`tl.sort` and `tl.topk` would do the same. But they exchange values by an xor reduction, which Triton's
interpreter runs one element at a time.
"""

import triton
import triton.language as tl


@triton.jit
def _merged(keys: tl.tensor, DISTANCE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Sort bitonic runs of 2 * DISTANCE keys, so that RUN keys descend and the next RUN ascend."""
    if DISTANCE == 0:
        return keys
    else:
        pairs = tl.reshape(keys, (keys.numel // (2 * DISTANCE), 2, DISTANCE))
        # A pair's sum, less one key, is the other key, even if the sum overflows.
        others = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)
        place = tl.arange(0, keys.shape[1])[None, :]
        first_of_pair = (place & DISTANCE) == 0
        descending = (place & RUN) == 0
        takes_larger = first_of_pair == descending
        is_larger = keys > others
        return _merged(tl.where(is_larger == takes_larger, keys, others), DISTANCE // 2, RUN)


@triton.jit
def sorted_runs(keys: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Sort each row in runs: the first RUN keys descend, the next RUN ascend, and so on."""
    if RUN == 1:
        return keys
    else:
        return _merged(sorted_runs(keys, RUN // 2), RUN // 2, RUN)


@triton.jit
def _halved(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Drop half of the keys at a time, from `sorted_runs` of K, until each row has its K largest."""
    if keys.shape[1] == K:
        return keys
    else:
        # The larger of each pair, from a descending run and an ascending one, are the K largest of the two.
        larger = tl.max(tl.reshape(keys, (keys.numel // (2 * K), 2, K)), 1)
        larger = tl.reshape(larger, (keys.shape[0], keys.shape[1] // 2))
        return _halved(_merged(larger, K // 2, K), K)


@triton.jit
def largest(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Return each row's K largest keys, in descending order."""
    return _halved(sorted_runs(keys, K), K)
