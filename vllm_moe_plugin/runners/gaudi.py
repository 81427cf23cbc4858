"""Gaudi, beside vllm-gaudi and Intel Neural Compressor (INC)."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..ops.backends.base import ANY_COUNT, Device
from ..ops.backends.hpu.chip import CHIPS, Chip, is_lazy, this_chip
from ..ops.backends.hpu.op import OP_ACTIVATIONS, weighing_inputs
from ..ops.backends.hpu.table import routing_table
from ..ops.backends.prepared import Recipe, run_traced
from ..ops.checks import Unsupported
from ..ops.spec import Shape, local_rows
from ..plan.layer import PreparedLayer
from ..plan.record import LayerRecord, Scheme
from .base import Runner
from .inc import IncWeights, is_measuring, is_patched, op_computes


class GaudiRunner(Runner):
    backends = ("hpu", "torch")
    devices = CHIPS
    surveyed = (
        (("qwen3-30b-a3b", "bf16"), ("deepseek-v3-tp8", "fp8"), ("olmoe", "bf16")),
        (1, 16, 64, 512, 4096),
    )
    inlines_everything = True
    offloads = False
    late_adoption = "gaudi"
    _on_trial = False

    @classmethod
    def is_home(cls, platform: Any) -> bool:
        return platform.device_name == "hpu"

    @classmethod
    def drives(cls, device: Device) -> bool:
        return isinstance(device, Chip)

    @classmethod
    def describe(cls, place: torch.device, eager: bool) -> Chip:
        return this_chip(graph=is_lazy() or not eager)

    @classmethod
    def before_patching(cls) -> None:
        # vllm-gaudi overwrites MoERunner.forward on import. Importing it now puts our wrapper on top.
        __import__("vllm_gaudi").register_ops()

    def reach(self, weights: Any) -> IncWeights:
        return IncWeights(weights)

    def prepare(self, record: LayerRecord, source: Any, recipe: Recipe) -> PreparedLayer:
        op = _op_of(source)
        # What the user has set through vllm-gaudi's VLLM_MOE_CHUNK, if anything.
        if sizes := getattr(op, "chunk_size_list", None):
            chunks = tuple(zip([*op.token_boundary_list[:-1], ANY_COUNT], sizes, strict=True))  # type: ignore[union-attr]
            recipe = replace(recipe, device=recipe.device._replace(chunks=chunks)).registered()
        layer = GaudiLayer(record, source, recipe)
        layer.on_trial = self._on_trial
        return layer

    def has_rival(self, record: LayerRecord, source: Any) -> bool:
        """vllm-gaudi drops the options that its op lacks, and a measuring op must see only real tokens."""
        exact = op_computes(record.activation, record.expert_bias) and not record.weight_on_input
        return exact and not is_measuring(_op_of(source))

    def as_served(self, function: Callable[..., Any], whole: bool = True) -> Callable[..., Any]:
        """The compiled op is another implementation, and it is the one that will serve."""
        if is_lazy() or not self.device.graph:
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
        return super().trial_sizes(first, last, most_tokens if self.place.type == "hpu" else first + 7)

    @property
    def reference_place(self) -> torch.device:
        return torch.device("cpu")  # Gaudi would compile a graph for each of the reference's shapes

    def can_time(self) -> bool:
        return super().can_time() and not is_lazy()  # lazy mode skips unused results

    def as_loaded(self, shape: Shape, scheme: Scheme, tp: int) -> Shape:
        if scheme.producer in ("awq", "gptq", "quark"):
            raise Unsupported(f"vllm-gaudi does not load {scheme.producer} experts")
        if scheme.format.startswith("int") and not scheme.activations:
            raise Unsupported("vllm-gaudi repacks integer experts for a kernel of its own")
        by_channel = os.environ.get("VLLM_HPU_FORCE_CHANNEL_FP8", "1").lower() in ("1", "true")
        return (
            replace(shape, up_format="fp8", down_format="fp8") if shape.fp8_encoding and by_channel else shape
        )

    @property
    def card_bytes(self) -> int:
        return {"gaudi2": 96 << 30, "gaudi3": 128 << 30}.get(self.device.name, 0)

    def spare_bytes(self) -> int | None:
        return 8 << 30 if self.place.type == "hpu" else None


def _op_of(source: Any) -> Any:
    return getattr(getattr(source, "module", None), "moe_op", None)


class GaudiLayer(PreparedLayer):
    """It holds no tensor, and looks INC's op up on each call."""

    skips_padding = False  # vllm-gaudi marks no rows, and the op has no idle id
    on_trial = False
    source: Any

    def bind(self) -> None:
        pass

    def run_experts(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if x.shape[0] == 0:
            return torch.empty_like(x)
        op, record = _op_of(self.source), self.record
        call = functools.partial(self._run_incs_op, op)
        if record.weight_on_input:
            call = functools.partial(weighing_inputs, call)
        exact = op_computes(record.activation, record.expert_bias)
        if is_measuring(op):
            if not self.on_trial:  # random tokens would spoil the measurements
                measured = call(x, weights, ids)
                if exact:
                    return measured
        elif is_patched(op) and exact and not self.source.bypasses_op:
            return call(x, weights, ids)
        return run_traced(x, self._checked(x), weights, ids, self.recipe)

    def _run_incs_op(
        self, op: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        count, expert_map = op.experts_max - op.experts_min + 1, self.source.module._expert_map
        local, distinct = local_rows(ids, expert_map, count), self.record.routing is not None
        table, shares = routing_table(local, weights, count, expert_map is not None, distinct, op.experts_min)
        name = OP_ACTIVATIONS.get(self.record.activation.name, "silu")  # the biased overloads take none
        return op(x, table, shares.to(x.dtype), permuted_weights=True, activation=name)
