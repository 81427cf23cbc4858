"""`policy` and `transfer` in Triton. Nothing is read back, and no grid or address changes between calls."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..backends.triton import launch
from ..backends.triton.kernels.operands import Slots, local_expert
from ..backends.triton.launch import Launch, next_power_of_2
from ..backends.triton.launches import empty_slots
from ..formats.device import Pointer, constexpr
from . import policy
from .policy import Admit, State
from .transfer import Mover

# A kernel can read only those globals that are Triton's constants.
CERTAIN = constexpr(policy.CERTAIN)
MEMORY = constexpr(policy.MEMORY)
LAST_CALL = constexpr(policy.LAST_CALL)
FREE = constexpr(policy.FREE)
ADMIT_NOTHING = constexpr(int(Admit.NOTHING))
ADMIT_ONE = constexpr(int(Admit.ONE))
# Together these keep 1 MiB in flight, many times what hides the latency of PCIe.
COPY_PROGRAMS = 64
COPY_BLOCK = 4096  # words


class CopiedTable(NamedTuple):
    """This is one of a layer's tables in its three places, with a row of words for each expert.

    Each address is a kernel argument: under HIP graphs, host addresses that are read from memory fault.
    """

    host: Pointer
    pool: Pointer
    target: Pointer  # the staging memory
    HOST_STRIDE: tl.constexpr
    STRIDE: tl.constexpr  # in the pool and the staging memory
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
    """Give entries to the `missing` experts, as `policy._admit` does, and return how many got one.

    `missing` and `own_score` have a value for each of this layer's experts.
    """
    row = tl.arange(0, missing.shape[0])
    entry = tl.arange(0, BLOCK)
    owner = tl.load(state.owner + entry, entry < ENTRIES, 0)
    score = tl.load(state.score + owner, owner >= 0, 0)

    # Each entry's wait is as in `policy._waits`.
    chance = score - score // LAST_CALL + (score & 1) * (CERTAIN // LAST_CALL)
    until_its_turn = (owner // EXPERTS + LAYERS - layer - 1) % LAYERS
    wait = until_its_turn + (LAYERS * CERTAIN) // (chance + 1)
    is_free = owner < 0
    in_use = (owner // EXPERTS == layer) & ((score & 1) == 1)
    wait = tl.where(is_free, FREE, tl.where(in_use, -1, wait))
    wait = tl.where(entry < ENTRIES, wait, -1)

    count = tl.minimum(tl.sum(missing.to(tl.int32)), tl.sum((wait >= 0).to(tl.int32)))
    if admit == ADMIT_ONE:
        best = tl.argmax(tl.where(missing, own_score, -1), 0, tie_break_left=True)
        missing &= row == best
        first_victim = tl.argmax(wait, 0, tie_break_left=True)
        victims_score = tl.sum(tl.where(entry == first_victim, score, 0))
        best_score = tl.sum(tl.where(missing, own_score, 0))
        worth_it = 2 * best_score >= 3 * victims_score
        count = tl.minimum(count, worth_it.to(tl.int32))
        tl.atomic_add(state.counts + 2, count.to(tl.int64), sem="relaxed")
    tl.debug_barrier()
    for job in range(count):
        victim = tl.argmax(wait, 0, tie_break_left=True)
        taken = tl.min(tl.where(missing, row, EXPERTS))
        evicted = tl.sum(tl.where(entry == victim, owner, 0))
        tl.store(state.entry_of + evicted, -1, evicted >= 0)
        tl.store(state.entry_of + layer * EXPERTS + taken, victim)
        tl.store(state.owner + victim, layer * EXPERTS + taken)
        tl.store(state.jobs + 1 + job, taken)
        wait = tl.where(entry == victim, -1, wait)
        missing &= row != taken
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
    """Do what `policy.plan` does, in one program.

    Its waves meet at a barrier wherever one writes what another reads.
    """
    lane = tl.arange(0, BLOCK_IDS)
    row = tl.arange(0, BINS)
    uses = tl.zeros((BINS,), tl.int32)
    for first in range(0, tokens * slots.TOP_K, BLOCK_IDS):
        slot = first + lane
        named = local_expert(slots, slot // slots.TOP_K, slot % slots.TOP_K, tokens)
        uses += tl.histogram(tl.where(named < 0, slots.EXPERTS, named), BINS)  # idle slots go to a spare bin
    real = row < slots.EXPERTS
    expert = layer * slots.EXPERTS + row
    counter = tl.arange(0, 4)  # hits, misses, copies, and a spare to make a power of two
    needed = ((uses > 0) & real).to(tl.int32)
    absent = (tl.load(state.entry_of + expert, real, 0) < 0).to(tl.int32)
    score = tl.load(state.score + expert, real, 0)
    counts = tl.load(state.counts + counter, counter < 3, 0)

    misses = tl.sum(needed * absent)
    copied = tl.where(prefetched != 0, tl.sum(absent), tl.where(admit == ADMIT_ONE, 0, misses))
    hits = tl.sum(needed) - misses
    counts += tl.where(counter == 0, hits, tl.where(counter == 1, misses, copied))
    tl.debug_barrier()
    tl.store(state.counts + counter, counts, counter < 3)
    tl.store(state.needed + row, needed, real)

    if admit != ADMIT_NOTHING:
        averaged = score - score // MEMORY + needed * (CERTAIN // MEMORY)
        score = (averaged & -2) | needed
        tl.store(state.score + expert, score, real)
        count = 0
        if misses > 0:
            tl.debug_barrier()
            missing = needed * absent > 0
            count = _admit(state, layer, missing, score, admit, LAYERS, slots.EXPERTS, ENTRIES, BLOCK_ENTRIES)
        tl.store(state.jobs, count)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Copy this program's share of one row. All the grid's programs share every row."""
    for first in range(tl.program_id(0) * BLOCK, WORDS, tl.num_programs(0) * BLOCK):
        word = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        tl.store(target + word, tl.load(source + word, word < WORDS), word < WORDS)


@triton.jit(do_not_specialize=["first"])
def admit(state: State, tables: tl.tuple, first: int, BLOCK: tl.constexpr) -> None:
    """Copy the experts in `state.jobs` from the host to their entries.

    `first` is the number of the layer's first expert.
    """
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
    """Copy the needed experts, or all, to staging memory: from the pool if they are in it."""
    for each in range(EXPERTS):
        if (tl.load(state.needed + each) | everything) != 0:
            row = tl.cast(each, tl.int64)
            entry = tl.load(state.entry_of + first + each).to(tl.int64)
            for index in tl.static_range(len(tables)):
                table = tables[index]
                target = table.target + row * table.STRIDE
                if entry < 0:
                    _copy(table.host + row * table.HOST_STRIDE, target, table.WORDS, BLOCK)
                else:
                    _copy(table.pool + entry * table.STRIDE, target, table.WORDS, BLOCK)


def _copied_table(host: torch.Tensor, pool: torch.Tensor, target: torch.Tensor) -> CopiedTable:
    """View three tables of bytes as the widest words that the host's rows are aligned to."""
    size = math.gcd(4, host.data_ptr(), host.stride(0), host.shape[1])
    word = {4: torch.int32, 2: torch.int16, 1: torch.uint8}[size]
    return CopiedTable(
        host=host.view(word),
        pool=pool.view(word),
        target=target.view(word),
        HOST_STRIDE=constexpr(host.stride(0) // size),
        STRIDE=constexpr(pool.stride(0) // size),
        WORDS=constexpr(host.shape[1] // size),
    )


class TritonMover(Mover):
    """This plans and copies in Triton kernels, which read nothing back and so can be captured in a graph."""

    def __init__(
        self,
        state: State,
        layer: int,
        expert_map: torch.Tensor | None,
        host: list[torch.Tensor],
        pool: list[torch.Tensor],
    ) -> None:
        super().__init__(state, layer, expert_map, host, pool)
        self.device = state.owner.device
        self.layers, self.count = state.entry_of.shape
        interpreted = self.device.type == "cpu"  # the interpreter pays for each program and each step
        self.grid = (1 if interpreted else COPY_PROGRAMS,)
        block = 1 << 16 if interpreted else COPY_BLOCK
        self.copy_arguments = dict(state=state, first=layer * self.count, BLOCK=block, num_warps=4)
        self.admit_launch = Launch(admit, self.grid, dict(self.copy_arguments, tables=self._tables(pool)))

    def _tables(self, targets: list[torch.Tensor]) -> tuple[CopiedTable, ...]:
        return tuple(map(_copied_table, self.host, self.pool, targets))

    def plan_launch(self, ids: torch.Tensor, admit: Admit, prefetched: bool) -> Launch:
        """Return the launch that `plan` runs."""
        tokens, top_k = ids.shape
        entries = len(self.state.owner)
        slots = empty_slots(top_k, self.count, self.expert_map)._replace(ids=ids, id_strides=ids.stride())
        arguments = dict(
            state=self.state,
            slots=slots,
            tokens=tokens,
            layer=self.layer,
            admit=int(admit),
            prefetched=int(prefetched),
            LAYERS=self.layers,
            ENTRIES=entries,
            BINS=next_power_of_2(max(self.count + 1, 64)),
            BLOCK_IDS=512,
            BLOCK_ENTRIES=next_power_of_2(entries),
            num_warps=8 if entries <= 8192 else 16,
        )
        return Launch(plan, (1,), arguments)

    def stage_launch(self, staging: list[torch.Tensor], everything: bool) -> Launch:
        """Return the launch that `stage` runs."""
        tables = self._tables(staging)
        arguments = dict(self.copy_arguments, tables=tables, everything=int(everything), EXPERTS=self.count)
        return Launch(stage, self.grid, arguments)

    def plan(self, ids: torch.Tensor, admit: Admit, prefetched: bool) -> None:
        launch.run([self.plan_launch(ids, admit, prefetched)], self.device)

    def admit(self) -> None:
        launch.run([self.admit_launch], self.device)

    def stage(self, staging: list[torch.Tensor], everything: bool) -> None:
        launch.run([self.stage_launch(staging, everything)], self.device)
