"""Random weights for a layer's record."""

from dataclasses import replace

import torch

from ..ops import Experts
from ..ops.checks import DTYPES
from ..ops.testing.samples import Sampler, with_static_scales
from ..plan.record import LayerRecord
from ..runners import Runner

CPU_VALUES = 1 << 28  # random numbers come slowly on a CPU


class RandomLayer:
    """A layer that does not fit keeps its sizes and its router, and several ids share each stored expert."""

    def __init__(self, record: LayerRecord, runner: Runner) -> None:
        sampler, whole, spare = Sampler(runner.place, seed=1), record.shape, runner.spare_bytes()
        room = CPU_VALUES // (3 * whole.hidden * whole.width) if spare is None else spare / whole.expert_bytes
        self.stored = min(whole.experts, max(2, int(room)))
        options = record.activation.keywords() | {"weight_on_input": record.weight_on_input}
        del options["gated"]
        if self.stored < whole.experts:
            options["expert_map"] = (
                torch.arange(whole.experts * whole.ranks, device=runner.place) % self.stored
            )
        if record.expert_bias:
            for name, gemm in (("gate_up_bias", whole.up), ("down_bias", whole.down)):
                options[name] = sampler.normal(self.stored, gemm.outputs, dtype=DTYPES[whole.dtype]) / 4
        experts = sampler.experts(replace(whole, experts=self.stored), **options)
        self._experts = with_static_scales(experts) if record.static_scales else experts
        self._bias = 0.1 * sampler.normal(experts.id_count) if record.selection_bias else None

    def tensors(self) -> list[torch.Tensor]:
        return self._experts.tensors

    def experts(self) -> Experts:
        return self._experts

    def selection_bias(self) -> torch.Tensor | None:
        return self._bias
