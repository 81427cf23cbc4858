"""A router bound to its options, and the custom op that a compiler sees in its place."""

import ast
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch

from ..checks import constant
from ..spec import Routing, SharedSlots
from .base import Backend, Choice, Routed
from .prepared import BACKENDS, PreparedExperts
from .triton import TRITON

if TYPE_CHECKING:
    from .triton.routing import FusedRouter

# From a token count to the rows that only pad this step's batch, if any do. The framework sets it.
padding_rows: Callable[[int], torch.Tensor | None] = lambda tokens: None  # noqa: E731


class BoundRouter:
    """A back end's router for one routing rule, as a call from logits to routing weights and ids.

    With `skips_padding`, padding rows choose no expert. The mask is read when the call runs.
    """

    def __init__(
        self,
        backend: Backend,
        routing: Routing,
        shared: SharedSlots | None = None,
        skips_padding: bool = False,
    ) -> None:
        rule = (
            routing.top_k,
            routing.scoring,
            routing.renormalize,
            routing.num_groups,
            routing.top_groups,
            routing.scale,
        )
        fields = tuple([constant(each) for each in rule])
        self._options = f"{backend.name!r}, {fields}, {shared and tuple(shared)}, {skips_padding}"
        self._skips_padding = skips_padding
        self._opaque = skips_padding or backend is TRITON
        if not (self._opaque and torch.compiler.is_compiling()):
            self._run = backend.prepare_router(routing, shared)
        self.slots = fields[0] + (shared.experts if shared else 0)

    def __call__(self, logits: torch.Tensor, bias: torch.Tensor | None) -> Choice:
        if self._opaque and torch.compiler.is_compiling():
            return _op(logits, bias, self.slots, self._options)
        return self._run(logits, bias, self._padding(logits.shape[0]))

    def _padding(self, tokens: int) -> torch.Tensor | None:
        return padding_rows(tokens) if self._skips_padding else None

    def joined_with(
        self, experts: PreparedExperts, x: torch.Tensor, logits: torch.Tensor, bias: torch.Tensor | None
    ) -> Routed:
        """Route and run the experts, both in Triton, where the router can share the schedule's launch."""
        routing = cast("FusedRouter", self._run).launch(logits, bias, self._padding(logits.shape[0]))
        weights = routing.arguments["weights"]
        ids = routing.arguments["ids"]
        return experts.run_for(x.shape[0])(x, weights, ids, router=routing), weights, ids


@functools.cache
def _bound(options: str) -> BoundRouter:
    backend, fields, shared, skips_padding = ast.literal_eval(options)
    return BoundRouter(BACKENDS[backend], Routing(*fields), shared and SharedSlots(*shared), skips_padding)


@torch.library.custom_op("vllm_moe::route", mutates_args=())
def _op(
    logits: torch.Tensor, bias: torch.Tensor | None, slots: int, options: str
) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = _bound(options)(logits, bias)
    return weights.contiguous(), ids.contiguous()


@_op.register_fake
def _empty_choice(logits: torch.Tensor, bias: torch.Tensor | None, slots: int, options: str) -> Choice:
    shape = (logits.shape[0], slots)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
