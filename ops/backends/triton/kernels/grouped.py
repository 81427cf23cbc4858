"""The two GEMMs over scheduled slots. Each has a function of its own, so that a profile tells them apart.

Both also take the block's shared expert, as a stage and slots of its own, or as two empty tuples. Its
programs come first in the grid, because they are often the longest.
"""

import triton
import triton.language as tl

from .gemm import gemm_tile
from .operands import Slots, Stage, place_of


@triton.jit
def _routed(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    program: tl.tensor,
    CHIPLETS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Find a program's tile in the schedule, and multiply it. Programs past the last tile do nothing."""
    SPLITS: tl.constexpr = 1 if stage.FIRST else stage.SPLIT_K
    # The programs for one row tile: one for each column tile and each part of the depth.
    ACROSS: tl.constexpr = (stage.target.COLUMNS + stage.OUTPUTS - 1) // stage.OUTPUTS * SPLITS
    row_tile_count = tl.load(row_tiles)
    # The hardware deals programs to chiplets in turn. Undo that, so that neighbouring tiles share an L2.
    per_chiplet = tl.cdiv(row_tile_count * ACROSS, CHIPLETS)
    turn = program // CHIPLETS
    tile = program % CHIPLETS * per_chiplet + turn
    if (turn < per_chiplet) & (tile < row_tile_count * ACROSS):
        # Groups of GROUP_M row tiles take each weight tile in turn, while it is still in cache.
        group_start = tile // (GROUP_M * ACROSS) * GROUP_M
        group_height = tl.minimum(row_tile_count - group_start, GROUP_M)
        in_group = tile % (GROUP_M * ACROSS)
        entry = row_tiles + 3 * (1 + group_start + in_group % group_height)  # expert, start and end
        across = in_group // group_height
        place = tl.load(entry + 1) + tl.arange(0, stage.BLOCK_M)
        end = tl.load(entry + 2)
        slot = tl.load(order + tl.minimum(place, end - 1))  # spare rows repeat the last, so need no mask
        expert = place_of(slots, tl.load(entry))
        gemm_tile(stage, slots, expert, slot, place < end, across // SPLITS, across % SPLITS)


@triton.jit
def _grouped(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    shared: Stage,
    shared_slots: Slots,
    tokens: int,
    CHIPLETS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Give this program a tile of the shared expert or of the routed ones."""
    program = tl.program_id(0)
    if len(shared) == 0:
        _routed(stage, slots, order, row_tiles, program, CHIPLETS, GROUP_M)
    else:
        ACROSS: tl.constexpr = (shared.target.COLUMNS + shared.OUTPUTS - 1) // shared.OUTPUTS
        shared_tiles = tl.cdiv(tokens, shared.BLOCK_M) * ACROSS
        first_routed = tl.cdiv(shared_tiles, CHIPLETS) * CHIPLETS
        if program >= first_routed:
            _routed(stage, slots, order, row_tiles, program - first_routed, CHIPLETS, GROUP_M)
        elif program < shared_tiles:
            token = program // ACROSS * shared.BLOCK_M + tl.arange(0, shared.BLOCK_M)
            zero = tl.zeros((), tl.int32)  # the one expert, and the one part of its depth
            real = tl.minimum(token, tokens - 1)
            gemm_tile(shared, shared_slots, zero, real, token < tokens, program % ACROSS, zero)


@triton.jit(do_not_specialize=["tokens"])
def grouped_up(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    shared: Stage,
    shared_slots: Slots,
    tokens: int,
    CHIPLETS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Run the first GEMM and the activation, from a row for each token to one for each slot."""
    _grouped(stage, slots, order, row_tiles, shared, shared_slots, tokens, CHIPLETS, GROUP_M)


@triton.jit(do_not_specialize=["tokens"])
def grouped_down(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    shared: Stage,
    shared_slots: Slots,
    tokens: int,
    CHIPLETS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Run the second GEMM, which leaves a row for each slot and each part of the depth."""
    _grouped(stage, slots, order, row_tiles, shared, shared_slots, tokens, CHIPLETS, GROUP_M)
