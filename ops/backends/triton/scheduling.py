"""The launches that route a batch and group its slots by expert. kernels/schedule.py has the layout."""

from collections.abc import Iterator

import torch

from ..base import JOINED_TOKENS
from .kernels.gate import gate_and_route
from .kernels.operands import Slots
from .kernels.schedule import SCANNED_BINS, Schedule, count_slots, route_and_schedule, scan_counts, schedule
from .launch import Launch, cdiv, next_power_of_2

SMALL_BLOCK, BLOCK = 256, 1024  # slots that a program sorts


def empty_schedule(slots: Slots, tokens: int, heights: tuple[int, int]) -> Schedule:
    count, experts = tokens * slots.TOP_K.value, slots.EXPERTS.value
    order = slots.ids.new_empty((count,), dtype=torch.int32)
    # Each expert that is hit wastes less than one row tile.
    up, down = (
        order.new_empty((1 + (count + min(experts, count) * (rows - 1)) // rows, 3)) for rows in heights
    )
    return Schedule(order=order, up_tiles=up, down_tiles=down, heights=heights)


def schedule_launches(slots: Slots, tokens: int, into: Schedule, router: Launch | None) -> Iterator[Launch]:
    """`router` fills the slots' ids and weights, unless they are given."""
    arguments = dict(
        slots=slots,
        tokens=tokens,
        into=into,
        BINS=next_power_of_2(max(slots.EXPERTS.value, SCANNED_BINS.value)),
    )
    # By the end of the batch's range of token counts, so that a range has one set of kernels.
    most_slots = next_power_of_2(tokens) * slots.TOP_K.value
    block = SMALL_BLOCK if most_slots <= SMALL_BLOCK else BLOCK
    has_gate = router is not None and router.kernel is gate_and_route
    if router is not None and has_gate and most_slots <= BLOCK:
        yield router._replace(arguments=router.arguments | arguments | dict(BLOCK=block))
        return
    if router is not None and not has_gate and tokens <= JOINED_TOKENS:
        waves = max(4, next_power_of_2(tokens))
        one_program = dict(BLOCK_TOKENS=waves, num_warps=waves)
        yield Launch(route_and_schedule, (1,), router.arguments | arguments | one_program)
        return
    if router is not None:
        yield router
    if most_slots <= BLOCK:
        yield Launch(schedule, (1,), dict(arguments, counts=None, BLOCK=block, num_warps=8))
        return
    blocks, bins = cdiv(len(into.order), BLOCK), arguments["BINS"]
    counts = into.order.new_empty((blocks + 1, bins))
    sizes = dict(counts=counts, BINS=bins, BLOCK=BLOCK, num_warps=8)
    yield Launch(count_slots, (blocks,), dict(sizes, slots=slots, tokens=tokens))
    yield Launch(
        scan_counts, (bins // SCANNED_BINS.value,), dict(counts=counts, blocks=blocks, BINS=bins, num_warps=4)
    )
    yield Launch(schedule, (blocks,), arguments | sizes)
