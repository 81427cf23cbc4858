"""The `triton` back end. Planning needs no Triton, so the kernels are imported only to be bound."""

import torch

from ...checks import Unsupported
from ...spec import Experts, Routing, Work
from ..base import ANY_COUNT, DECODE_TOKENS, Backend, Kernel, Router, Run
from . import cards
from .cards import Profile
from .tiles import is_decode, multiplies_in_fp8
from .tuning import tiles_for

EDGES = (1, 2, 4, 8, 16, 32, DECODE_TOKENS, 128, 256, 512, 1024, 2048, ANY_COUNT)


def typical_tokens(last: int, profile: Profile) -> int:
    """The token count that a range's tiles are chosen for."""
    return min(last, 128 if profile.interpreted else 4096)


class TritonBackend(Backend):
    name = "triton"

    def describe(self, place: torch.device) -> Profile:
        return cards.profile_of(place)

    def edges(self, work: Work, device: Profile) -> list[int]:
        return [DECODE_TOKENS, ANY_COUNT] if device.interpreted else list(EDGES)

    def candidates(self, work: Work, device: Profile, tokens: int) -> list[Kernel]:
        if device.arch == "sm_75" and work.shape.dtype == "bf16":
            raise Unsupported("sm_75 has no bf16; pass --dtype float16")
        tiles, source = tiles_for(work.shape, typical_tokens(tokens, device), device)
        scaling = "static" if work.static_scales else "dynamic"
        rounding = scaling if multiplies_in_fp8(work.shape, tokens, device) else ""
        return [Kernel(self.name, "decode" if is_decode(tokens) else "prefill", tiles, source, rounding)]

    def prepare(self, experts: Experts, work: Work, device: Profile, kernel: Kernel) -> Run:
        from .launches import BoundExperts

        return BoundExperts(experts, work.shape, device, kernel)

    def prepare_router(self, routing: Routing) -> Router:
        from .routing import prepare_router

        return prepare_router(routing)

    def is_opaque(self, place: torch.device) -> bool:
        return True

    def label(self, kernel: Kernel, tokens: int) -> str:
        return f"triton {'decode' if is_decode(tokens) else 'prefill'}" + ", FP8 activations" * bool(
            kernel.rounding
        )
