"""One GEMM of a layer, at a token count, on a card: all that the choice of a tile may depend on."""

import math
from dataclasses import dataclass

from ...checks import DTYPES
from ...spec import Gemm, Shape
from ..base import DECODE_TOKENS
from .cards import Profile

MATRIX_SIDE = 16  # the least rows and columns of a matrix instruction


@dataclass(frozen=True)
class Problem:
    """A problem is one of a layer's two GEMMs, at a token count, on a card."""

    shape: Shape
    tokens: int
    profile: Profile
    first: bool  # whether it is the GEMM of gate and up
    fp8_activations: bool = False

    @property
    def name(self) -> str:
        return "up" if self.first else "down"

    @property
    def gemm(self) -> Gemm:
        return self.shape.up if self.first else self.shape.down

    @property
    def parts(self) -> int:
        """Return the number of weight rows for each output: 2 for gate and up, else 1."""
        return 2 if self.first and self.shape.gated else 1

    @property
    def operand_bytes(self) -> int:
        return 1 if self.fp8_activations else DTYPES[self.shape.dtype].itemsize

    @property
    def is_decode(self) -> bool:
        return self.tokens <= DECODE_TOKENS

    def rows(self, most: int) -> int:
        """Return a BLOCK_M, of at most `most`, that holds an expert's likely slots.

        At decode that is three times an even share, so that a popular expert's weights are read once.
        """
        headroom = 3 if self.is_decode else 1.25
        slots = min(self.tokens, headroom * self.shape.slots_per_expert(self.tokens))
        return power_of_two(slots, MATRIX_SIDE, most)


def problems(shape: Shape, tokens: int, profile: Profile, fp8_activations: bool) -> tuple[Problem, Problem]:
    """Return the problems of the first GEMM and of the second."""
    up = Problem(shape, tokens, profile, first=True, fp8_activations=fp8_activations)
    down = Problem(shape, tokens, profile, first=False, fp8_activations=fp8_activations)
    return up, down


def can_multiply_in_fp8(shape: Shape, profile: Profile) -> bool:
    """Tell whether the weights are in the card's own FP8, and the layer is 16-bit."""
    return shape.fp8_encoding == str(profile.fp8) and shape.dtype != "fp32"


def power_of_two(value: float, least: int, most: int) -> int:
    """Round `value` up to a power of two, and keep that between `least` and `most`."""
    return min(most, max(least, 1 << (math.ceil(value) - 1).bit_length()))
