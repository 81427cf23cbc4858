"""Which rows of which experts a layer compares with its file.

A loader's fault shows in every layer. So each layer takes the next few experts and other rows of them, and
together they cover what one layer could not afford to.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .....ops.formats.base import ROW_TILE

COVERING_LAYERS = 24  # this many sample every expert between them
LEAST_EXPERTS = 2
# Multiples of this, less their whole part, leave the smallest gaps between 0 and 1.
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Sampling(NamedTuple):
    """The choice of experts and rows to compare in one layer.

    `position` counts the model's layers, and goes on counting at each reload.
    """

    position: int = 0

    def turns(self, here: Sequence[int]) -> dict[int, int]:
        """Choose among a rank's experts. Each gets a turn: a number that no other sample has."""
        count = min(len(here), max(LEAST_EXPERTS, math.ceil(len(here) / COVERING_LAYERS)))
        first = self.position * count
        return {here[turn % len(here)]: turn for turn in range(first, first + count)}


def sampled_rows(turn: int, own: range, total: int) -> range:
    """Return a tile of a matrix's `total` rows that meets this rank's `own`, if it has any."""
    first_tile = min(own.start, total - 1) // ROW_TILE
    tiles = range(first_tile, max(first_tile + 1, math.ceil(own.stop / ROW_TILE)))
    # Cuts and padding go wrong at the ends, so the first two turns take those.
    tile = tiles[-1] if turn == 1 else tiles[int(turn * GOLDEN_RATIO % 1 * len(tiles))]
    return range(tile * ROW_TILE, min((tile + 1) * ROW_TILE, total))
