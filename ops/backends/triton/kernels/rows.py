"""Kernels that read no weights: the sum over each token's slots, and quantising."""

import triton
import triton.language as tl

from .numerics import narrow
from .operands import Rows, Slots, local_expert, to_fp8


@triton.jit(do_not_specialize=["tokens"])
def sum_slots(
    partial: Rows,
    out: Rows,
    shared: tl.tensor,
    slots: Slots,
    tokens: int,
    SPLIT_K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up each token's live slots. `shared` is the shared expert's contiguous result, or None."""
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = tl.arange(0, slots.CHOICES * SPLIT_K)[None, :]  # each slot has SPLIT_K rows of partial sums
    live = local_expert(slots, token, part // SPLIT_K, tokens) >= 0
    inside = column < out.COLUMNS
    rows = partial.data + (token * (slots.TOP_K * SPLIT_K) + part) * partial.strides[0]
    values = tl.load(rows[:, :, None] + column[None, None, :], live[:, :, None] & inside[None, None, :], 0.0)
    total = tl.sum(values.to(tl.float32), 1)
    real = (token < tokens) & inside[None, :]
    if shared is not None:
        total += tl.load(shared + token * out.COLUMNS + column[None, :], real, 0.0).to(tl.float32)
    at = out.data + token * out.strides[0] + column[None, :]
    tl.store(at, narrow(total, out.data.dtype.element_ty), real)


@triton.jit(do_not_specialize=["count"])
def quantize(
    source: Rows,
    target: Rows,
    slots: Slots,
    count: int,
    BY_SLOT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Round `count` rows to FP8. With BY_SLOT there is a row for each slot, and idle ones are skipped.

    BY_SLOT says what `slots is not None` would, since Triton 3.6 cannot compare a tuple that holds a None.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    live = row < count
    if BY_SLOT:
        live = local_expert(slots, row // slots.TOP_K, row % slots.TOP_K, count // slots.TOP_K) >= 0
    mask = live[:, None] & (column < source.COLUMNS)
    at = source.data + row[:, None] * source.strides[0] + column.to(tl.int64) * source.strides[1]
    values = to_fp8(tl.load(at, mask, 0.0).to(tl.float32), target, row, tl.program_id(1), live)
    tl.store(target.data + row[:, None] * target.strides[0] + column, values, mask)
