"""A layer bound to its plan: the router and the experts, with no gate and no collective."""

from typing import Protocol

import torch

from ..ops.backends.base import Choice, Run
from ..ops.backends.prepared import Prepared, Recipe, fingerprint, run_traced
from ..ops.backends.routers import BoundRouter
from ..ops.checks import DTYPES
from ..ops.front import check_inputs
from ..ops.spec import Experts
from .record import LayerRecord


class Source(Protocol):
    """Where a layer's weights live. It looks them up by name, so that it always finds the current ones."""

    def tensors(self) -> list[torch.Tensor]: ...
    def experts(self) -> Experts: ...
    def selection_bias(self) -> torch.Tensor | None: ...


class PreparedLayer:
    skips_padding = True

    def __init__(self, record: LayerRecord, source: Source, recipe: Recipe) -> None:
        self.record, self.source, self.recipe = record, source, recipe
        if record.routing is not None:
            self._router = BoundRouter(recipe.backend, record.routing, record.shared, self.skips_padding)
        self._bound_to: object = None

    def route(self, logits: torch.Tensor) -> Choice:
        return self._router(logits, self.source.selection_bias())

    def run_experts(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if x.shape[0] == 0:
            return torch.empty_like(x)
        if torch.compiler.is_compiling():
            return run_traced(x, self._checked(x, weights, ids), weights, ids, self.recipe)
        if self._bound_to != (fingerprint(self.source.tensors()), x.dtype, x.shape[1], ids.shape[1]):
            self._bind(self._checked(x, weights, ids), x.dtype, ids.shape[1])
        return self._run(x, weights, ids)

    def _checked(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> Experts:
        experts = self.source.experts()
        check_inputs(x, experts, weights, ids)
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
