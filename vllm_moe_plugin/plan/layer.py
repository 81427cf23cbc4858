"""A layer bound to its plan: its router and experts, or its whole block. It makes no collective call."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch

from ..ops.backends.adapted import AdaptedExperts, LowRank
from ..ops.backends.base import DECODE_TOKENS, Choice, KernelConfig, Routed, RunBlock, filled, new_arrivals
from ..ops.backends.plan import Plan
from ..ops.backends.prepared import Binding, PreparedExperts, backend_of, fitted, run_traced
from ..ops.backends.routers import BoundRouter
from ..ops.backends.triton import TRITON
from ..ops.block import Block
from ..ops.checks import DTYPES
from ..ops.formats import Weight
from ..ops.front import check_tokens
from ..ops.offload import CachedLayer, OffloadedRun
from ..ops.spec import Activation, Experts
from .record import LayerRecord

# One of vLLM's, vllm-gaudi's or INC's modules, whose classes cannot be imported at this level.
ForeignModule: TypeAlias = Any
# From tokens, routing weights, ids and an optional output, to the routed experts' sum.
BoundToPlan = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class Source(Protocol):
    """Where a layer's weights live. It looks them up by name, so that it always finds the current ones."""

    converted: str  # "static" or "dynamic" if INC has converted the layer's op
    cached_layer: CachedLayer | None  # its share of the pool, if its tables are in host memory

    def tensors(self) -> list[torch.Tensor]: ...
    def experts(self) -> Experts: ...
    def selection_bias(self) -> torch.Tensor | None: ...


class Encoding(Protocol):
    @property
    def kind(self) -> str:
        """The family of the stored values, such as "dense", "fp8" or "int"."""


class LoadedWeights(Source, Protocol):
    """The source of a vLLM layer's weights, as its loader left them."""

    module: ForeignModule
    activation: Activation
    owned: bool  # whether vLLM has no kernel of its own for them

    @property
    def storage(self) -> Encoding: ...
    def experts(self, w13: Weight | None = None, w2: Weight | None = None) -> Experts: ...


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
    """The plugin's kernels for one layer. They are bound again whenever its tensors have moved."""

    skips_padding = True

    def __init__(self, record: LayerRecord, source: Source, plan: Plan) -> None:
        self.record = record
        self.source = source
        self.plan = plan
        self.hidden = record.shape.hidden
        self._backend = backend_of(plan)
        if record.routing is not None:
            self._router = BoundRouter(self._backend, record.routing, record.shared, self.skips_padding)
        self._binding = Binding[BoundToPlan]()
        # For each token count whose block is fused, its kernel and what is bound to that.
        self.fused: dict[int, tuple[KernelConfig, Binding[RunBlock]]] = {}
        for first, span in plan.ranges():
            if span.kernels[0].fused:
                counts = range(first, min(span.last, DECODE_TOKENS) + 1)
                self.fused |= dict.fromkeys(counts, (span.kernels[0], Binding[RunBlock]()))
        if self.fused:
            # Made now: a tensor made in a later call might lie in a graph's memory, or in sleep mode's.
            self._arrivals = new_arrivals(source.tensors()[0].device)

    def route(self, logits: torch.Tensor) -> Choice:
        return self._router(logits, self.source.selection_bias())

    def forward(self, x: torch.Tensor, logits: torch.Tensor) -> Routed:
        """Route the tokens, and run their experts."""
        if self._backend is TRITON and not torch.compiler.is_compiling() and x.shape[0] > 0:
            experts = self._current(x, self._router.slots)
            # A pool needs the ids before any expert runs, so its layers route in a launch of their own.
            if isinstance(experts, PreparedExperts):
                return self._router.joined_with(experts, x, logits, self.source.selection_bias())
        weights, ids = self.route(logits)
        return self.run_experts(x, weights, ids), weights, ids

    def bound_block(self, x: torch.Tensor, block: Block) -> RunBlock | None:
        """Return the whole block's kernels for a token count in `fused`. `block` has the record's shape.

        Returns None if the tokens or the experts are not as they were planned.
        """
        if x.shape[1] != self.hidden:
            return None
        prepared = self._current(x, self._router.slots)
        plan = self.plan
        if not isinstance(prepared, PreparedExperts) or prepared.plan is not plan:
            return None
        kernel, binding = self.fused[len(x)]
        routing = self.record.routing
        assert routing is not None, "only a layer with the plugin's router is fused"

        def bind() -> RunBlock:
            return TRITON.prepare_block(
                prepared.experts, block, routing, self._arrivals, plan.work, plan.profile, kernel
            )

        return binding.get((), (prepared, block), bind)

    def run_experts(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the routed experts' sum for a choice that is already made."""
        if x.shape[0] == 0:
            return torch.empty_like(x) if out is None else out
        return self._run(x, weights, ids, out)

    def _run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return filled(out, run_traced(x, self._checked(x), weights, ids, self.plan))
        return self._current(x, ids.shape[1])(x, weights, ids, out)

    def _current(self, x: torch.Tensor, top_k: int) -> BoundToPlan:
        """Return the experts, bound to the tensors that the layer has now."""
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
        """Bind the experts now, so that the first call need not."""
        shape = self.record.shape
        table = self.source.experts().matrices[0].data
        self._current(table.new_empty((0, shape.hidden), dtype=DTYPES[shape.dtype]), shape.top_k)

    def _bind(self, x: torch.Tensor, top_k: int) -> BoundToPlan:
        for _, binding in self.fused.values():  # or they would keep the replaced weights alive
            binding.forget()
        experts = self._checked(x)
        plan = fitted(self.plan, experts, top_k, x)
        cached = self.source.cached_layer
        if cached is not None:
            cached.follow(experts)
        run = OffloadedRun(cached, plan) if cached else PreparedExperts(experts, plan).ready()
        self.reads_in_place = _storages(experts.tensors) <= _storages(self.source.tensors())
        return run


def _storages(tensors: list[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
