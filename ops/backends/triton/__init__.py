"""The `triton` back end. Planning needs no Triton, so the kernels are imported only to be bound."""

from collections.abc import Iterable
from typing import Any

import torch

from ...block import Block, BlockShape
from ...checks import Unsupported
from ...formats import Weight
from ...spec import Experts, Routing, SharedSlots, Work
from ..base import (
    ANY_COUNT,
    DECODE_TOKENS,
    Backend,
    KernelConfig,
    Project,
    Routed,
    Router,
    Run,
    RunBlock,
    Tiles,
)
from . import cards, tuning
from .cards import Profile
from .tiles import can_fuse, fitted_tiles, offered_tiles, why_unsound

EDGES = (1, 2, 4, 8, 16, 32, DECODE_TOKENS, 128, 256, 512, 1024, 2048, 4096, ANY_COUNT)


def typical_tokens(last: int, profile: Profile) -> int:
    """The token count that a range's tiles are chosen for."""
    return min(last, 128 if profile.interpreted else 8192)


def config_with(tiles: Tiles, work: Work, source: str) -> KernelConfig:
    scales = "static" if work.static_scales else "dynamic"
    return KernelConfig("triton", tiles.form, tiles, source, scales if tiles.fp8_activations else "")


class TritonBackend(Backend):
    name = "triton"
    has_opaque_router = fills_output = fuses_blocks = True

    def describe(self, device: torch.device) -> Profile:
        return cards.profile_of(device)

    def edges(self, work: Work, profile: Profile) -> list[int]:
        return [1, DECODE_TOKENS, ANY_COUNT] if profile.interpreted else list(EDGES)

    def candidates(self, work: Work, profile: Profile, tokens: int) -> list[KernelConfig]:
        if profile.arch == "sm_75" and work.shape.dtype == "bf16":
            raise Unsupported("sm_75 has no bf16; pass --dtype float16")
        shape, tokens = work.shape, typical_tokens(tokens, profile)
        sources = dict.fromkeys(offered_tiles(shape, tokens, profile), "default")
        if (entry := tuning.tuned_for(shape, tokens, profile)) and entry.tiles:
            if entry.revision == tuning.revision():
                source = "tuned" if entry.shape == shape else "tuned for a nearby shape"
                sources = {entry.tiles: source} | sources | {entry.tiles: source}
            else:  # only a race may choose it
                sources.setdefault(entry.tiles, "tuned for other kernels")
        return [config_with(tiles, work, source) for tiles, source in sources.items()]

    def suggested(self, work: Work, profile: Profile, tokens: int, tiles: Tiles) -> KernelConfig | None:
        problem = work.shape, typical_tokens(tokens, profile), profile
        tiles = fitted_tiles(tiles, *problem)
        return None if why_unsound(tiles, *problem) else config_with(tiles, work, "vLLM's tuned file")

    def prepare(self, experts: Experts, work: Work, profile: Profile, kernel: KernelConfig) -> Run:
        return self.prepare_scattered(experts, None, work, profile, kernel)

    def prepare_scattered(
        self,
        experts: Experts,
        entries: torch.Tensor | None,
        work: Work,
        profile: Profile,
        kernel: KernelConfig,
    ) -> Run:
        from .launches import BoundExperts

        assert kernel.tiles is not None
        return BoundExperts(experts, work.shape, profile, kernel.tiles, entries)

    def prepare_projection(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: Profile
    ) -> Project:
        from .projection import Projection

        return Projection(table, bias, dtype, profile)

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        from .routing import FusedRouter

        return FusedRouter(routing, shared)

    def route_and_run(
        self,
        router: Any,
        run: Any,
        x: torch.Tensor,
        logits: torch.Tensor,
        bias: torch.Tensor | None,
        padding: torch.Tensor | None,
    ) -> Routed:
        routed = router.launch(logits, bias, padding)
        weights, ids = routed.arguments["weights"], routed.arguments["ids"]
        return run(x, weights, ids, router=routed), weights, ids

    def can_fuse(
        self, work: Work, block: BlockShape, profile: Profile, tokens: int, kernel: KernelConfig
    ) -> bool:
        return kernel.tiles is not None and can_fuse(kernel.tiles, work.shape, block, tokens, profile)

    def prepare_block(
        self,
        experts: Experts,
        block: Block,
        routing: Routing,
        arrivals: torch.Tensor,
        work: Work,
        profile: Profile,
        kernel: KernelConfig,
    ) -> RunBlock:
        from .block import BoundBlock

        assert kernel.tiles is not None
        return BoundBlock(experts, block, routing, arrivals, work.shape, profile, kernel.tiles)

    def compile(self, runs: Iterable[tuple[Any, int]]) -> None:
        from .launch import compile_all

        compile_all(each for run, tokens in runs for each in run.gemm_launches(tokens))

    def compiles(self, profile: Profile) -> bool:
        return not profile.interpreted

    def is_opaque(self, device: torch.device) -> bool:
        return True
