"""`policy` and `transfer` in Triton. Nothing is read back, and no grid or address changes between calls."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..backends.triton import launch
from ..backends.triton.kernels.operands import Slots, local_expert
from ..backends.triton.launch import Launch, next_power_of_2
from ..backends.triton.launches import empty_slots
from . import policy
from .policy import Admit, State
from .transfer import Mover

const = tl.constexpr
CERTAIN, MEMORY, LAST_CALL, FREE = map(const, (policy.CERTAIN, policy.MEMORY, policy.LAST_CALL, policy.FREE))
ONE = const(int(Admit.ONE))
# Together they keep 1 MiB in flight, many times what hides the latency of PCIe.
COPY_PROGRAMS, COPY_BLOCK = 64, 4096


class Table(NamedTuple):
    """Each is an argument of its own: under HIP graphs, host addresses read from memory fault."""

    host: Any
    pool: Any
    target: Any
    HOST_STRIDE: tl.constexpr
    STRIDE: tl.constexpr
    WORDS: tl.constexpr


@triton.jit
def _admit(
    state: State,
    layer: tl.tensor,
    missing: tl.tensor,
    own_score: tl.tensor,
    admit: tl.tensor,
    LAYERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    row, entry = tl.arange(0, missing.shape[0]), tl.arange(0, BLOCK)
    owner = tl.load(state.owner + entry, entry < ENTRIES, 0)
    score = tl.load(state.score + owner, owner >= 0, 0)
    chance = score - score // LAST_CALL + (score & 1) * (CERTAIN // LAST_CALL)
    wait = (owner // EXPERTS + LAYERS - layer - 1) % LAYERS + (LAYERS * CERTAIN) // (chance + 1)
    wait = tl.where(owner < 0, FREE, tl.where((owner // EXPERTS == layer) & ((score & 1) == 1), -1, wait))
    wait = tl.where(entry < ENTRIES, wait, -1)
    count = tl.minimum(tl.sum(missing.to(tl.int32)), tl.sum((wait >= 0).to(tl.int32)))
    if admit == ONE:
        missing &= row == tl.argmax(tl.where(missing, own_score, -1), 0, tie_break_left=True)
        victims_score = tl.sum(tl.where(entry == tl.argmax(wait, 0, tie_break_left=True), score, 0))
        count = tl.minimum(
            count, (2 * tl.sum(tl.where(missing, own_score, 0)) >= 3 * victims_score).to(tl.int32)
        )
        tl.atomic_add(state.counts + 2, count.to(tl.int64), sem="relaxed")
    tl.debug_barrier()
    for job in range(count):
        victim, taken = tl.argmax(wait, 0, tie_break_left=True), tl.min(tl.where(missing, row, EXPERTS))
        evicted = tl.sum(tl.where(entry == victim, owner, 0))
        tl.store(state.entry_of + evicted, -1, evicted >= 0)
        tl.store(state.entry_of + layer * EXPERTS + taken, victim)
        tl.store(state.owner + victim, layer * EXPERTS + taken)
        tl.store(state.jobs + 1 + job, taken)
        wait, missing = tl.where(entry == victim, -1, wait), missing & (row != taken)
    return count


@triton.jit(do_not_specialize=["tokens", "layer", "admit", "prefetched"])
def plan(
    state: State,
    slots: Slots,
    tokens: int,
    layer: int,
    admit: int,
    prefetched: int,
    LAYERS: tl.constexpr,
    ENTRIES: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """One program. Its waves meet wherever one writes what another reads."""
    lane, row, uses = tl.arange(0, BLOCK_IDS), tl.arange(0, BINS), tl.zeros((BINS,), tl.int32)
    for first in range(0, tokens * slots.TOP_K, BLOCK_IDS):
        named = local_expert(slots, (first + lane) // slots.TOP_K, (first + lane) % slots.TOP_K, tokens)
        uses += tl.histogram(tl.where(named < 0, slots.EXPERTS, named), BINS)
    real, at, which = row < slots.EXPERTS, layer * slots.EXPERTS + row, tl.arange(0, 4)
    needed = ((uses > 0) & real).to(tl.int32)
    absent = (tl.load(state.entry_of + at, real, 0) < 0).to(tl.int32)
    score, counts = tl.load(state.score + at, real, 0), tl.load(state.counts + which, which < 3, 0)
    misses = tl.sum(needed * absent)
    copied = tl.where(prefetched != 0, tl.sum(absent), tl.where(admit == ONE, 0, misses))
    counts += tl.where(which == 0, tl.sum(needed) - misses, tl.where(which == 1, misses, copied))
    tl.debug_barrier()
    tl.store(state.counts + which, counts, which < 3)
    tl.store(state.needed + row, needed, real)
    if admit != 0:
        score = ((score - score // MEMORY + needed * (CERTAIN // MEMORY)) & -2) | needed
        tl.store(state.score + at, score, real)
        count = 0
        if misses > 0:
            tl.debug_barrier()
            count = _admit(
                state, layer, needed * absent > 0, score, admit, LAYERS, slots.EXPERTS, ENTRIES, BLOCK_ENTRIES
            )
        tl.store(state.jobs, count)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(tl.program_id(0) * BLOCK, WORDS, tl.num_programs(0) * BLOCK):
        word = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        tl.store(target + word, tl.load(source + word, word < WORDS), word < WORDS)


@triton.jit(do_not_specialize=["first"])
def admit(state: State, tables: tl.tuple, first: int, BLOCK: tl.constexpr) -> None:
    for job in range(tl.load(state.jobs)):
        row = tl.load(state.jobs + 1 + job).to(tl.int64)
        entry = tl.load(state.entry_of + first + row).to(tl.int64)
        for index in tl.static_range(len(tables)):
            table = tables[index]
            _copy(table.host + row * table.HOST_STRIDE, table.pool + entry * table.STRIDE, table.WORDS, BLOCK)


@triton.jit(do_not_specialize=["first", "everything"])
def stage(
    state: State, tables: tl.tuple, first: int, everything: int, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    for each in range(EXPERTS):
        if (tl.load(state.needed + each) | everything) != 0:
            row, entry = tl.cast(each, tl.int64), tl.load(state.entry_of + first + each).to(tl.int64)
            for index in tl.static_range(len(tables)):
                table = tables[index]
                target = table.target + row * table.STRIDE
                if entry < 0:
                    _copy(table.host + row * table.HOST_STRIDE, target, table.WORDS, BLOCK)
                else:
                    _copy(table.pool + entry * table.STRIDE, target, table.WORDS, BLOCK)


def _table(host: torch.Tensor, pool: torch.Tensor, target: torch.Tensor) -> Table:
    size = math.gcd(4, host.data_ptr(), host.stride(0), host.shape[1])
    word = {4: torch.int32, 2: torch.int16, 1: torch.uint8}[size]
    return Table(
        host=host.view(word),
        pool=pool.view(word),
        target=target.view(word),
        HOST_STRIDE=const(host.stride(0) // size),
        STRIDE=const(pool.stride(0) // size),
        WORDS=const(host.shape[1] // size),
    )


class TritonMover(Mover):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.device, (self.layers, self.count) = self.state.owner.device, self.state.entry_of.shape
        self.grid, block = ((1,), 1 << 16) if self.device.type == "cpu" else ((COPY_PROGRAMS,), COPY_BLOCK)
        self.copying = dict(state=self.state, first=self.layer * self.count, BLOCK=block, num_warps=4)
        self.admitting = Launch(admit, self.grid, dict(self.copying, tables=self._tables(self.pool)))

    def _tables(self, targets: list[torch.Tensor]) -> tuple[Table, ...]:
        return tuple(map(_table, self.host, self.pool, targets))

    def planning(self, ids: torch.Tensor, admit: Admit, prefetched: bool) -> Launch:
        (tokens, top_k), count = ids.shape, len(self.state.owner)
        slots = empty_slots(top_k, self.count, self.expert_map)._replace(ids=ids, id_strides=ids.stride())
        arguments = dict(
            state=self.state,
            slots=slots,
            tokens=tokens,
            layer=self.layer,
            admit=int(admit),
            prefetched=int(prefetched),
        )
        arguments.update(LAYERS=self.layers, ENTRIES=count, BINS=next_power_of_2(max(self.count + 1, 64)))
        arguments.update(
            BLOCK_IDS=512, BLOCK_ENTRIES=next_power_of_2(count), num_warps=8 if count <= 8192 else 16
        )
        return Launch(plan, (1,), arguments)

    def staging(self, staging: list[torch.Tensor], everything: bool) -> Launch:
        arguments = dict(
            self.copying, tables=self._tables(staging), everything=int(everything), EXPERTS=self.count
        )
        return Launch(stage, self.grid, arguments)

    def plan(self, ids: torch.Tensor, admit: Admit, prefetched: bool) -> None:
        launch.run([self.planning(ids, admit, prefetched)], self.device)

    def admit(self) -> None:
        launch.run([self.admitting], self.device)

    def stage(self, staging: list[torch.Tensor], everything: bool) -> None:
        launch.run([self.staging(staging, everything)], self.device)
