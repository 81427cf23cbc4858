"""Random weights for a layer's record."""

import os
from dataclasses import replace

import torch

from ..ops.checks import DTYPES
from ..ops.measure.samples import Sampler, with_static_scales
from ..plan.layer import Tables
from ..plan.record import LayerRecord
from ..runners import Platform

CPU_VALUES = 1 << 28  # random numbers come slowly on a CPU


class RandomLayer(Tables):
    """A layer that does not fit keeps its sizes and its router, and several ids share each stored expert."""

    def __init__(self, record: LayerRecord, platform: Platform) -> None:
        sampler, whole, spare = Sampler(platform.device, seed=1), record.shape, platform.spare_bytes()
        room = CPU_VALUES // (3 * whole.hidden * whole.width) if spare is None else spare / whole.expert_bytes
        self.stored = min(whole.experts, max(2, int(room)))
        # The reference also decodes an expert to fp32, and a CPU would be killed rather than refuse.
        needed = self.stored * whole.expert_bytes + 3 * 4 * whole.up.outputs * whole.hidden
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if spare is None else 2 * spare
        if needed > memory:
            raise MemoryError(
                f"{self.stored} experts need {needed / 2**30:.0f} GiB to be checked, and there are "
                f"{memory / 2**30:.0f}; check one rank's share with --tp"
            )
        options = record.work.activation.keywords() | {"weight_on_input": record.work.weight_on_input}
        del options["gated"]
        if self.stored < whole.experts:
            options["expert_map"] = torch.arange(whole.id_count, device=platform.device) % self.stored
        if record.work.expert_bias:
            for name, gemm in (("gate_up_bias", whole.up), ("down_bias", whole.down)):
                options[name] = sampler.normal(self.stored, gemm.outputs, dtype=DTYPES[whole.dtype]) / 4
        experts = sampler.experts(replace(whole, experts=self.stored), **options)
        bias = 0.1 * sampler.normal(experts.id_count) if record.selection_bias else None
        super().__init__(with_static_scales(experts) if record.work.static_scales else experts, bias)
