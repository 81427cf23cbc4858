"""The launches that route a batch and group its slots by expert. kernels/schedule.py has the layout."""

from collections.abc import Iterator

import torch

from ..base import JOINED_TOKENS
from .kernels.gate import gate_and_route
from .kernels.operands import Slots
from .kernels.schedule import SCANNED_BINS, Schedule, count_slots, route_and_schedule, scan_counts, schedule
from .launch import Launch, cdiv, next_power_of_2

# The slots that a program sorts: in a batch that fits the first size, and in any other.
SMALL_BLOCK = 256
BLOCK = 1024


def empty_schedule(slots: Slots, tokens: int, heights: tuple[int, int]) -> Schedule:
    """Allocate a batch's schedule, for row tiles of those heights in the two GEMMs."""
    count = tokens * slots.TOP_K.value
    most_hit = min(slots.EXPERTS.value, count)
    order = slots.ids.new_empty((count,), dtype=torch.int32)

    def row_tiles(height: int) -> torch.Tensor:
        # Each expert that is hit wastes less than one row tile. The list's first row holds its length.
        most_tiles = (count + most_hit * (height - 1)) // height
        return order.new_empty((1 + most_tiles, 3))

    return Schedule(
        order=order, up_tiles=row_tiles(heights[0]), down_tiles=row_tiles(heights[1]), heights=heights
    )


def schedule_launches(slots: Slots, tokens: int, into: Schedule, router: Launch | None) -> Iterator[Launch]:
    """Yield the fewest launches that fill a schedule.

    A `router` must first fill the slots' ids and weights. For a small batch, its launch schedules too.
    """
    bins = next_power_of_2(max(slots.EXPERTS.value, SCANNED_BINS.value))
    arguments = dict(slots=slots, tokens=tokens, into=into, BINS=bins)
    # This goes by the end of the batch's range of token counts, so that a range has one set of kernels.
    most_slots = next_power_of_2(tokens) * slots.TOP_K.value
    is_one_block = most_slots <= BLOCK
    block = SMALL_BLOCK if most_slots <= SMALL_BLOCK else BLOCK
    if router is not None:
        has_gate = router.kernel is gate_and_route
        if has_gate and is_one_block:
            yield router._replace(arguments=router.arguments | arguments | dict(BLOCK=block))
            return
        if not has_gate and tokens <= JOINED_TOKENS:
            waves = max(4, next_power_of_2(tokens))
            one_program = dict(BLOCK_TOKENS=waves, num_warps=waves)
            yield Launch(route_and_schedule, (1,), router.arguments | arguments | one_program)
            return
        yield router
    if is_one_block:
        yield Launch(schedule, (1,), dict(arguments, counts=None, BLOCK=block, num_warps=8))
    else:
        yield from _launches_by_block(slots, tokens, into, bins)


def _launches_by_block(slots: Slots, tokens: int, into: Schedule, bins: int) -> Iterator[Launch]:
    """Schedule a batch of several blocks: count each block, add up the counts, and sort each block."""
    blocks = cdiv(len(into.order), BLOCK)
    counts = into.order.new_empty((blocks + 1, bins))
    of_a_block = dict(slots=slots, tokens=tokens, counts=counts, BINS=bins, BLOCK=BLOCK, num_warps=8)
    yield Launch(count_slots, (blocks,), of_a_block)
    of_the_scan = dict(counts=counts, blocks=blocks, BINS=bins, num_warps=4)
    yield Launch(scan_counts, (bins // SCANNED_BINS.value,), of_the_scan)
    yield Launch(schedule, (blocks,), dict(of_a_block, into=into))
