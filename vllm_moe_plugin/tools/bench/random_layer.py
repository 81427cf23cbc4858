"""Random weights for a layer's record: its gate, its routed experts and its shared expert."""

import os
from dataclasses import replace

import torch
import torch.nn.functional as F

from ...ops.backends.reference import finish_block, run_reference
from ...ops.block import Block, BlockShape
from ...ops.checks import DTYPES
from ...ops.formats import Weight
from ...ops.front import route
from ...ops.measure.samples import Sampler, with_static_scales
from ...ops.measure.timing import cold_turns
from ...ops.spec import Experts, Routing
from ...plan.layer import Tables
from ...plan.record import LayerRecord
from ...plan.subject import Batch, Rival, Subject, Surroundings
from ...runners import Platform

CPU_VALUES = 1 << 28  # random numbers come slowly on a CPU
CPU_COPIES_BYTES = 1 << 30
MOST_COPIES = 16


class RandomLayer:
    """This holds copies of one random block.

    To be timed it has enough that a call's weights have left the cache before their next turn. To be checked
    it has one, and if that does not fit, several ids share each stored expert.
    """

    def __init__(self, record: LayerRecord, platform: Platform, timed: bool = False) -> None:
        self.record = record
        self.platform = platform
        self.shape = record.shape
        self.routing = record.routing or Routing(record.shape.top_k)
        self.sampler = Sampler(platform.device, seed=1)
        self.stored = self.shape.experts if timed else self._experts_that_fit()
        self.experts = _as_served(self._draw_experts())
        self.bias = None
        if record.selection_bias:
            self.bias = 0.1 * self.sampler.normal(record.logit_count)
        self.block = self._draw_block()
        self.copies = [(self.experts, self.block)]
        copies = self._copies_needed() if timed else 1
        for _ in range(copies - 1):
            self.copies.append((_as_served(_cloned(self.experts)), _cloned_block(self.block)))

    def subjects(self, rival: Rival | None = None) -> list[Subject]:
        """Return each copy as the start-up race takes a layer."""
        return [
            Subject(Tables(experts, self.bias), rival or Rival(), Surroundings(block))
            for experts, block in self.copies
        ]

    def batches(self, tokens: int, skewed: bool = False) -> list[Batch]:
        """Draw a batch for each turn that it takes to empty the cache. Turn n is for copy n % len(copies)."""
        turns = cold_turns(self.shape.expert_bytes * self.shape.experts_hit(tokens))
        if not self.platform.caches_weights:
            turns = min(turns, len(self.copies))
        drawn = [self._tokens(tokens, skewed) for _ in range(turns)]
        if self.shape.id_count > self.shape.experts:  # the first is checked, so an expert here must run
            tries = self._batch_of(self._tokens(1024, skewed))
            reaches = (self.experts.local(self.choose(tries)[1]) >= 0).any(1)
            first_that_reaches = int(reaches.int().argmax())
            drawn[0][0] = tries.x[first_that_reaches]
        return [self._batch_of(x) for x in drawn]

    def choose(self, batch: Batch, backend: str = "torch") -> tuple[torch.Tensor, torch.Tensor]:
        """Route a batch, and return each token's weights and expert ids."""
        return route(batch.logits, self.routing, self.bias, backend)

    def expected(self, batch: Batch) -> torch.Tensor:
        """Compute the whole block's result with the reference."""
        device = self.platform.reference_device
        routed = run_reference(batch.x.to(device), self.experts, *self.choose(batch, "reference"))
        return finish_block(batch.x.to(device), routed, self.block)

    def _tokens(self, count: int, skewed: bool) -> torch.Tensor:
        x = self.sampler.normal(count, self.shape.hidden, dtype=DTYPES[self.shape.dtype])
        x[:, 0] = float(skewed)
        return x

    def _batch_of(self, x: torch.Tensor) -> Batch:
        gate = self.block.gate
        if gate is None:
            return Batch(x, self.sampler.logits(len(x), self.record.logit_count), None)
        return Batch(x, F.linear(x.to(gate.weight.dtype), gate.weight, gate.bias), None)

    def _draw_block(self) -> Block:
        dtype = self.shape.dtype
        shape = self.record.block or BlockShape(gate_dtype=dtype, logits_dtype=dtype)
        block = self.sampler.block(shape, replace(self.shape, total=self.record.logit_count))
        if block.gate is not None:
            # A token's first value weighs a popularity by Zipf's law, which trained routers roughly follow.
            ranks = torch.arange(1, len(block.gate.weight) + 1, device=self.platform.device)
            block.gate.weight[:, 0] = -ranks.log()
        return block

    def _draw_experts(self) -> Experts:
        work = self.record.work
        shape = self.shape
        options = work.activation.keywords() | {"weight_on_input": work.weight_on_input}
        del options["gated"]  # the shape has it
        if self.stored < shape.experts:
            options["expert_map"] = torch.arange(shape.id_count, device=self.platform.device) % self.stored
        if work.expert_bias:
            for name, gemm in (("gate_up_bias", shape.up), ("down_bias", shape.down)):
                options[name] = self.sampler.normal(self.stored, gemm.outputs, dtype=DTYPES[shape.dtype]) / 4
        experts = self.sampler.experts(replace(shape, experts=self.stored), **options)
        return with_static_scales(experts) if work.static_scales else experts

    def _experts_that_fit(self) -> int:
        """Return how many experts to store for a check. Raises MemoryError if too few would fit."""
        shape = self.shape
        spare = self.platform.spare_bytes()
        if spare is None:
            room = CPU_VALUES // (3 * shape.hidden * shape.width)
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        else:
            room = int(spare / shape.expert_bytes)
            memory = 2 * spare
        stored = min(shape.experts, max(2, room))
        # The reference also decodes an expert to fp32, and a CPU would be killed rather than refuse.
        needed = stored * shape.expert_bytes + 3 * 4 * shape.up.outputs * shape.hidden
        if needed > memory:
            raise MemoryError(
                f"{stored} experts need {needed / 2**30:.0f} GiB to be checked, and there are "
                f"{memory / 2**30:.0f}; check one rank's share with --tp"
            )
        return stored

    def _copies_needed(self) -> int:
        spare = self.platform.spare_bytes()
        room = CPU_COPIES_BYTES if spare is None else spare // 2  # a rival makes copies of its own
        fitting = int(room / (self.shape.expert_bytes * self.shape.experts))
        return min(cold_turns(self.shape.expert_bytes * self.shape.experts_hit(1)), MOST_COPIES, fitting)


def _as_served(experts: Experts) -> Experts:
    """Space dense rows as vLLM does on ROCm: 256 bytes further apart if their length is a multiple of 512."""

    def spaced(weight: Weight) -> Weight:
        table = weight.data
        size = table.element_size()
        if not (torch.version.hip and weight.format.is_dense and table.shape[2] * size % 512 == 0):
            return weight
        return weight.with_tables(lambda _: F.pad(table, (0, 256 // size))[..., : table.shape[2]])

    return replace(experts, gate_up=spaced(experts.matrices[0]), down=spaced(experts.matrices[1]))


def _cloned(experts: Experts) -> Experts:
    up, down = (weight.with_tables(torch.clone) for weight in experts.matrices)
    return replace(experts, gate_up=up, down=down)


def _cloned_block(block: Block) -> Block:
    gate = block.gate and replace(block.gate, weight=block.gate.weight.clone())
    return replace(block, gate=gate, shared=block.shared and _cloned(block.shared))
