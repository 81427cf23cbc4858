"""Few tokens: no sorting. The grid is (column tiles, owners), and an owner serves one expert's slots.

With no more slots than experts, owner i is slot i, and works only if it is the first slot to name
its expert. Otherwise owner i is expert i. Either way an expert has one owner.
"""

import triton
import triton.language as tl

from .gemm import gemm_tile
from .operands import Rows, Slots, Stage, local_expert, sum_slots

NO_SLOT = tl.constexpr(1 << 30)


@triton.jit
def _serve(
    stage: Stage,
    slots: Slots,
    tokens: tl.tensor,
    BY_SLOT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    STORE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Run this program's tile for its expert. Returns how many slots it served, and how many are live."""
    column_tile, owner = tl.program_id(0), tl.program_id(1)
    token = tl.arange(0, BLOCK_TOKENS)[:, None]
    choice = tl.arange(0, slots.BLOCK_K)[None, :]
    experts = local_expert(slots, token, choice, tokens)
    slot = token * slots.TOP_K + choice
    expert = owner
    if BY_SLOT:
        expert = local_expert(slots, owner // slots.TOP_K, owner % slots.TOP_K, tokens)
    waiting = tl.where((experts == expert) & (experts >= 0), slot, NO_SLOT)
    count = tl.sum((waiting < NO_SLOT).to(tl.int32))
    if BY_SLOT:
        count = tl.where(tl.min(waiting) == owner, count, 0)

    # One round, unless more tokens share the expert than a tile holds, or a token names it twice.
    left = count
    while left > 0:
        offered = tl.min(waiting, 1)
        place = tl.cumsum((offered < NO_SLOT).to(tl.int32), 0) - 1
        rows = tl.min(
            tl.where(place[None, :] == tl.arange(0, stage.ROWS)[:, None], offered[None, :], NO_SLOT), 1
        )
        live = rows < NO_SLOT
        waiting = tl.where((waiting == offered[:, None]) & (place < stage.ROWS)[:, None], NO_SLOT, waiting)
        left -= tl.sum(live.to(tl.int32))
        gemm_tile(stage, slots, expert, tl.where(live, rows, 0), live, column_tile, STORE)
    return count, tl.sum((experts >= 0).to(tl.int32))


@triton.jit(do_not_specialize=["tokens"])
def decode_up(
    stage: Stage,
    slots: Slots,
    tokens: int,
    arrivals: tl.tensor,
    DOWN_TILES: tl.constexpr,
    BY_SLOT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    # Clearing the next launch's counters here saves a fill.
    if tl.program_id(0) + tl.program_id(1) == 0:
        for first in range(0, DOWN_TILES, 256):
            tile = first + tl.arange(0, 256)
            tl.store(arrivals + tile, 0, tile < DOWN_TILES)
    _serve(stage, slots, tokens, BY_SLOT, BLOCK_TOKENS, "")


@triton.jit(do_not_specialize=["tokens"])
def decode_down(
    stage: Stage,
    slots: Slots,
    tokens: int,
    arrivals: tl.tensor,
    out: Rows,
    BY_SLOT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SUM_TOKENS: tl.constexpr,
    DRAIN: tl.constexpr,
) -> None:
    """The last owner to finish a column tile sums it. Nobody waits, and the order of the sum is fixed."""
    count, live = _serve(stage, slots, tokens, BY_SLOT, BLOCK_TOKENS, ".wt")
    column_tile = tl.program_id(0)
    if (count > 0) | (live + tl.program_id(1) == 0):
        if DRAIN:
            # A CDNA barrier does not wait for the stores that a wave still has in flight.
            tl.inline_asm_elementwise(
                "s_waitcnt vmcnt(0)", "=v,~{memory}", [], tl.int32, is_pure=False, pack=1
            )
        # One thread releases and acquires for the whole program; the barriers tie the others to it.
        tl.debug_barrier()
        before = tl.atomic_add(arrivals + column_tile, count, sem="acq_rel", scope="gpu")
        tl.debug_barrier()
        if before + count == live:
            column = column_tile * stage.OUTPUTS + tl.arange(0, stage.OUTPUTS)
            for first in range(0, tokens, SUM_TOKENS):
                sum_slots(stage.target, out, slots, first + tl.arange(0, SUM_TOKENS), column, tokens)
