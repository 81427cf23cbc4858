"""Many tokens. Expert e's slots are `order[starts[e]:starts[e + 1]]`, in token order, with no padding."""

import triton
import triton.language as tl

from .gemm import gemm_tile
from .operands import Rows, Slots, Stage, local_expert, sum_slots, to_fp8


@triton.jit(do_not_specialize=["tokens"])
def group_slots(slots: Slots, tokens: int, order: tl.tensor, starts: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program for each expert. Each counts the slots before its own, so none depends on another."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, tokens * slots.TOP_K, BLOCK):
        slot = first + lane
        named = local_expert(slots, slot // slots.TOP_K, slot % slots.TOP_K, tokens)
        earlier += ((named >= 0) & (named < expert)).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(starts + expert, end)
    for first in range(0, tokens * slots.TOP_K, BLOCK):
        slot = first + lane
        mine = local_expert(slots, slot // slots.TOP_K, slot % slots.TOP_K, tokens) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, slot, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(starts + slots.EXPERTS, end, expert == slots.EXPERTS - 1)


@triton.jit
def prefill_gemm(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    starts: tl.tensor,
    BLOCK_EXPERTS: tl.constexpr,
    CHIPLETS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (stage.target.COLUMNS + stage.OUTPUTS - 1) // stage.OUTPUTS
    each = tl.arange(0, BLOCK_EXPERTS)
    counts = tl.load(starts + each + 1, each < slots.EXPERTS, 0) - tl.load(
        starts + each, each < slots.EXPERTS, 0
    )
    tiles = tl.cdiv(counts, stage.ROWS) * COLUMN_TILES
    total = tl.sum(tiles)

    # The hardware deals programs to chiplets in turn. Undo that, so that neighbouring tiles share an L2.
    share = tl.cdiv(total, CHIPLETS)
    turn = tl.program_id(0) // CHIPLETS
    tile = tl.program_id(0) % CHIPLETS * share + turn
    if (turn < share) & (tile < total):
        passed = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(passed.to(tl.int32))
        tile -= tl.sum(tl.where(passed, tiles, 0))
        start, end = tl.load(starts + expert), tl.load(starts + expert + 1)

        # GROUP row tiles take each weight tile in turn, while it is still in cache.
        first = tile // (GROUP * COLUMN_TILES) * GROUP
        height = tl.minimum(tl.cdiv(end - start, stage.ROWS) - first, GROUP)
        tile %= GROUP * COLUMN_TILES
        place = start + (first + tile % height) * stage.ROWS + tl.arange(0, stage.ROWS)
        gemm_tile(
            stage, slots, expert, tl.load(order + place, place < end, 0), place < end, tile // height, ""
        )


@triton.jit(do_not_specialize=["tokens"])
def prefill_sum(
    partial: Rows, out: Rows, slots: Slots, tokens: int, BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    sum_slots(partial, out, slots, token, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tokens)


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
