"""Run one kernel of a layer on random tokens, and compare it with the reference."""

from typing import NamedTuple

import torch

from ..ops.backends.base import JOINED_TOKENS, Choice, KernelConfig, VendorBackend
from ..ops.backends.hpu.op import weighing_inputs
from ..ops.backends.plan import Plan
from ..ops.backends.prepared import BACKENDS
from ..ops.backends.reference import Round, finish_block, run_reference
from ..ops.backends.routers import BoundRouter
from ..ops.backends.torch.router import shared_choice
from ..ops.backends.triton import TRITON
from ..ops.block import BlockResult, Gate
from ..ops.checks import DTYPES
from ..ops.front import route
from ..ops.measure import rounding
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
from .platform import Platform
from .record import LayerRecord
from .subject import Batch, Subject

TYPICAL_ROWS = 32  # of upstream's result that are compared
SEED = 0x5EED  # not a usual one, or the tokens might be rows of a random model's weights
TRIES = 256  # tokens among which one is sought that reaches this rank's experts


class Outcome(NamedTuple):
    """How far one batch's result is from the reference."""

    tokens: int
    routing_error: float
    experts_error: float
    tolerance: float
    gate_error: float = 0.0

    @property
    def fault(self) -> str:
        """Say which part is wrong, if any is."""
        for part, error, limit in (
            ("gate is", self.gate_error, self.tolerance),
            ("router is", self.routing_error, ROUTING_TOLERANCE),
            ("experts are", self.experts_error, self.tolerance),
        ):
            if error > limit:
                return (
                    f"the plugin's {part} wrong at {self.tokens} tokens (error {error:.3g}, limit {limit:g})"
                )
        return ""


class NoReference(Exception):
    """The layer cannot be checked, which says nothing against the kernel."""


class Trial:
    """One kernel, bound to one layer as it would serve."""

    def __init__(
        self, platform: Platform, record: LayerRecord, subject: Subject, kernel: KernelConfig
    ) -> None:
        self.platform = platform
        self.record = record
        self.subject = subject
        self.source = subject.source
        self.kernel = kernel
        self.calls_a_closed_op = isinstance(BACKENDS[kernel.backend], VendorBackend)
        self.block = subject.surroundings.block()
        self.sampler = Sampler(platform.device, SEED)
        shape = record.shape
        experts = self.source.experts()
        # Where `check` stores fewer experts than the record has, several ids share each.
        distinct = record.work.distinct and experts.matrices[1].shape[0] == shape.experts
        work = Work.of(experts, shape.top_k, DTYPES[shape.dtype], distinct)
        self.layer = platform.prepare(record, self.source, Plan.only(kernel, work, platform.profile))
        self.run = platform.as_served(self._run)

    def batch(self, tokens: int) -> Batch:
        """Draw a batch. Under expert parallelism, its first token reaches an expert on this rank."""
        record = self.record
        shape = record.shape
        x = self._tokens(tokens)
        if self.kernel.activation_quant:
            x = rounding.without_ties(x, self.source.experts().matrices[0], self.platform.profile.fp8_max)
        logits = self.sampler.logits(tokens, record.logit_count)
        if shape.id_count > shape.experts:
            routed = shape.id_count - (record.shared.experts if record.shared else 0)
            routing = record.routing or Routing(shape.top_k)
            bias = self.source.selection_bias() if record.routing else None  # EPLB has more ids than biases
            logits[0, :routed] = self.sampler.reaching(self.source.experts(), routing, bias, routed)
            if self.block is not None and self.block.gate is not None:
                x[0] = self._reaching_token(self.block.gate, routing)
        if record.routing is not None:
            return Batch(x, logits, None)
        shares, ids = logits.softmax(1).topk(shape.top_k)
        return Batch(x, logits, (shares / shares.sum(1, keepdim=True), ids.int()))

    def _tokens(self, count: int) -> torch.Tensor:
        shape = self.record.shape
        x = self.sampler.normal(count, shape.hidden, dtype=DTYPES[shape.dtype])
        if self.record.work.converted != "static":
            return x
        scale = self.source.experts().matrices[0].static_scale
        if scale is None:
            return x
        return x * min(1.0, float(scale) * self.platform.profile.fp8_max / 5)  # as large as were measured

    def _reaching_token(self, gate: Gate, routing: Routing) -> torch.Tensor:
        tries = self._tokens(TRIES)
        _, ids = route(gate.logits(tries), routing, self.source.selection_bias(), "torch")
        reaches = (self.source.experts().local(ids) >= 0).any(1)
        return tries[int(reaches.int().argmax())]

    def _run(self, batch: Batch) -> BlockResult:
        if batch.choice:
            return BlockResult(self.layer.run_experts(batch.x, *batch.choice), *batch.choice, batch.logits)
        if not self.kernel.fused:
            return BlockResult(*self.layer.forward(batch.x, batch.logits), batch.logits)
        assert self.block is not None, "only a layer with a block has fused candidates"
        run_block = self.layer.bound_block(batch.x, self.block)
        assert run_block is not None, "the trial's plan was made for these very experts"
        return run_block(batch.x, batch.logits, self.source.selection_bias(), None)

    def run_whole_block(self, batch: Batch) -> torch.Tensor:
        """Run all that serving does from the hidden states to the block's sum. It is what the race times."""

        def inner(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return self.run(Batch(self.subject.surroundings.as_received(x), logits, batch.choice)).out

        return self.subject.surroundings.around(inner, batch.x, batch.logits, self.kernel.fused)

    def run_with_narrow_logits(self, batch: Batch) -> tuple[Choice, torch.Tensor] | None:
        """Route again with the logits in the tokens' dtype, where that is a kernel of its own.

        A gate outside our kernels may give either dtype. Returns the choice, and those logits.
        """
        has_gate = self.kernel.fused and self.block is not None and self.block.gate is not None
        specialised = self.kernel.backend == TRITON.name and batch.x.dtype != batch.logits.dtype
        if batch.choice or has_gate or not specialised:
            return None
        logits = batch.logits.to(batch.x.dtype)
        if len(logits) > JOINED_TOKENS and not self.kernel.fused:
            return self.layer.route(logits), logits
        result = self._run(batch._replace(logits=logits))
        return (result.weights, result.ids), logits

    def check(self, batch: Batch) -> Outcome:
        """Compare each step with the reference: the gate if it is fused, the router, and the result."""
        tokens = len(batch.x)
        result = self.run(batch)
        block = self.block if self.kernel.fused else None
        gate_error = 0.0
        if block is not None and block.gate is not None:
            expected_logits = block.gate.logits(batch.x)
            if not expected_logits.isfinite().all():
                raise NoReference("its gate gives no finite reference to check the plugin against")
            gate_error = row_error(result.logits, expected_logits)
        routing = self._routing_error((result.weights, result.ids), result.logits)
        narrow = self.run_with_narrow_logits(batch)
        if narrow is not None:
            routing = max(routing, self._routing_error(*narrow))
        limit = tolerance(result.out.dtype)
        if routing > ROUTING_TOLERANCE:
            return Outcome(tokens, routing, 0.0, limit, gate_error)

        x, out, weights, ids = map(spread_rows, (batch.x, result.out, result.weights, result.ids))
        if not (self.source.experts().local(ids) >= 0).any():
            raise NoReference("no token reaches this rank's experts, so they cannot be checked")

        def expected(first: Round | None = None, second: Round | None = None) -> torch.Tensor:
            routed = self.reference(x, weights, ids, first, second)
            total = routed if block is None else finish_block(x, routed, block)
            if not total.isfinite().all():
                raise NoReference("its weights give no finite reference to check the plugin against")
            return total

        quantisation = self.kernel.activation_quant
        if not quantisation:
            return Outcome(tokens, routing, row_error(out, expected()), limit, gate_error)
        largest = self.platform.profile.fp8_max
        if quantisation == "dynamic" and self.calls_a_closed_op:
            error = rounding.error_rounded_inside(out, expected, largest, float(batch.x.abs().max()))
            return Outcome(tokens, routing, error, rounding.HIDDEN, gate_error)
        error = rounding.error_rounded_alike(out, expected, largest)
        return Outcome(tokens, routing, error, rounding.ALIKE, gate_error)

    def _routing_error(self, choice: Choice, logits: torch.Tensor) -> float:
        routing = self.record.routing
        shared = self.record.shared
        if routing is None:
            return 0.0
        weights, ids = (spread_rows(each[:, : routing.top_k]) for each in choice)
        routed = spread_rows(logits[:, : logits.shape[1] - (shared.logits if shared else 0)])
        error = routing_error(weights, ids, routed, routing, self.source.selection_bias())
        for actual, expected in zip(choice, shared_choice(shared, logits) if shared else (), strict=False):
            error = max(error, row_error(actual[:, routing.top_k :].float(), expected))
        return error

    def typical_error(self, out: torch.Tensor, batch: Batch) -> float:
        """Return the median error of upstream's rows, which forgives a tie that was broken the other way."""
        record = self.record
        rows = slice(TYPICAL_ROWS)
        if record.routing is None:
            weights, ids = (each[rows] for each in batch.choice or ())
        else:
            router = BoundRouter(BACKENDS["reference"], record.routing, record.shared)
            weights, ids = router(batch.logits[rows], self.source.selection_bias())
        # Under EP, most rows may have no expert here, and zeros would agree.
        reached = (self.source.experts().local(ids) >= 0).any(1).cpu()
        ways: list[Round | None] = [None]
        if record.work.static_scales:  # they suit only real activations, and clip others
            ways.append(rounding.as_the_weights(self.platform.profile.fp8_max))
        expected = (self.reference(batch.x[rows], weights, ids, way, way) for way in ways)
        return min(float(row_errors(out[rows], each)[reached].median()) for each in expected)

    def reference(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        first: Round | None = None,
        second: Round | None = None,
    ) -> torch.Tensor:
        """Compute the routed experts' result, with each GEMM's input rounded in the given way."""
        experts = self.source.experts()
        device = self.platform.reference_device

        def run(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            return run_reference(x, experts, weights, ids, (first, second))

        inputs = x.to(device), weights.to(device), ids.to(device)
        if first and experts.weight_on_input and self.calls_a_closed_op:
            return weighing_inputs(run, *inputs)  # the op is given tokens that are weighed already
        return run(*inputs)
