"""A layer bound to its plan: its router and experts, or its whole block. It makes no collective call."""

from typing import Any, Protocol

import torch

from ..ops.backends.adapted import AdaptedExperts, LowRank
from ..ops.backends.base import Choice, Routed, RunBlock, filled, new_arrivals
from ..ops.backends.plan import Plan
from ..ops.backends.prepared import Binding, Prepared, backend_of, fitted, run_traced
from ..ops.backends.routers import BoundRouter
from ..ops.block import Block, BlockResult
from ..ops.checks import DTYPES
from ..ops.front import check_tokens
from ..ops.offload.pool import CachedLayer
from ..ops.spec import Experts
from .record import LayerRecord


class Source(Protocol):
    """Where a layer's weights live. It looks them up by name, so that it always finds the current ones."""

    converted: str  # "static" or "dynamic" if INC has converted the layer's op
    cached_layer: CachedLayer | None  # its share of the pool, if its tables are in host memory

    def tensors(self) -> list[torch.Tensor]: ...
    def experts(self) -> Experts: ...
    def selection_bias(self) -> torch.Tensor | None: ...


class Tables:
    """A source that holds its weights itself."""

    converted = ""
    cached_layer: CachedLayer | None = None

    def __init__(self, experts: Experts, bias: torch.Tensor | None) -> None:
        self._experts = experts
        self._bias = bias

    def tensors(self) -> list[torch.Tensor]:
        return self._experts.tensors

    def experts(self) -> Experts:
        return self._experts

    def selection_bias(self) -> torch.Tensor | None:
        return self._bias


class PreparedLayer:
    skips_padding = True

    def __init__(self, record: LayerRecord, source: Source, plan: Plan) -> None:
        self.record, self.source, self.plan, self._backend = record, source, plan, backend_of(plan)
        if record.routing is not None:
            self._router = BoundRouter(self._backend, record.routing, record.shared, self.skips_padding)
        self._binding = Binding[Any]()
        self._blocks: dict[int, Binding[RunBlock]] = {}  # by the last token count of each fused range
        for span in plan.spans:
            if span.kernels[0].fused:
                self._blocks[span.last] = Binding()
        if self._blocks:
            # Made now: a tensor made in a later call might lie in a graph's memory, or in sleep mode's.
            self._arrivals = new_arrivals(source.tensors()[0].device)

    def route(self, logits: torch.Tensor) -> Choice:
        return self._router(logits, self.source.selection_bias())

    def forward(self, x: torch.Tensor, logits: torch.Tensor) -> Routed:
        """Route the tokens, and run their experts."""
        # The pool needs the ids before any expert runs, so its layers route in a launch of their own.
        joins = self._backend.has_opaque_router and not self.record.offloaded
        if not joins or torch.compiler.is_compiling() or x.shape[0] == 0:
            weights, ids = self.route(logits)
            return self.run_experts(x, weights, ids), weights, ids
        bias = self.source.selection_bias()
        return self._router.joined_with(self._current(x, self._router.slots), x, logits, bias)

    def fuses(self, x: torch.Tensor) -> bool:
        """Whether the plan fuses a batch like this, and the experts are still as they were planned."""
        if self.plan.at(len(x)).last not in self._blocks or not len(x):
            return False
        return (
            x.shape[1] == self.record.shape.hidden and self._current(x, self._router.slots).plan is self.plan
        )

    def forward_block(self, x: torch.Tensor, logits: torch.Tensor | None, block: Block) -> BlockResult:
        """Run the whole block, which has the record's shape. Only for a batch that `fuses` accepts."""
        span = self.plan.at(len(x))
        prepared = self._current(x, self._router.slots)
        routing = self.record.routing
        assert routing is not None, "only a layer with the plugin's router is fused"

        def bind() -> RunBlock:
            plan = self.plan
            return self._backend.prepare_block(
                prepared.experts, block, routing, self._arrivals, plan.work, plan.profile, span.kernels[0]
            )

        run = self._blocks[span.last].get((), (prepared, block), bind)
        return run(x, logits, self.source.selection_bias(), self._router.padding(len(x)))

    def run_experts(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        if x.shape[0] == 0:
            return torch.empty_like(x) if out is None else out
        return self._run(x, weights, ids, out)

    def _run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return filled(out, run_traced(x, self._checked(x), weights, ids, self.plan))
        return self._current(x, ids.shape[1])(x, weights, ids, out)

    def _current(self, x: torch.Tensor, top_k: int) -> Any:
        stored = self.source.tensors()
        run = self._binding.get(stored, (x.dtype, x.shape[1], top_k), lambda: self._bind(x, top_k))
        if not self.reads_in_place:  # a copy would miss a reload, so it is made again for every call
            self._binding.forget()
        return run

    def adapted(self, up: list[LowRank], down: list[LowRank]) -> AdaptedExperts:
        dtype = DTYPES[self.record.shape.dtype]
        return AdaptedExperts(self.source.experts(), up, down, self._backend, self.plan.profile, dtype)

    def _checked(self, x: torch.Tensor) -> Experts:
        experts = self.source.experts()
        check_tokens(x, experts)
        return experts

    def bind(self) -> None:
        shape, table = self.record.shape, self.source.experts().matrices[0].data
        self._current(table.new_empty((0, shape.hidden), dtype=DTYPES[shape.dtype]), shape.top_k)

    def _bind(self, x: torch.Tensor, top_k: int) -> Any:
        for binding in self._blocks.values():  # or they would keep the replaced weights alive
            binding.forget()
        experts = self._checked(x)
        plan = fitted(self.plan, experts, top_k, x)
        cached = self.source.cached_layer
        if cached is not None:
            cached.follow(experts)
        run = cached.prepare(plan) if cached else Prepared(experts, plan).ready()
        self.reads_in_place = _storages(experts.tensors) <= _storages(self.source.tensors())
        return run


def _storages(tensors: list[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
