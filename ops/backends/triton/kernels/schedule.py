"""A counting sort of the slots by expert. Its work is linear in the slots.

`order` lists the live slots by expert, in token order, with no padding. A list of row tiles starts with its
length, and then has a row of (expert, start, end) for each tile: entries in `order`.

A program sorts one block of slots. If there are several, two launches first count each block's slots by
expert, and turn those into the counts of all earlier blocks, with the totals in a last row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....formats.device import Pointer
from .operands import Slots, local_expert, to_local
from .router import Logits, Rule, choose
from .sorting import sorted_runs

# The part of the counts that a program of `scan_counts` takes at a time. There is a bin for each expert.
SCANNED_BLOCKS = tl.constexpr(8)
SCANNED_BINS = tl.constexpr(64)


class Schedule(NamedTuple):
    """A schedule is the sorted slots, and a list of row tiles for each of the two GEMMs."""

    order: Pointer
    up_tiles: Pointer
    down_tiles: Pointer
    heights: tuple[int, int]  # of the two GEMMs' tiles; not constants, so that all candidates share a kernel


@triton.jit
def _block_of_experts(slots: Slots, tokens: int, block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the expert of each slot in a block, or -1 where it is idle."""
    slot = block * BLOCK + tl.arange(0, BLOCK)
    return local_expert(slots, slot // slots.TOP_K, slot % slots.TOP_K, tokens)


@triton.jit
def _histogram(experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)


@triton.jit(do_not_specialize=["tokens"])
def count_slots(
    slots: Slots, tokens: int, counts: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Count one block's slots by expert, into that block's row of `counts`."""
    own = _histogram(_block_of_experts(slots, tokens, tl.program_id(0), BLOCK), BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), own)


@triton.jit(do_not_specialize=["blocks"])
def scan_counts(counts: tl.tensor, blocks: int, BINS: tl.constexpr) -> None:
    """Replace each block's counts by the sum of all earlier blocks', and add a row of totals."""
    columns = counts + tl.program_id(0) * SCANNED_BINS + tl.arange(0, SCANNED_BINS)
    total = tl.zeros((SCANNED_BINS,), tl.int32)
    for first in range(0, blocks, SCANNED_BLOCKS):
        block = (first + tl.arange(0, SCANNED_BLOCKS))[:, None]
        own = tl.load(columns[None, :] + block * BINS, block < blocks, 0)
        tl.store(columns[None, :] + block * BINS, total[None, :] + tl.cumsum(own, 0) - own, block < blocks)
        total += tl.sum(own, 0)
    tl.store(columns + blocks * BINS, total)


@triton.jit
def _exclusive_sum(counts: tl.tensor) -> tl.tensor:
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
    """Sort this program's slots by expert, and write them and their row tiles to the schedule.

    `slot` counts from `base`, and is under 2 ** 16.
    """
    BLOCK: tl.constexpr = experts.shape[0]
    # For each expert: its slots in this block, in earlier blocks, and in all.
    own = _histogram(experts, BINS)
    earlier = tl.zeros_like(own)
    totals = own
    if counts is not None:
        earlier = tl.load(counts + tl.program_id(0) * BINS + tl.arange(0, BINS))
        totals = tl.load(counts + tl.num_programs(0) * BINS + tl.arange(0, BINS))

    # A key is an expert and then a slot, with idle slots last. The network descends, so it gets them negated.
    keys = (tl.where(experts < 0, BINS, experts) << 16) | slot
    keys = -tl.reshape(sorted_runs(-keys[None, :], BLOCK), (BLOCK,))
    live = (keys >> 16) < BINS
    expert = tl.minimum(keys >> 16, BINS - 1)
    rank = tl.arange(0, BLOCK) + tl.gather(earlier - _exclusive_sum(own), expert, 0)  # in its expert's slots
    start = tl.gather(_exclusive_sum(totals), expert, 0)
    end = start + tl.gather(totals, expert, 0)
    tl.store(into.order + start + rank, base + (keys & 0xFFFF), live)

    # For each of the two GEMMs, the slot that opens a row tile lists it.
    for gemm in tl.static_range(2):
        row_tiles = into.up_tiles if gemm == 0 else into.down_tiles
        height = into.heights[gemm]
        tiles = tl.cdiv(totals, height)
        tl.store(row_tiles, tl.sum(tiles), base == 0)
        entry = row_tiles + 3 * (1 + tl.gather(_exclusive_sum(tiles), expert, 0) + rank // height)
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
    """Sort a batch's slots into the schedule, with one program for each block."""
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
    """Route a small batch and schedule its slots, in one program."""
    BLOCK: tl.constexpr = BLOCK_TOKENS * rule.CHOICES
    first = tl.zeros((), tl.int32)
    chosen = choose(logits, rule, padding, padding_stride, weights, ids, tokens, first, BLOCK_TOKENS)
    lane = tl.arange(0, BLOCK)
    slot = lane // rule.CHOICES * slots.TOP_K + lane % rule.CHOICES
    _place(to_local(slots, tl.reshape(chosen, (BLOCK,))), slot, first, into, None, BINS)
