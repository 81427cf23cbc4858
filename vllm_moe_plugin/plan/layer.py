"""A layer bound to its plan: the router and the experts, with no gate and no collective."""

from typing import Any, Protocol

import torch

from ..ops.backends.base import Choice, Routed, Run
from ..ops.backends.prepared import Prepared, Recipe, fingerprint, run_traced
from ..ops.backends.routers import BoundRouter
from ..ops.checks import DTYPES
from ..ops.front import check_tokens
from ..ops.spec import Experts
from .record import LayerRecord


class Source(Protocol):
    """Where a layer's weights live. It looks them up by name, so that it always finds the current ones."""

    def tensors(self) -> list[torch.Tensor]: ...
    def experts(self) -> Experts: ...
    def selection_bias(self) -> torch.Tensor | None: ...


class Tables:
    """A source that holds its weights itself."""

    def __init__(self, experts: Experts, bias: torch.Tensor | None) -> None:
        self._experts, self._bias = experts, bias

    def tensors(self) -> list[torch.Tensor]:
        return self._experts.tensors

    def experts(self) -> Experts:
        return self._experts

    def selection_bias(self) -> torch.Tensor | None:
        return self._bias


class PreparedLayer:
    skips_padding = True

    def __init__(self, record: LayerRecord, source: Source, recipe: Recipe) -> None:
        self.record, self.source, self.recipe = record, source, recipe
        if record.routing is not None:
            self._router = BoundRouter(recipe.backend, record.routing, record.shared, self.skips_padding)
        self._bound_to: object = None

    def route(self, logits: torch.Tensor) -> Choice:
        return self._router(logits, self.source.selection_bias())

    def forward(self, x: torch.Tensor, logits: torch.Tensor) -> Routed:
        """The pool needs the ids before any expert runs, so its layers route in a launch of their own."""
        if not self.recipe.backend.has_opaque_router or self.record.offloaded or x.shape[0] == 0:
            weights, ids = self.route(logits)
            return self.run_experts(x, weights, ids), weights, ids
        bias = self.source.selection_bias()
        if torch.compiler.is_compiling():
            return self._router.traced_with(self._checked(x), self.recipe, x, logits, bias)
        return self._router.joined_with(self._current(x, self._router.slots), x, logits, bias)

    def run_experts(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if x.shape[0] == 0:
            return torch.empty_like(x)
        if torch.compiler.is_compiling():
            return run_traced(x, self._checked(x), weights, ids, self.recipe)
        return self._current(x, ids.shape[1])(x, weights, ids)

    def _current(self, x: torch.Tensor, top_k: int) -> Any:
        if self._bound_to != (fingerprint(self.source.tensors()), x.dtype, x.shape[1], top_k):
            self._bind(self._checked(x), x.dtype, top_k)
        return self._run

    def _checked(self, x: torch.Tensor) -> Experts:
        experts = self.source.experts()
        check_tokens(x, experts)
        return experts

    def bind(self) -> None:
        shape = self.record.shape
        self._bind(self.source.experts(), DTYPES[shape.dtype], shape.top_k)

    def _bind(self, experts: Experts, dtype: torch.dtype, top_k: int) -> None:
        recipe = self.recipe.fitted(experts, top_k, dtype)
        if (cached := getattr(self.source, "cached_layer", None)) is not None:
            cached.follow(experts)
        self._run: Run = cached.prepare(recipe) if cached else Prepared(experts, recipe).ready()
        stored = self.source.tensors()
        # A copy would miss a reload in place, so a layer that needs one is read again on every call.
        in_place = _storages(experts.tensors) <= _storages(stored)
        self._bound_to = (fingerprint(stored), dtype, self.record.shape.hidden, top_k) if in_place else None


def _storages(tensors: list[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
