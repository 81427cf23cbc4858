"""The contract of a back end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..spec import Experts, Routing, SharedSlots, Work

DECODE_TOKENS = 64
ANY_COUNT = 1 << 31  # where the last range of token counts ends

# From x [tokens, H], routing weights and ids [tokens, k], to the weighted sum. There is at least one token.
Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Choice = tuple[torch.Tensor, torch.Tensor]  # routing weights and ids
# From logits [tokens, E], a selection bias, and a mask of the rows that choose no expert.
Router = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor | None], Choice]
Device = Any  # a back end's own frozen description of its hardware, with a `name` and an `fp8` encoding


class Tile(NamedTuple):
    rows: int  # slots; 1 is the vector form
    columns: int  # weight rows; half gate and half up in a gated first GEMM
    depth: int
    warps: int
    stages: int
    splits: int = 1  # programs that share the depth; only in the second grouped GEMM


class Tiles(NamedTuple):
    up: Tile
    down: Tile


class Kernel(NamedTuple):
    """One way to run a range of token counts."""

    backend: str
    form: str = ""
    tiles: Tiles | None = None
    source: str = ""  # of the tiles
    rounding: str = ""  # "static" or "dynamic" where activations are rounded to FP8


class Backend:
    name: str
    has_opaque_router = False
    weighs_before_rounding = False  # with the weight on the input, and activations in FP8

    def describe(self, place: torch.device) -> Device:
        """The hardware behind `place`, if this back end's choices depend on it."""
        return None

    def edges(self, work: Work, device: Device) -> list[int]:
        """Where each range of token counts ends, in order. One kernel serves a whole range."""
        return [DECODE_TOKENS, ANY_COUNT]

    def candidates(self, work: Work, device: Device, tokens: int) -> list[Kernel]:
        """For the range that ends at `tokens`, the likeliest to be fastest first. Raises Unsupported."""
        return [Kernel(self.name)]

    def prepare(self, experts: Experts, work: Work, device: Device, kernel: Kernel) -> Run:
        """Do all that does not depend on the tokens. Raises Unsupported."""
        raise NotImplementedError

    def prepare_scattered(
        self, experts: Experts, places: torch.Tensor, work: Work, device: Device, kernel: Kernel
    ) -> Run | None:
        """For tables in which row `places[e]` holds the layer's row e, if this back end can read those."""
        return None

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        raise NotImplementedError

    def is_opaque(self, place: torch.device) -> bool:
        """Whether a compiler must not look inside, because the code reads the token count or the ids."""
        return False

    def label(self, kernel: Kernel, tokens: int) -> str:
        return f"{self.name} {kernel.form}".strip()

    def cost(self, kernel: Kernel, work: Work) -> str:
        """What a user should know of a form that does more work than the layer needs."""
        return ""
