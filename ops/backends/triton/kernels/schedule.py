"""A counting sort of the slots by expert. Its work is linear in the slots.

`order` lists the live slots by expert, in token order, with no padding. A list of row tiles starts with its
length, and then has a row of (expert, start, end) for each tile: entries in `order`.

A program sorts one block of slots. If there are several, two launches first count each block's slots by
expert, and turn those into the counts of all earlier blocks, with the totals in a last row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .operands import Slots, local_expert, to_local
from .router import Logits, Rule, choose
from .sorting import sorted_runs

SCANNED_BLOCKS, SCANNED_BINS = tl.constexpr(8), tl.constexpr(64)


class Schedule(NamedTuple):
    order: Any
    up_tiles: Any
    down_tiles: Any
    heights: tuple[int, int]  # of the two GEMMs' tiles; not constants, so that all candidates share a kernel


@triton.jit
def _block_of_experts(slots: Slots, tokens: int, block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    slot = block * BLOCK + tl.arange(0, BLOCK)
    return local_expert(slots, slot // slots.TOP_K, slot % slots.TOP_K, tokens)


@triton.jit
def _histogram(experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)


@triton.jit(do_not_specialize=["tokens"])
def count_slots(
    slots: Slots, tokens: int, counts: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    own = _histogram(_block_of_experts(slots, tokens, tl.program_id(0), BLOCK), BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), own)


@triton.jit(do_not_specialize=["blocks"])
def scan_counts(counts: tl.tensor, blocks: int, BINS: tl.constexpr) -> None:
    columns = counts + tl.program_id(0) * SCANNED_BINS + tl.arange(0, SCANNED_BINS)
    total = tl.zeros((SCANNED_BINS,), tl.int32)
    for first in range(0, blocks, SCANNED_BLOCKS):
        block = (first + tl.arange(0, SCANNED_BLOCKS))[:, None]
        own = tl.load(columns[None, :] + block * BINS, block < blocks, 0)
        tl.store(columns[None, :] + block * BINS, total[None, :] + tl.cumsum(own, 0) - own, block < blocks)
        total += tl.sum(own, 0)
    tl.store(columns + blocks * BINS, total)


@triton.jit
def _before(counts: tl.tensor) -> tl.tensor:
    return tl.cumsum(counts, 0) - counts


@triton.jit
def _place(
    experts: tl.tensor,
    slot: tl.tensor,
    base: tl.tensor,
    into: Schedule,
    counts: tl.tensor,
    BINS: tl.constexpr,
) -> None:
    """`slot` counts from `base`, and is under 2 ** 16."""
    BLOCK: tl.constexpr = experts.shape[0]
    own = _histogram(experts, BINS)
    earlier, totals = tl.zeros_like(own), own
    if counts is not None:
        earlier = tl.load(counts + tl.program_id(0) * BINS + tl.arange(0, BINS))
        totals = tl.load(counts + tl.num_programs(0) * BINS + tl.arange(0, BINS))

    keys = tl.where(experts < 0, BINS, experts) << 16 | slot
    keys = -tl.reshape(sorted_runs(-keys[None, :], BLOCK), (BLOCK,))
    live, expert = keys >> 16 < BINS, tl.minimum(keys >> 16, BINS - 1)
    rank = tl.arange(0, BLOCK) + tl.gather(earlier - _before(own), expert, 0)  # among its expert's slots
    start = tl.gather(_before(totals), expert, 0)
    end = start + tl.gather(totals, expert, 0)
    tl.store(into.order + start + rank, base + (keys & 0xFFFF), live)

    # The slot that opens a row tile lists it.
    for index in tl.static_range(2):
        listed, height = into.down_tiles if index else into.up_tiles, into.heights[index]
        tiles = tl.cdiv(totals, height)
        tl.store(listed, tl.sum(tiles), base == 0)
        entry = listed + 3 * (1 + tl.gather(_before(tiles), expert, 0) + rank // height)
        opens = live & (rank % height == 0)
        tl.store(entry, expert, opens)
        tl.store(entry + 1, start + rank, opens)
        tl.store(entry + 2, end, opens)


@triton.jit
def schedule_block(
    slots: Slots,
    tokens: int,
    into: Schedule,
    counts: tl.tensor,
    block: tl.tensor,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sort one block of slots into the schedule. `counts` is None if it is the only block."""
    experts = _block_of_experts(slots, tokens, block, BLOCK)
    _place(experts, tl.arange(0, BLOCK), block * BLOCK, into, counts, BINS)


@triton.jit(do_not_specialize=["tokens"])
def schedule(
    slots: Slots, tokens: int, into: Schedule, counts: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    schedule_block(slots, tokens, into, counts, tl.program_id(0), BINS, BLOCK)


@triton.jit(do_not_specialize=["tokens", "padding_stride"], do_not_specialize_on_alignment=["padding"])
def route_and_schedule(
    logits: Logits,
    rule: Rule,
    padding: tl.tensor,
    padding_stride: int,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: int,
    slots: Slots,
    into: Schedule,
    BINS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """One program, for a small batch."""
    BLOCK: tl.constexpr = BLOCK_TOKENS * rule.CHOICES
    first = tl.zeros((), tl.int32)
    chosen = choose(logits, rule, padding, padding_stride, weights, ids, tokens, first, BLOCK_TOKENS)
    lane = tl.arange(0, BLOCK)
    slot = lane // rule.CHOICES * slots.TOP_K + lane % rule.CHOICES
    _place(to_local(slots, tl.reshape(chosen, (BLOCK,))), slot, first, into, None, BINS)
