"""Run a layer's router and experts on random tokens, against the reference."""

from typing import NamedTuple

import torch

from ..ops.backends.adapted import LowRank
from ..ops.backends.base import JOINED_TOKENS, Choice, KernelConfig
from ..ops.backends.hpu.op import weighing_inputs
from ..ops.backends.plan import Plan
from ..ops.backends.prepared import BACKENDS
from ..ops.backends.reference import run_reference
from ..ops.backends.routers import BoundRouter
from ..ops.backends.torch.router import shared_choice
from ..ops.checks import DTYPES
from ..ops.formats import Weight
from ..ops.measure.compare import (
    ROUTING_TOLERANCE,
    routing_error,
    row_error,
    row_errors,
    spread_rows,
    tolerance,
)
from ..ops.measure.samples import Sampler
from ..ops.spec import Routing, Work
from .layer import Source
from .platform import Platform
from .record import LayerRecord

CHECKED_TOKENS, CHECKED_RANK = (1, 70), 8  # for LoRA
SEED = 0x5EED  # not a usual one, or the tokens might be rows of a random model's weights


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
    def __init__(self, platform: Platform, record: LayerRecord, source: Source, kernel: KernelConfig) -> None:
        self.platform, self.record, self.source, self.kernel = platform, record, source, kernel
        shape, experts = record.shape, source.experts()
        # Where `check` stores fewer experts than the record has, several ids share each.
        distinct = record.work.distinct and experts.matrices[1].shape[0] == shape.experts
        work = Work.of(experts, shape.top_k, DTYPES[shape.dtype], distinct)
        plan = Plan.only(kernel, work, platform.profile)
        self.layer, self.sampler = platform.prepare(record, source, plan), Sampler(platform.device, SEED)
        self.run = platform.as_served(self._run)

    def batch(self, tokens: int) -> Batch:
        record, shape, experts = self.record, self.record.shape, self.source.experts()
        x = self.sampler.normal(tokens, shape.hidden, dtype=DTYPES[shape.dtype])
        if record.work.converted == "static" and (scale := experts.matrices[0].static_scale) is not None:
            x = x * min(1.0, float(scale) * self.platform.profile.fp8_max / 5)  # as large as were measured
        logits = self.sampler.logits(tokens, record.logit_count)
        if shape.id_count > shape.experts:
            routed = shape.id_count - (record.shared.experts if record.shared else 0)
            bias = self.source.selection_bias() if record.routing else None  # EPLB has more ids than biases
            logits[0, :routed] = self.sampler.reaching(
                experts, record.routing or Routing(shape.top_k), bias, routed
            )
        if record.routing is not None:
            return Batch(x, logits, None)
        shares, ids = logits.softmax(1).topk(shape.top_k)
        return Batch(x, logits, (shares / shares.sum(1, keepdim=True), ids.int()))

    def _run(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if batch.choice:
            return self.layer.run_experts(batch.x, *batch.choice), *batch.choice
        return self.layer.forward(batch.x, batch.logits)

    def check(self, batch: Batch) -> Outcome:
        tokens, (out, weights, ids) = len(batch.x), self.run(batch)
        routing = self._routing_error((weights, ids), batch.logits)
        if (
            not batch.choice
            and BACKENDS[self.kernel.backend].has_opaque_router
            and out.dtype != batch.logits.dtype
        ):
            # A gate gives either dtype, and each is a kernel of its own.
            narrow = batch.logits.to(out.dtype)
            choice = (
                self.layer.forward(batch.x, narrow)[1:]
                if tokens <= JOINED_TOKENS
                else self.layer.route(narrow)
            )
            routing = max(routing, self._routing_error(choice, narrow))
        limit = tolerance(out.dtype, fp8_activations=bool(self.kernel.activation_quant))
        if routing > ROUTING_TOLERANCE:
            return Outcome(tokens, routing, 0.0, limit)
        x, out, weights, ids = map(spread_rows, (batch.x, out, weights, ids))
        if not (self.source.experts().local(ids) >= 0).any():
            raise NoReference("no token reaches this rank's experts, so they cannot be checked")
        expected = self.reference(x, weights, ids, self.kernel.activation_quant == "static")
        if not expected.isfinite().all():
            raise NoReference("its weights give no finite reference to check the plugin against")
        return Outcome(tokens, routing, row_error(out, expected), limit)

    def _routing_error(self, choice: Choice, logits: torch.Tensor) -> float:
        routing, shared = self.record.routing, self.record.shared
        if routing is None:
            return 0.0
        weights, ids = (spread_rows(each[:, : routing.top_k]) for each in choice)
        routed = spread_rows(logits[:, : logits.shape[1] - (shared.logits if shared else 0)])
        error = routing_error(weights, ids, routed, routing, self.source.selection_bias())
        for actual, expected in zip(choice, shared_choice(shared, logits) if shared else (), strict=False):
            error = max(error, row_error(actual[:, routing.top_k :].float(), expected))
        return error

    def typical_error(self, out: torch.Tensor, batch: Batch) -> float:
        """Of someone else's output. The median forgives a row whose tie was broken the other way."""
        record, rows = self.record, slice(32)
        if record.routing is None:
            weights, ids = (each[rows] for each in batch.choice or ())
        else:
            router = BoundRouter(BACKENDS["reference"], record.routing, record.shared)
            weights, ids = router(batch.logits[rows], self.source.selection_bias())
        # Under EP, most rows may have no expert here, and zeros would agree.
        reached = (self.source.experts().local(ids) >= 0).any(1).cpu()
        expected = [
            self.reference(batch.x[rows], weights, ids, each) for each in {False, record.work.static_scales}
        ]
        return min(float(row_errors(out[rows], each)[reached].median()) for each in expected)

    def reference(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, static: bool
    ) -> torch.Tensor:
        fp8_max = self.platform.profile.fp8_max if static else None
        device, experts = self.platform.reference_device, self.source.experts()

        def run(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            return run_reference(x, experts, weights, ids, fp8_max)

        if static and experts.weight_on_input and BACKENDS[self.kernel.backend].weighs_before_rounding:
            return weighing_inputs(run, x.to(device), weights.to(device), ids.to(device))
        return run(x.to(device), weights, ids)


def projection_fault(trial: Trial) -> str:
    """The adapters' path, with updates of zero, beside the reference."""
    experts, dtype = trial.source.experts(), DTYPES[trial.record.shape.dtype]

    def no_update(table: Weight) -> list[LowRank]:
        sizes = (CHECKED_RANK, table.shape[2]), (table.shape[1], CHECKED_RANK)
        return [LowRank(*(table.data.new_zeros((1, 1, *size), dtype=dtype) for size in sizes))]

    adapted = trial.layer.adapted(*map(no_update, experts.matrices))
    for tokens in CHECKED_TOKENS:
        batch = trial.batch(tokens)
        weights, ids = batch.choice or trial.layer.route(batch.logits)
        out = adapted(batch.x, weights, ids, torch.zeros_like(ids[:, 0]))
        if (error := row_error(out, trial.reference(batch.x, weights, ids, static=False))) > tolerance(dtype):
            return f"the plugin's LoRA path is wrong at {tokens} tokens (error {error:.3g})"
    return ""
