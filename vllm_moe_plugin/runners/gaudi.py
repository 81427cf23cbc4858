"""Gaudi, beside vllm-gaudi and Intel Neural Compressor (INC)."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..ops.backends.base import ANY_COUNT, Device
from ..ops.backends.hpu.chip import CHIPS, Chip, chip_name, is_lazy
from ..ops.backends.hpu.op import OP_ACTIVATIONS, fused_kind
from ..ops.backends.hpu.table import routing_table
from ..ops.backends.prepared import Recipe, run_traced
from ..ops.spec import Shape, local_rows, make_activation
from ..plan.layer import PreparedLayer
from ..plan.record import LayerRecord
from .base import Runner

# With biases, the converted op always computes this.
BIASED_ACTIVATION = make_activation("swigluoai", True, True)


class GaudiRunner(Runner):
    backends = ("hpu", "torch")
    devices = CHIPS
    inlines_everything = True

    @classmethod
    def is_home(cls, platform: Any) -> bool:
        return platform.device_name == "hpu"

    @classmethod
    def drives(cls, device: Device) -> bool:
        return isinstance(device, Chip)

    @classmethod
    def describe(cls, place: torch.device, eager: bool) -> Chip:
        return CHIPS[chip_name()]._replace(graph=is_lazy() or not eager)

    @classmethod
    def before_patching(cls) -> None:
        # vllm-gaudi overwrites MoERunner.forward on import. Importing it now puts our wrapper on top.
        __import__("vllm_gaudi").register_ops()

    def prepare(self, record: LayerRecord, source: Any, recipe: Recipe) -> PreparedLayer:
        op = getattr(getattr(source, "module", None), "moe_op", None)
        # What the user has set through vllm-gaudi's VLLM_MOE_CHUNK, if anything.
        if sizes := getattr(op, "chunk_size_list", None):
            chunks = tuple(zip([*op.token_boundary_list[:-1], ANY_COUNT], sizes, strict=True))  # type: ignore[union-attr]
            recipe = replace(recipe, device=recipe.device._replace(chunks=chunks)).registered()
        return GaudiLayer(record, source, recipe)

    def as_served(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiled op is another implementation, and it is the one that will serve."""
        compiles = self.place.type == "hpu" and self.device.graph and not is_lazy()
        return torch.compile(function, backend="hpu_backend", dynamic=False) if compiles else function

    def trial_sizes(self, first: int, last: int, most_tokens: int = ANY_COUNT) -> list[int]:
        return super().trial_sizes(first, last, most_tokens if self.place.type == "hpu" else first + 7)

    @property
    def reference_place(self) -> torch.device:
        return torch.device("cpu")  # Gaudi would compile a graph for each of the reference's shapes

    def can_time(self, vllm_config: Any) -> bool:
        return super().can_time(vllm_config) and not is_lazy()  # lazy mode skips unused results

    def as_loaded(self, shape: Shape) -> Shape:
        by_channel = os.environ.get("VLLM_HPU_FORCE_CHANNEL_FP8", "1").lower() in ("1", "true")
        return (
            replace(shape, up_format="fp8", down_format="fp8") if shape.fp8_encoding and by_channel else shape
        )

    def spare_bytes(self) -> int | None:
        return 8 << 30 if self.place.type == "hpu" else None


class GaudiLayer(PreparedLayer):
    """It holds no tensor: INC converts vllm-gaudi's `moe_op` after loading, and empties the weights."""

    def bind(self) -> None:
        pass

    def run_experts(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if x.shape[0] == 0:
            return torch.empty_like(x)
        module, record = getattr(self.source, "module", None), self.record
        op: Any = getattr(module, "moe_op", None)
        kind = fused_kind(record.activation, record.expert_bias, record.weight_on_input)
        fits = kind == "plain" or (
            kind == "bias" and record.expert_bias and record.activation == BIASED_ACTIVATION
        )
        if not (hasattr(op, "orig_mod") and fits):
            return run_traced(x, self._checked(x, weights, ids), weights, ids, self.recipe)
        count, expert_map = op.experts_max - op.experts_min + 1, module._expert_map  # type: ignore[union-attr]
        local, distinct = local_rows(ids, expert_map, count), record.routing is not None
        table, shares = routing_table(local, weights, count, expert_map is not None, distinct, op.experts_min)
        name = OP_ACTIVATIONS.get(record.activation.name, record.activation.name)
        return op(x, table, shares.to(x.dtype), permuted_weights=True, activation=name)
