"""What offloading costs: a layer's time in and out of the pool, and the speed of its copies."""

import functools
import itertools
from typing import NamedTuple

import torch

from ..backends.base import Run
from ..backends.plan import Plan
from ..backends.prepared import BACKENDS, PreparedExperts
from ..backends.triton.launch import Launch
from ..checks import DTYPES
from ..front import route
from ..offload import OffloadedRun, Pool, mailbox, protocol
from ..offload.policy import Admit
from ..offload.tables import as_rows, expert_tables, held_in, layout_of, split_into_tables
from ..spec import Experts, Routing, Shape, Work
from .samples import Sampler
from .timing import time_side_by_side

STEPS = 128  # of one token each, with routes skewed by Zipf's law
AUDITED_LAYERS = 48


class OffloadTimes(NamedTuple):
    """These are one layer's times for one token, and the speeds of copying it to the card."""

    hit_rate: float
    resident_us: float  # with no pool
    all_hit_us: float  # through a pool that holds every expert
    pooled_us: float  # through a pool that holds the given share
    in_place_us: float  # as under --cpu-offload-gb, with the same share on the card
    copy_gb_s: float  # by the pool's own copy
    dma_gb_s: float  # by torch's

    @property
    def summary(self) -> dict[str, float]:
        return {
            "times as fast as reading in place": self.in_place_us / self.pooled_us,
            "copy over DMA": self.copy_gb_s / self.dma_gb_s,
            "µs added when all hit": self.all_hit_us - self.resident_us,
        }


def on_host(experts: Experts, pinned: bool) -> Experts:
    """Copy a layer to host memory."""
    layout = layout_of(experts)
    count = experts.matrices[1].shape[0]
    memory = torch.empty(count * sum(layout), dtype=torch.uint8, pin_memory=pinned)
    rows = split_into_tables(memory, layout, count)
    for target, table in zip(rows, expert_tables(experts), strict=True):
        source = as_rows(table)
        target[:, : source.shape[1]] = source
    return held_in(experts, rows, lambda each: each.cpu().pin_memory() if pinned else each)


@torch.no_grad()
def time_offload(
    shape: Shape, routing: Routing, share: float, backend: str, device: torch.device
) -> OffloadTimes:
    """Time a random layer with `share` of its experts in a pool, beside the other ways to run it.

    Raises ArithmeticError unless they all give the same bits.
    """
    sampler = Sampler(device)
    chosen = BACKENDS[backend]
    dtype = DTYPES[shape.dtype]
    resident = sampler.experts(shape)
    host = on_host(resident, pinned=device.type == "cuda")
    x = sampler.normal(1, shape.hidden, dtype=dtype)
    plan = Plan.of(chosen, Work.of(resident, shape.top_k, dtype), chosen.describe(device))
    choices = [route(sampler.logits(1, shape.id_count, skewed=True), routing) for _ in range(STEPS)]
    partial_pool = Pool([host], max(1, round(share * shape.experts)), device)
    whole_pool = Pool([host], shape.experts, device)

    run_resident = PreparedExperts(resident, plan)
    offloaded_runs: list[Run] = [
        OffloadedRun(whole_pool.layers[0], plan),
        OffloadedRun(partial_pool.layers[0], plan),
        PreparedExperts(host, plan),  # which reads host memory over the link
    ]
    for choice, run in itertools.product(choices, offloaded_runs):
        if not torch.equal(run(x, *choice), run_resident(x, *choice)):
            raise ArithmeticError("the offloaded layer's result differs from the resident one's")
    partial_pool.forget_counts()
    runs: list[Run] = [run_resident, *offloaded_runs]
    calls = [[functools.partial(run, x, *choice) for choice in choices] for run in runs]
    on_card, all_hit, pooled, over_link = (each.median_us for each in time_side_by_side(calls, device))

    hits, misses, _ = partial_pool.counts()
    copy_gb_s, dma_gb_s = _copy_speeds(whole_pool, resident, in_triton=backend == "triton")
    return OffloadTimes(
        hit_rate=hits / (hits + misses),
        resident_us=on_card,
        all_hit_us=all_hit,
        pooled_us=pooled,
        in_place_us=share * on_card + (1 - share) * over_link,
        copy_gb_s=copy_gb_s,
        dma_gb_s=dma_gb_s,
    )


def _copy_speeds(pool: Pool, resident: Experts, in_triton: bool) -> list[float]:
    """Return the GB/s at which the pool's mover, and then torch, copy a whole layer from the host.

    `pool` has an entry for every expert of its one layer, and is emptied.
    """
    pool.clear()
    layer = pool.layers[0]
    mover = layer.mover(in_triton)

    def by_mover() -> None:
        mover.stage(pool.partitions[0].rows, everything=True)

    def by_torch() -> None:
        for table, rows in zip(expert_tables(resident), layer.host, strict=True):
            as_rows(table).copy_(rows, non_blocking=True)

    size = sum(rows.numel() for rows in layer.host)
    timings = time_side_by_side([[by_mover], [by_torch]], pool.device)
    return [size / timing.median_us / 1e3 for timing in timings]


def pool_launches(shape: Shape, share: float) -> tuple[list[Launch], torch.Tensor]:
    """List a pool's own launches, on tensors that take no memory, for the audit to compile.

    The pool holds `share` of a model of many layers. One layer's map of entries comes with the launches.
    """
    from ..offload import handover
    from ..offload.kernels import TritonMover

    meta = torch.device("meta")
    experts = Sampler(meta).experts(shape)
    pool = Pool([experts] * AUDITED_LAYERS, round(share * AUDITED_LAYERS * shape.experts), meta)
    layer = pool.layers[0]
    mover = layer.mover(in_triton=True)
    assert isinstance(mover, TritonMover) and layer.staging
    entries = mover.state.entry_of[0]
    x = torch.empty(1, shape.hidden, dtype=DTYPES[shape.dtype], device=meta)
    ids = torch.empty(1, shape.top_k, dtype=torch.int32, device=meta)
    contents = protocol.contents_for(shape.hidden, meta)
    status = ids.new_empty(3)
    launches = [
        mover.plan_launch(ids, Admit.EVERY_MISS, prefetched=False),
        mover.admit_launch,
        mover.stage_launch(layer.staging, everything=False),
        handover.posting(contents, status, 0, entries, experts.expert_map, x, ids.float(), ids),
        handover.collecting(contents, status, x, mailbox.WAIT_SECONDS),
    ]
    return launches, entries
