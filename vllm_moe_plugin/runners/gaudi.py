"""Gaudi, beside vllm-gaudi and Intel Neural Compressor (INC)."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from .. import settings
from ..ops.backends.base import ANY_COUNT, AnyProfile, filled
from ..ops.backends.hpu.chip import CHIPS, Chip, is_lazy, this_chip
from ..ops.backends.hpu.op import weighing_inputs
from ..ops.backends.hpu.overloads import OP_ACTIVATIONS, is_clamped, overload_for
from ..ops.backends.hpu.table import routing_table
from ..ops.backends.plan import Plan
from ..ops.backends.prepared import run_traced
from ..ops.checks import Unservable, Unsupported
from ..ops.spec import Work, local_rows
from ..plan.layer import PreparedLayer, Source
from ..plan.platform import Platform
from ..plan.record import LayerRecord
from ..settings import REENCODE
from . import gaudi_tables
from .inc import IncWeights, is_measuring, is_patched, op_computes

NATIVE_INT4 = "VLLM_WNA16_NATIVE_INT4_MOE"  # vllm-gaudi's own switch, from 0.33
INTEGERS_STAY = (
    f"vllm-gaudi repacks integer experts; for Intel's int4 op, set {settings.BACKEND}=hpu, or {NATIVE_INT4}=1"
)
# By the method that vLLM gives them elsewhere.
NOT_LOADED = {
    "GGUFMoEMethod": "GGUF",
    **dict.fromkeys(("QuarkW8A8Fp8MoEMethod", "QuarkW8A8Int8MoEMethod"), "Quark"),
    **dict.fromkeys(("QuarkW4A16Int4MoEMethod", "QuarkOCP_MX_MoEMethod"), "Quark"),
}


class Gaudi(Platform):
    backends = ("hpu", "torch")
    profiles = CHIPS
    surveyed = (
        (("qwen3-30b-a3b", "bf16"), ("deepseek-v3-tp8", "fp8"), ("olmoe", "bf16")),
        (1, 16, 64, 512, 4096),
    )
    inlines_everything = dispatches_itself = reencodes = True
    offloads = False
    late_adoption = "gaudi"
    _on_trial = False

    @classmethod
    def is_home(cls, vllm_platform: Any) -> bool:
        return vllm_platform.device_name == "hpu"

    @classmethod
    def drives(cls, profile: AnyProfile) -> bool:
        return isinstance(profile, Chip)

    @classmethod
    def describe(cls, device: torch.device, eager: bool) -> Chip:
        return this_chip(graph=is_lazy() or not eager)

    def source_of(self, weights: Any) -> IncWeights:
        source, module = IncWeights(weights), weights.module
        experts = source.experts()
        if (
            settings.reencodes()
            and experts.matrices[0].format.bits == 4
            and not experts.matrices[0].data.is_meta
        ):
            if not weights.owned:
                raise Unservable(
                    f"vllm-gaudi holds these experts, so they cannot be re-encoded; unset {REENCODE}"
                )
            gaudi_tables.reencode(module, experts.matrices, self.profile.fp8_max)
            experts = source.experts()
        if weights.storage.kind == "int" and not gaudi_tables.kept_fp8(module):
            gaudi_tables.keep_int_parts(module, experts.matrices)
        if is_clamped(experts.nonlinearity) and not (experts.interleaved or is_measuring(_op_of(source))):
            work = Work.of(replace(experts, interleaved=True), 1, module.moe_config.in_dtype)
            if overload_for(work, self.profile) and gaudi_tables.can_interleave(
                module, work.shape.up.outputs
            ):
                gaudi_tables.set_interleaved(module, True)
                weights.activation = work.activation
        return source

    def settle(self, module: Any, source: Any, plan: Plan) -> Plan:
        interleaved = getattr(module, "rows_interleaved", False)
        if plan.objection is None:
            source.empty_the_lists()
            if interleaved or gaudi_tables.kept_fp8(module) or hasattr(module, "w2_op_scale"):
                gaudi_tables.refuse_reloads(module)
        elif interleaved:  # vllm-gaudi cannot read such rows, so the two cannot share the layer
            gaudi_tables.set_interleaved(module, False)
            return Plan((replace(plan.objection, last=ANY_COUNT),))
        return plan

    def prepare(self, record: LayerRecord, source: Any, plan: Plan) -> PreparedLayer:
        op = _op_of(source)
        # What the user has set through vllm-gaudi's VLLM_MOE_CHUNK, if anything.
        if sizes := getattr(op, "chunk_size_list", None):
            chunks = tuple(zip([*op.token_boundary_list[:-1], ANY_COUNT], sizes, strict=True))  # type: ignore[union-attr]
            plan = plan.for_serving(record.work, plan.profile._replace(chunks=chunks))
        layer = GaudiLayer(record, source, plan)
        layer.on_trial = self._on_trial
        return layer

    def may_try_upstream(self, source: Any) -> bool:
        """A measuring op must see only real tokens."""
        return not is_measuring(_op_of(source))

    def may_time_upstream(self, source: Source) -> bool:
        return not (isinstance(source, IncWeights) and source.module.rows_interleaved)

    @contextlib.contextmanager
    def as_upstream_reads(self, source: Source) -> Iterator[None]:
        with contextlib.ExitStack() as afterwards:
            if isinstance(source, IncWeights) and source.module.rows_interleaved:
                gaudi_tables.set_interleaved(source.module, False)
                afterwards.callback(gaudi_tables.set_interleaved, source.module, True)
            yield

    def as_served(self, function: Callable[..., Any], whole: bool = True) -> Callable[..., Any]:
        """The compiled op is another implementation, and it is the one that will serve."""
        if is_lazy() or not self.profile.graph:
            return function
        options: dict[str, Any] = dict(backend="hpu_backend", dynamic=False)
        if utilities := sys.modules.get("vllm_gaudi.utils"):
            options = utilities.HPUCompileConfig().get_compile_args()
        options["fullgraph"] = whole
        return torch.compile(function, **options)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Every trial is another graph of one function. Past its limit, Dynamo would run them eagerly."""
        self._on_trial = True
        try:
            with torch._dynamo.config.patch(recompile_limit=1 << 12, accumulated_recompile_limit=1 << 12):
                yield
        finally:
            self._on_trial = False

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        return super().trial_sizes(first, last, most_tokens if self.device.type == "hpu" else first + 7)

    @property
    def reference_device(self) -> torch.device:
        return torch.device("cpu")  # Gaudi would compile a graph for each of the reference's shapes

    def can_time(self) -> bool:
        return super().can_time() and not is_lazy()  # lazy mode skips unused results

    def as_loaded(self, record: LayerRecord, method: str) -> LayerRecord:
        if reason := NOT_LOADED.get(method):
            raise Unservable(f"vllm-gaudi does not load {reason} experts")
        format, dtype = record.shape.up.format, record.shape.dtype
        if method == "CompressedTensorsWNA16MoEMethod" and not settings.takes_weights():
            raise Unsupported(INTEGERS_STAY)
        if method == "GptOssMxfp4MoEMethod" and os.environ.get("HPU_MXFP4_NATIVE") != "1":
            return record.with_shape(up_format=dtype, down_format=dtype)
        forced = os.environ.get("VLLM_HPU_FORCE_CHANNEL_FP8", "1").lower() in ("1", "true")
        if (format.is_fp8 and forced and "QUANT_CONFIG" not in os.environ) or (
            format.bits == 4 and settings.reencodes()
        ):
            return record.with_shape(up_format="fp8", down_format="fp8", fp8_encoding=str(self.profile.fp8))
        return record

    @property
    def card_bytes(self) -> int:
        return {"gaudi2": 96 << 30, "gaudi3": 128 << 30}.get(self.profile.name, 0)

    def spare_bytes(self) -> int | None:
        return 8 << 30 if self.device.type == "hpu" else None


def _op_of(source: Any) -> Any:
    return getattr(getattr(source, "module", None), "moe_op", None)


class GaudiLayer(PreparedLayer):
    """It holds no tensor, and looks INC's op up on each call."""

    skips_padding = False  # vllm-gaudi marks no rows, and the op has no idle id
    on_trial = False
    source: Any

    def bind(self) -> None:
        pass

    def _run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None
    ) -> torch.Tensor:
        return filled(out, self._result(x, weights, ids))

    def _result(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        op, work = _op_of(self.source), self.record.work
        call = functools.partial(self._run_incs_op, op)
        if work.weight_on_input:
            call = functools.partial(weighing_inputs, call)
        exact = op_computes(work.activation, work.expert_bias)
        if is_measuring(op):
            if not self.on_trial:  # random tokens would spoil the measurements
                measured = call(x, weights, ids)
                if exact:
                    return measured
        elif is_patched(op) and exact and not self.source.bypasses_op:
            return call(x, weights, ids)
        return run_traced(x, self._checked(x), weights, ids, self.plan)

    def _run_incs_op(
        self, op: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        count, expert_map = op.experts_max - op.experts_min + 1, self.source.module._expert_map
        local, distinct = local_rows(ids, expert_map, count), self.record.routing is not None
        table, shares = routing_table(local, weights, count, expert_map is not None, distinct, op.experts_min)
        name = OP_ACTIVATIONS.get(self.record.work.activation.name, "silu")  # the biased overloads take none
        return op(x, table, shares.to(x.dtype), permuted_weights=True, activation=name)
