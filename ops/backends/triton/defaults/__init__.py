"""Where the grouped form's tiles start: one module for each family of cards.

`tiles(problem)` gives up to three, the likeliest first, that differ in kind and not only in size. The form
then fits them to the layer. docs/developers/audit.md says who measured the values.

In these modules, `tile(...)` takes BLOCK_M, BLOCK_N, BLOCK_K, the warps and the pipeline's stages.
"""

from ...base import Tile
from ..problem import Problem
from . import cdna, interpreter, other, rdna

MODULE_OF_FAMILY = {"cdna": cdna, "rdna": rdna, "interpreter": interpreter}


def starting_tiles(problem: Problem) -> list[Tile]:
    """Return the tiles that the card's family starts from."""
    if problem.shape.dtype == "fp32" and not problem.profile.interpreted:
        # Nobody has tuned fp32, whose operands fill twice the registers.
        return other.tiles(problem)
    return MODULE_OF_FAMILY.get(problem.profile.family, other).tiles(problem)
