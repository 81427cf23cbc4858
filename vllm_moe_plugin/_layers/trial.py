"""Run a layer's router and experts on random tokens, against the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ..ops import Experts, route
from ..ops._experts.reference import run_reference
from ..ops._formats.dense import DENSE_DTYPES
from ..ops._hpu.chip import Chip, is_lazy
from ..ops._proof.compare import ROUTING_TOLERANCE, routing_error, row_errors, spread_rows, tolerance
from ..ops._proof.samples import Sampler
from .plan import Device, activation_scaling
from .record import LayerRecord


class Kernels(Protocol):
    record: LayerRecord
    backend: str

    def experts(self) -> Experts: ...
    def selection_bias(self) -> torch.Tensor | None: ...
    def route(self, x: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]: ...
    def run_experts(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor: ...


class Batch(NamedTuple):
    x: torch.Tensor
    logits: torch.Tensor
    # Stands in for a foreign router, which may need state that only a real step has.
    choice: tuple[torch.Tensor, torch.Tensor] | None


class Outcome(NamedTuple):
    tokens: int
    routing_error: float
    experts_error: float
    tolerance: float

    @property
    def fault(self) -> str:
        for part, error, most in (
            ("router is", self.routing_error, ROUTING_TOLERANCE),
            ("experts are", self.experts_error, self.tolerance),
        ):
            if error > most:
                return (
                    f"the plugin's {part} wrong at {self.tokens} tokens (error {error:.3g}, limit {most:g})"
                )
        return ""


class NoReference(Exception):
    pass


class Trial:
    def __init__(self, kernels: Kernels, place: torch.device, device: Device, eager: bool = False) -> None:
        self.kernels, self.place, self.device = kernels, place, device
        self.compiles = place.type == "hpu" and not eager and not is_lazy()
        self.sampler = Sampler(place)
        self.run = self.as_served(self._run)

    def as_served(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """On Gaudi the compiled op is another implementation, and it is the one that will serve."""
        return torch.compile(function, backend="hpu_backend", dynamic=False) if self.compiles else function

    def batch(self, tokens: int) -> Batch:
        record, count = self.kernels.record, self.kernels.experts()._id_count
        x = self.sampler.normal(tokens, record.shape.hidden, dtype=DENSE_DTYPES[record.shape.dtype])
        logits = self.sampler.logits(tokens, count)
        if record.routing is not None:
            return Batch(x, logits, None)
        shares, ids = logits.softmax(1).topk(record.shape.top_k)
        return Batch(x, logits, (shares / shares.sum(1, keepdim=True), ids.int()))

    def _run(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        weights, ids = batch.choice or self.kernels.route(batch.x, batch.logits)
        return self.kernels.run_experts(batch.x, weights, ids), weights, ids

    def check(self, batch: Batch) -> Outcome:
        record, tokens = self.kernels.record, len(batch.x)
        out, weights, ids = map(spread_rows, self.run(batch))
        routing = 0.0
        if record.routing is not None:
            routing = routing_error(
                weights, ids, spread_rows(batch.logits), record.routing, self.kernels.selection_bias()
            )
        scaling = activation_scaling(record, self.device, self.kernels.backend, tokens, self.compiles)
        limit = tolerance(out.dtype, fp8_activations=bool(scaling))
        if routing > ROUTING_TOLERANCE:
            return Outcome(tokens, routing, 0.0, limit)
        expected = self._reference(spread_rows(batch.x), weights, ids, static=scaling == "static")
        if not expected.isfinite().all():
            raise NoReference("its weights give no finite reference to check the plugin against")
        return Outcome(tokens, routing, float(row_errors(out, expected).max()), limit)

    def typical_error(self, out: torch.Tensor, batch: Batch) -> float:
        """Of someone else's output. The median forgives a row whose tie was broken the other way."""
        x, logits, out = (spread_rows(each, 32) for each in (batch.x, batch.logits, out))
        record = self.kernels.record
        if record.routing is None:
            weights, ids = (spread_rows(each, 32) for each in batch.choice or ())
        else:
            weights, ids = route(logits, record.routing, self.kernels.selection_bias(), "reference")
        expected = [self._reference(x, weights, ids, static) for static in {False, record.static_scales}]
        return min(float(row_errors(out, each).median()) for each in expected)

    def _reference(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, static: bool
    ) -> torch.Tensor:
        experts, fp8_max = self.kernels.experts(), None
        if static:
            on_gaudi = isinstance(self.device, Chip)
            fp8_max = self.device.fp8_max if on_gaudi else torch.finfo(experts._up.data.dtype).max  # type: ignore[union-attr]
        # Gaudi would compile a graph for each of the reference's shapes.
        return run_reference(x.cpu() if self.place.type == "hpu" else x, experts, weights, ids, fp8_max)
