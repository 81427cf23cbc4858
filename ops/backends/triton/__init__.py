"""The `triton` back end. Planning needs no Triton, so the kernels are imported only to be bound."""

import torch

from ...checks import Unsupported
from ...spec import Experts, Routing, SharedSlots, Work
from ..base import ANY_COUNT, DECODE_TOKENS, Backend, Kernel, Router, Run
from . import cards
from .cards import Profile
from .defaults import default_tiles, other_tiles
from .tiles import is_decode, kernel_with
from .tuning import tiles_for

MOST_CANDIDATES = 3  # the guard compiles and times each
EDGES = (1, 2, 4, 8, 16, 32, DECODE_TOKENS, 128, 256, 512, 1024, 2048, 4096, ANY_COUNT)


def typical_tokens(last: int, profile: Profile) -> int:
    """The token count that a range's tiles are chosen for."""
    return min(last, 128 if profile.interpreted else 8192)


class TritonBackend(Backend):
    name = "triton"
    has_opaque_router = True

    def describe(self, place: torch.device) -> Profile:
        return cards.profile_of(place)

    def edges(self, work: Work, device: Profile) -> list[int]:
        return [1, DECODE_TOKENS, ANY_COUNT] if device.interpreted else list(EDGES)

    def candidates(self, work: Work, device: Profile, tokens: int) -> list[Kernel]:
        if device.arch == "sm_75" and work.shape.dtype == "bf16":
            raise Unsupported("sm_75 has no bf16; pass --dtype float16")
        shape, tokens = work.shape, typical_tokens(tokens, device)
        best, source = tiles_for(shape, tokens, device)
        untuned = default_tiles(shape, tokens, device), *other_tiles(shape, tokens, device)
        sources = {best: source} | {tiles: "default" for tiles in untuned if tiles != best}
        kernels = [kernel_with(tiles, shape, tokens, device, source) for tiles, source in sources.items()]
        return [
            each._replace(rounding="static") if each.rounding and work.static_scales else each
            for each in kernels[:MOST_CANDIDATES]
        ]

    def prepare(self, experts: Experts, work: Work, device: Profile, kernel: Kernel) -> Run:
        from .launches import BoundExperts

        return BoundExperts(experts, work.shape, device, kernel)

    def prepare_scattered(
        self, experts: Experts, places: torch.Tensor, work: Work, device: Profile, kernel: Kernel
    ) -> Run:
        from .launches import BoundExperts

        return BoundExperts(experts, work.shape, device, kernel, places)

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        from .routing import FusedRouter

        return FusedRouter(routing, shared)

    def is_opaque(self, place: torch.device) -> bool:
        return True

    def label(self, kernel: Kernel, tokens: int) -> str:
        return f"triton {'decode' if is_decode(tokens) else 'prefill'}" + ", FP8 activations" * bool(
            kernel.rounding
        )
