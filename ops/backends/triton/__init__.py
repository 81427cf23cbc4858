"""The `triton` back end. Planning needs no Triton, so the kernels are imported only to be bound."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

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
    Tiles,
)
from . import cards, tuning
from .cards import Profile
from .tiles import can_fuse, fitted_tiles, offered_tiles, why_unsound

if TYPE_CHECKING:
    from .block import BoundBlock
    from .launches import BoundExperts
    from .routing import FusedRouter

EDGES = (1, 2, 4, 8, 16, 32, DECODE_TOKENS, 128, 256, 512, 1024, 2048, 4096, ANY_COUNT)


def typical_tokens(last: int, profile: Profile) -> int:
    """Return the token count that a range's tiles are chosen for."""
    return min(last, 128 if profile.interpreted else 8192)


def config_with(tiles: Tiles, work: Work, source: str) -> KernelConfig:
    scales = "static" if work.static_scales else "dynamic"
    return KernelConfig("triton", tiles.form, tiles, source, scales if tiles.fp8_activations else "")


class TritonBackend(Backend):
    """Our own GPU kernels. Beyond the contract, they take tuned tiles, read a pool, and fuse a block."""

    name = "triton"

    def describe(self, device: torch.device) -> Profile:
        return cards.profile_of(device)

    def edges(self, work: Work, profile: Profile) -> list[int]:
        return [1, DECODE_TOKENS, ANY_COUNT] if profile.interpreted else list(EDGES)

    def candidates(self, work: Work, profile: Profile, tokens: int) -> list[KernelConfig]:
        """List the default tiles, after those of the user's tuning file if it was made for these kernels."""
        if profile.arch == "sm_75" and work.shape.dtype == "bf16":
            raise Unsupported("sm_75 has no bf16; pass --dtype float16")
        tokens = typical_tokens(tokens, profile)
        offered = list(dict.fromkeys(offered_tiles(work.shape, tokens, profile)))
        defaults = [config_with(tiles, work, "default") for tiles in offered]
        entry = tuning.tuned_for(work.shape, tokens, profile)
        if entry is None or entry.tiles is None:
            return defaults
        if entry.revision == tuning.revision():
            source = "tuned" if entry.shape == work.shape else "tuned for a nearby shape"
            others = [kernel for kernel in defaults if kernel.tiles != entry.tiles]
            return [config_with(entry.tiles, work, source), *others]
        if entry.tiles in offered:
            return defaults
        return [*defaults, config_with(entry.tiles, work, "tuned for other kernels")]  # for a race to choose

    def prepare(self, experts: Experts, work: Work, profile: Profile, kernel: KernelConfig) -> "BoundExperts":
        return self.prepare_scattered(experts, None, work, profile, kernel)

    def prepare_projection(
        self, table: Weight, bias: torch.Tensor | None, dtype: torch.dtype, profile: Profile
    ) -> Project:
        from .projection import Projection

        return Projection(table, bias, dtype, profile)

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> "FusedRouter":
        from .routing import FusedRouter

        return FusedRouter(routing, shared)

    def is_opaque(self, device: torch.device) -> bool:
        return True

    def suggested(self, work: Work, profile: Profile, tokens: int, tiles: Tiles) -> KernelConfig | None:
        """Make a candidate of the tiles that vLLM has tuned, if our kernels can launch them."""
        problem = work.shape, typical_tokens(tokens, profile), profile
        tiles = fitted_tiles(tiles, *problem)
        return None if why_unsound(tiles, *problem) else config_with(tiles, work, "vLLM's tuned file")

    def prepare_scattered(
        self,
        experts: Experts,
        entries: torch.Tensor | None,
        work: Work,
        profile: Profile,
        kernel: KernelConfig,
    ) -> "BoundExperts":
        """Bind a pool's tables, in which row `entries[e]` holds the layer's expert e."""
        from .launches import BoundExperts

        assert kernel.tiles is not None
        return BoundExperts(experts, work.shape, profile, kernel.tiles, entries)

    def can_fuse(
        self, work: Work, block: BlockShape, profile: Profile, tokens: int, kernel: KernelConfig
    ) -> bool:
        """Whether `prepare_block` takes this kernel, for the range that ends at `tokens`."""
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
    ) -> "BoundBlock":
        """Bind a whole block. `arrivals` is from `new_arrivals`, and no two calls may use it at once."""
        from .block import BoundBlock

        assert kernel.tiles is not None
        return BoundBlock(experts, block, routing, arrivals, work.shape, profile, kernel.tiles)

    def compile(self, runs: Iterable[tuple["BoundExperts | BoundBlock", int]]) -> None:
        """Build ahead, side by side, what each run would compile when first given that many tokens."""
        from .launch import compile_all

        compile_all(each for run, tokens in runs for each in run.gemm_launches(tokens))


TRITON = TritonBackend()
