"""What offloading costs: a layer's time in and out of the pool, and the speed of its copies."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..backends.base import Run
from ..backends.plan import Plan
from ..backends.prepared import BACKENDS, Prepared
from ..backends.triton.launch import Launch
from ..checks import DTYPES
from ..front import route
from ..offload import Pool, mailbox, protocol
from ..offload.policy import Admit
from ..offload.tables import as_rows, carved, expert_tables, held_in, layout_of
from ..spec import Experts, Routing, Shape, Work
from .samples import Sampler
from .timing import time_side_by_side

STEPS = 128  # of one token each, with routes skewed by Zipf's law
AUDITED_LAYERS = 48


class OffloadTimes(NamedTuple):
    hit_rate: float
    resident_us: float
    all_hit_us: float
    pooled_us: float
    in_place_us: float  # as under --cpu-offload-gb, with the same share on the card
    copy_gb_s: float
    dma_gb_s: float

    @property
    def summary(self) -> dict[str, float]:
        return {
            "times as fast as reading in place": self.in_place_us / self.pooled_us,
            "copy over DMA": self.copy_gb_s / self.dma_gb_s,
            "µs added when all hit": self.all_hit_us - self.resident_us,
        }


def on_host(experts: Experts, pinned: bool) -> Experts:
    layout, count = layout_of(experts), experts.matrices[1].shape[0]
    rows = carved(torch.empty(count * sum(layout), dtype=torch.uint8, pin_memory=pinned), layout, count)
    for target, source in zip(rows, map(as_rows, expert_tables(experts)), strict=True):
        target[:, : source.shape[1]] = source
    return held_in(experts, rows, lambda each: each.cpu().pin_memory() if pinned else each)


@torch.no_grad()
def time_offload(
    shape: Shape, routing: Routing, share: float, backend: str, device: torch.device
) -> OffloadTimes:
    sampler, chosen, dtype = Sampler(device), BACKENDS[backend], DTYPES[shape.dtype]
    resident = sampler.experts(shape)
    host, x = on_host(resident, device.type == "cuda"), sampler.normal(1, shape.hidden, dtype=dtype)
    plan = Plan.of(chosen, Work.of(resident, shape.top_k, dtype), chosen.describe(device))
    choices = [route(sampler.logits(1, shape.id_count, skewed=True), routing) for _ in range(STEPS)]
    part, whole = (
        Pool([host], slots, device) for slots in (max(1, round(share * shape.experts)), shape.experts)
    )
    runs: list[Run] = [
        Prepared(resident, plan),
        *(each.layers[0].prepare(plan) for each in (whole, part)),
        Prepared(host, plan),
    ]
    for choice, run in itertools.product(choices, runs[1:]):
        if not torch.equal(run(x, *choice), runs[0](x, *choice)):
            raise ArithmeticError("the offloaded layer's result differs from the resident one's")
    part.forget_counts()
    calls = [[functools.partial(run, x, *choice) for choice in choices] for run in runs]
    on_card, all_hit, pooled, over_link = (each.median_us for each in time_side_by_side(calls, device))

    whole.clear()
    layer, target = whole.layers[0], whole.partitions[0].rows
    copies: list[Callable[[], object]] = [
        functools.partial(layer.mover(backend == "triton").stage, target, everything=True),
        lambda: [
            to.copy_(rows, non_blocking=True)
            for to, rows in zip(map(as_rows, expert_tables(resident)), layer.host, strict=True)
        ],
    ]
    size, (hits, misses, _) = sum(rows.numel() for rows in layer.host), part.counts()
    speeds = (size / each.median_us / 1e3 for each in time_side_by_side([[each] for each in copies], device))
    in_place = share * on_card + (1 - share) * over_link
    return OffloadTimes(hits / (hits + misses), on_card, all_hit, pooled, in_place, *speeds)


def meta_launches(shape: Shape, share: float, amd: bool) -> tuple[list[Launch], torch.Tensor]:
    """The pool's own launches, for a model of many layers, and a layer's map of entries."""
    from ..offload import handover
    from ..offload.kernels import TritonMover

    experts, meta = Sampler("meta").experts(shape), torch.device("meta")
    layer = Pool([experts] * AUDITED_LAYERS, round(share * AUDITED_LAYERS * shape.experts), meta).layers[0]
    mover, ids = layer.mover(in_triton=True), torch.empty(1, shape.top_k, dtype=torch.int32, device=meta)
    assert isinstance(mover, TritonMover) and layer.staging
    x, entries = torch.empty(1, shape.hidden, dtype=DTYPES[shape.dtype], device=meta), mover.state.entry_of[0]
    box = protocol.contents_for(shape.hidden, meta), ids.new_empty(3)
    return [
        mover.planning(ids, Admit.EVERY_MISS, False),
        mover.admitting,
        mover.staging(layer.staging, False),
        handover.posting(*box, 0, entries, experts.expert_map, x, ids.float(), ids),
        handover.collecting(*box, x, mailbox.WAIT_SECONDS, amd),
    ], entries
