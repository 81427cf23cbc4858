"""Run a layer's router and experts on random tokens, against the reference."""

from typing import NamedTuple

import torch

from ..ops.backends.base import ANY_COUNT, Kernel
from ..ops.backends.prepared import Recipe
from ..ops.backends.reference import run_reference
from ..ops.checks import DTYPES
from ..ops.front import route
from ..ops.spec import Work
from ..ops.testing.compare import ROUTING_TOLERANCE, routing_error, row_errors, spread_rows, tolerance
from ..ops.testing.samples import Sampler
from .layer import Source
from .platform import Platform
from .record import LayerRecord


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
    def __init__(self, platform: Platform, record: LayerRecord, source: Source, kernel: Kernel) -> None:
        self.platform, self.record, self.source, self.kernel = platform, record, source, kernel
        shape, experts = record.shape, source.experts()
        # Where `check` stores fewer experts than the record has, several ids share each.
        distinct = record.work.distinct and experts.matrices[1].shape[0] == shape.experts
        work = Work.of(experts, shape.top_k, DTYPES[shape.dtype], distinct)
        recipe = Recipe(work, platform.device, ((ANY_COUNT, kernel),)).registered()
        self.layer, self.sampler = platform.prepare(record, source, recipe), Sampler(platform.place)
        self.run = platform.as_served(self._run)

    def batch(self, tokens: int) -> Batch:
        shape = self.record.shape
        x = self.sampler.normal(tokens, shape.hidden, dtype=DTYPES[shape.dtype])
        logits = self.sampler.logits(tokens, self.source.experts().id_count)
        if self.record.routing is not None:
            return Batch(x, logits, None)
        shares, ids = logits.softmax(1).topk(shape.top_k)
        return Batch(x, logits, (shares / shares.sum(1, keepdim=True), ids.int()))

    def _run(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        weights, ids = batch.choice or self.layer.route(batch.logits)
        return self.layer.run_experts(batch.x, weights, ids), weights, ids

    def check(self, batch: Batch) -> Outcome:
        record, tokens = self.record, len(batch.x)
        out, weights, ids = map(spread_rows, self.run(batch))
        routing = 0.0
        if record.routing is not None:
            routing = routing_error(
                weights, ids, spread_rows(batch.logits), record.routing, self.source.selection_bias()
            )
        limit = tolerance(out.dtype, fp8_activations=bool(self.kernel.rounding))
        if routing > ROUTING_TOLERANCE:
            return Outcome(tokens, routing, 0.0, limit)
        expected = self._reference(spread_rows(batch.x), weights, ids, self.kernel.rounding == "static")
        if not expected.isfinite().all():
            raise NoReference("its weights give no finite reference to check the plugin against")
        return Outcome(tokens, routing, float(row_errors(out, expected).max()), limit)

    def typical_error(self, out: torch.Tensor, batch: Batch) -> float:
        """Of someone else's output. The median forgives a row whose tie was broken the other way."""
        x, logits, out = (spread_rows(each, 32) for each in (batch.x, batch.logits, out))
        record = self.record
        if record.routing is None:
            weights, ids = (spread_rows(each, 32) for each in batch.choice or ())
        else:
            weights, ids = route(logits, record.routing, self.source.selection_bias(), "reference")
        expected = [self._reference(x, weights, ids, static) for static in {False, record.static_scales}]
        return min(float(row_errors(out, each).median()) for each in expected)

    def _reference(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, static: bool
    ) -> torch.Tensor:
        fp8_max = self.platform.device.fp8_max if static else None
        return run_reference(
            x.to(self.platform.reference_place), self.source.experts(), weights, ids, fp8_max
        )
