"""A layer with random weights, which runs as an adopted one does."""

from dataclasses import replace

import torch

from .._layers.record import LayerRecord, expert_options
from ..ops import Experts, Fp8Weight, route, run_experts
from ..ops._formats.dense import DENSE_DTYPES
from ..ops._hpu import run_hpu
from ..ops._proof.bench import expert_bytes
from ..ops._proof.samples import Sampler

CPU_VALUES = 1 << 28  # random numbers come slowly on a CPU
HPU_BYTES = 8 << 30


class RandomLayer:
    def __init__(self, record: LayerRecord, backend: str, place: torch.device) -> None:
        sampler, whole = Sampler(place, seed=1), record.shape
        ids = whole.experts * whole.ranks
        self.stored = min(whole.experts, max(2, _room_for_experts(record, place)))
        options = expert_options(record.activation, record.weight_on_input)
        del options["gated"]
        if self.stored < whole.experts:
            options["expert_map"] = torch.arange(ids, device=place) % self.stored
        if record.expert_bias:
            for name, gemm in (("gate_up_bias", whole.up), ("down_bias", whole.down)):
                options[name] = sampler.normal(self.stored, gemm.outputs, dtype=DENSE_DTYPES[whole.dtype]) / 4
        experts = sampler.experts(replace(whole, experts=self.stored), **options)
        if (
            record.static_scales
            and isinstance(experts.gate_up, Fp8Weight)
            and isinstance(experts.down, Fp8Weight)
        ):
            scale = torch.tensor(1 / 16, device=place)
            experts = replace(
                experts,
                gate_up=replace(experts.gate_up, input_scale=scale),
                down=replace(experts.down, input_scale=scale),
            )
        self.record, self.backend, self._experts = record, backend, experts
        self._bias = 0.1 * sampler.normal(experts._id_count) if record.selection_bias else None

    def experts(self) -> Experts:
        return self._experts

    def selection_bias(self) -> torch.Tensor | None:
        return self._bias

    def route(self, x: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.record.routing is not None
        return route(logits, self.record.routing, self._bias, self.backend)

    def run_experts(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if self.backend == "hpu":
            return run_hpu(x, self._experts, weights, ids, distinct=self.stored == self.record.shape.experts)
        return run_experts(x, self._experts, weights, ids, self.backend)


def _room_for_experts(record: LayerRecord, place: torch.device) -> int:
    """A layer that does not fit keeps its sizes and its router, and several ids share each stored expert."""
    shape = record.shape
    if place.type == "cpu":
        return CPU_VALUES // (3 * shape.hidden * shape.width)
    return int(
        (torch.cuda.mem_get_info()[0] // 2 if place.type == "cuda" else HPU_BYTES) / expert_bytes(shape)
    )
