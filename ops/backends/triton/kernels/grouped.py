"""The two GEMMs over scheduled slots. Each has a function of its own, so that a profile tells them apart."""

import triton
import triton.language as tl

from .gemm import gemm_tile
from .operands import Slots, Stage, place_of


@triton.jit
def _grouped(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    CHIPLETS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    SPLITS: tl.constexpr = 1 if stage.FIRST else stage.SPLIT_K
    ACROSS: tl.constexpr = (stage.target.COLUMNS + stage.OUTPUTS - 1) // stage.OUTPUTS * SPLITS
    count = tl.load(row_tiles)
    # The hardware deals programs to chiplets in turn. Undo that, so that neighbouring tiles share an L2.
    share, turn = tl.cdiv(count * ACROSS, CHIPLETS), tl.program_id(0) // CHIPLETS
    tile = tl.program_id(0) % CHIPLETS * share + turn
    if (turn < share) & (tile < count * ACROSS):
        first = tile // (GROUP_M * ACROSS) * GROUP_M
        height = tl.minimum(count - first, GROUP_M)
        tile %= GROUP_M * ACROSS
        entry, across = row_tiles + 3 * (1 + first + tile % height), tile // height
        place, end = tl.load(entry + 1) + tl.arange(0, stage.BLOCK_M), tl.load(entry + 2)
        slot = tl.load(order + tl.minimum(place, end - 1))  # spare rows repeat the last, so need no mask
        expert = place_of(slots, tl.load(entry))
        gemm_tile(stage, slots, expert, slot, place < end, across // SPLITS, across % SPLITS)


@triton.jit
def grouped_up(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    CHIPLETS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    _grouped(stage, slots, order, row_tiles, CHIPLETS, GROUP_M)


@triton.jit
def grouped_down(
    stage: Stage,
    slots: Slots,
    order: tl.tensor,
    row_tiles: tl.tensor,
    CHIPLETS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    _grouped(stage, slots, order, row_tiles, CHIPLETS, GROUP_M)
