"""Slots grouped by expert, for batches in which tokens share experts.

`order` lists the live slots by expert, in token order, with no padding. A list of row tiles starts with its
length, and then has a row of (expert, start, end) for each tile: places in `order`.
"""

import triton
import triton.language as tl

from .gemm import gemm_tile
from .numerics import narrow
from .operands import Rows, Slots, Stage, local_expert, place_of, to_fp8


@triton.jit(do_not_specialize=["tokens"])
def schedule(
    slots: Slots,
    tokens: int,
    order: tl.tensor,
    lists: tl.tuple,
    ROWS: tl.tuple,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each expert. Each counts all the slots, so none depends on another."""
    expert, lane, each = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BINS)
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, tokens * slots.TOP_K, BLOCK):
        named = local_expert(slots, (first + lane) // slots.TOP_K, (first + lane) % slots.TOP_K, tokens)
        counts += tl.histogram(tl.where(named < 0, slots.EXPERTS, named), BINS)
    earlier, count = tl.where(each < expert, counts, 0), tl.sum(tl.where(each == expert, counts, 0))
    start = tl.sum(earlier)

    for index in tl.static_range(len(lists)):
        before, own = tl.sum(tl.cdiv(earlier, ROWS[index])), tl.cdiv(count, ROWS[index])
        tl.store(lists[index], before + own, expert == slots.EXPERTS - 1)
        for first in range(0, own, BINS):
            entry, mine = lists[index] + 3 * (1 + before + first + each), first + each < own
            tl.store(entry, expert, mine)
            tl.store(entry + 1, start + (first + each) * ROWS[index], mine)
            tl.store(entry + 2, start + count, mine)

    if count > 0:
        for first in range(0, tokens * slots.TOP_K, BLOCK):
            slot = first + lane
            chosen = local_expert(slots, slot // slots.TOP_K, slot % slots.TOP_K, tokens) == expert
            tl.store(order + start + tl.cumsum(chosen.to(tl.int32), 0) - 1, slot, chosen)
            start += tl.sum(chosen.to(tl.int32))


@triton.jit
def grouped_gemm(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    CHIPLETS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (stage.target.COLUMNS + stage.OUTPUTS - 1) // stage.OUTPUTS * stage.SPLITS
    count = tl.load(row_tiles)
    # The hardware deals programs to chiplets in turn. Undo that, so that neighbouring tiles share an L2.
    share, turn = tl.cdiv(count * ACROSS, CHIPLETS), tl.program_id(0) // CHIPLETS
    tile = tl.program_id(0) % CHIPLETS * share + turn
    if (turn < share) & (tile < count * ACROSS):
        # GROUP row tiles take each weight tile in turn, while it is still in cache.
        first = tile // (GROUP * ACROSS) * GROUP
        height = tl.minimum(count - first, GROUP)
        tile %= GROUP * ACROSS
        entry, across = row_tiles + 3 * (1 + first + tile % height), tile // height
        place = tl.load(entry + 1) + tl.arange(0, stage.ROWS)
        live = place < tl.load(entry + 2)
        slot = tl.load(order + place, live, 0)
        gemm_tile(
            stage,
            slots,
            place_of(slots, tl.load(entry)),
            slot,
            live,
            across // stage.SPLITS,
            across % stage.SPLITS,
        )


@triton.jit(do_not_specialize=["tokens"])
def sum_slots(
    partial: Rows,
    out: Rows,
    slots: Slots,
    tokens: int,
    SPLITS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = tl.arange(0, slots.BLOCK_K * SPLITS)[None, :]
    live, inside = local_expert(slots, token, part // SPLITS, tokens) >= 0, column < out.COLUMNS
    rows = partial.data + (token * (slots.TOP_K * SPLITS) + part) * partial.strides[0]
    values = tl.load(rows[:, :, None] + column[None, None, :], live[:, :, None] & inside[None, None, :], 0.0)
    total = narrow(tl.sum(values.to(tl.float32), 1), out.data.dtype.element_ty)
    tl.store(out.data + token * out.strides[0] + column[None, :], total, (token < tokens) & inside[None, :])


@triton.jit(do_not_specialize=["tokens"])
def quantize(
    source: Rows, target: Rows, tokens: int, BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (token < tokens)[:, None] & (column < source.COLUMNS)
    at = source.data + token[:, None] * source.strides[0] + column.to(tl.int64) * source.strides[1]
    values = to_fp8(tl.load(at, mask, 0.0).to(tl.float32), target, token, tl.program_id(1), token < tokens)
    tl.store(target.data + token[:, None] * target.strides[0] + column, values, mask)
