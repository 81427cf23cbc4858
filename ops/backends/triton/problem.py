"""One GEMM of a layer, at a token count, on a card: all that the choice of a tile may depend on."""

import math
from dataclasses import dataclass

from ...checks import DTYPES
from ...spec import Gemm, Shape
from ..base import DECODE_TOKENS
from .cards import Profile

MATRIX_SIDE = 16


@dataclass(frozen=True)
class Problem:
    shape: Shape
    tokens: int
    profile: Profile
    first: bool
    fp8_activations: bool = False

    @property
    def name(self) -> str:
        return "up" if self.first else "down"

    @property
    def gemm(self) -> Gemm:
        return self.shape.up if self.first else self.shape.down

    @property
    def parts(self) -> int:
        """Weight rows for each output."""
        return 2 if self.first and self.shape.gated else 1

    @property
    def operand_bytes(self) -> int:
        return 1 if self.fp8_activations else DTYPES[self.shape.dtype].itemsize

    @property
    def is_decode(self) -> bool:
        return self.tokens <= DECODE_TOKENS

    def rows(self, most: int) -> int:
        """A tile's slots. At decode, three times an even share, so that a popular expert is read once."""
        share = self.shape.slots_per_expert(self.tokens)
        return power_of_two(min(self.tokens, (3 if self.is_decode else 1.25) * share), MATRIX_SIDE, most)


def problems(shape: Shape, tokens: int, profile: Profile, fp8_activations: bool) -> tuple[Problem, Problem]:
    up, down = (Problem(shape, tokens, profile, first, fp8_activations) for first in (True, False))
    return up, down


def can_multiply_in_fp8(shape: Shape, profile: Profile) -> bool:
    return shape.fp8_encoding == str(profile.fp8) and shape.dtype != "fp32"


def power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 1 << (math.ceil(value) - 1).bit_length()))
