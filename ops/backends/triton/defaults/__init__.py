"""Where the grouped form's tiles start: one module for each family of cards.

`tiles(problem)` gives up to three, the likeliest first, that differ in kind and not only in size. The form
then fits them to the layer. docs/performance.md says who measured the values.
"""

from ...base import Tile
from ..problem import Problem
from . import cdna, interpreter, other, rdna

FAMILIES = {"cdna": cdna, "rdna": rdna, "interpreter": interpreter}


def starting_tiles(problem: Problem) -> list[Tile]:
    # Nobody has tuned fp32, whose operands fill twice the registers.
    untuned = problem.shape.dtype == "fp32" and not problem.profile.interpreted
    return (other if untuned else FAMILIES.get(problem.profile.family, other)).tiles(problem)
