"""Entries that layers share.

Decode admits what it misses, and the Triton kernels read the entries in place. Any other call is staged: the
experts that it needs are copied to their usual rows of a whole table, from the pool where they are in it.
Either way a kernel sums in the order that it has on resident tables, so gives the same bits.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..backends.plan import Plan
from ..backends.prepared import Binding
from ..spec import Experts
from .compute import Call
from .mailbox import Mailbox
from .policy import State
from .tables import as_rows, carved, expert_tables, held_in, layout_of
from .transfer import Mover

STAGED_LAYERS = 2  # one is computed while the next is copied


class Counts(NamedTuple):
    hits: int
    misses: int
    bytes_copied: int  # from the host


class Partition:
    """The entries of the layers whose experts have the same size."""

    def __init__(
        self, layout: tuple[int, ...], layers: int, experts: int, entries: int, device: torch.device
    ) -> None:
        self.layout, self.entries, self.state = layout, entries, State.empty(layers, experts, entries, device)
        self.memory = torch.empty(entries * sum(layout), dtype=torch.uint8, device=device)
        self.rows = carved(self.memory, layout, entries)


class Pool:
    """`layers` are in the order that they run. Each kind of layer gets the same share of its experts."""

    @torch.inference_mode(False)  # or it could be written only in that mode
    def __init__(self, layers: Sequence[Experts], entries: int, device: torch.device) -> None:
        self.device, kinds = device, defaultdict(list)
        for position, experts in enumerate(layers):
            kinds[layout_of(experts), experts.matrices[1].shape[0]].append(position)
        self.total = sum(count * len(positions) for (_, count), positions in kinds.items())
        self.partitions: list[Partition] = []
        found: dict[int, tuple[Partition, int]] = {}
        for (layout, count), positions in kinds.items():
            own = max(1, min(entries, self.total) * count * len(positions) // self.total)
            self.partitions.append(partition := Partition(layout, len(positions), count, own, device))
            found |= {position: (partition, index) for index, position in enumerate(positions)}
        self.entries = sum(partition.entries for partition in self.partitions)
        # A lone layer borrows staging memory for a call, or it would hold more than the layer itself.
        size = max(count * sum(layout) for layout, count in kinds)
        self.staging = [
            torch.empty(size, dtype=torch.uint8, device=device)
            for _ in range(STAGED_LAYERS * (len(layers) > 1))
        ]
        self.mailbox: Mailbox | None = None
        self.layers = [
            CachedLayer(self, position, *found[position], each) for position, each in enumerate(layers)
        ]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and self.staging else None
        self._lock, self._interrupted = threading.RLock(), False
        self._last_stream: torch.cuda.Stream | None = None
        self._ahead: CachedLayer | None = None
        self._asleep: list[torch.Tensor] | None = None  # the counts, while the device's memory is away

    def compute_misses_on_cpu(self, threads: int) -> Mailbox:
        """Raises Unsupported."""
        self.mailbox = Mailbox([layer.on_host() for layer in self.layers], self.device, threads)
        return self.mailbox

    @property
    def nbytes(self) -> int:
        return sum(
            each.nbytes for each in (*self.staging, *(partition.memory for partition in self.partitions))
        )

    def counts(self) -> Counts:
        """Waits for the device."""
        counts = self._asleep or [partition.state.counts for partition in self.partitions]
        found = [
            (*each.tolist(), sum(partition.layout))
            for each, partition in zip(counts, self.partitions, strict=True)
        ]
        hits, misses, *_ = map(sum, zip(*found, strict=True))
        return Counts(hits, misses, sum(copied * size for *_, copied, size in found))

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Round a call. One that did not finish may have assigned an entry without filling it."""
        with self._lock:
            if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                last, self._last_stream = self._last_stream, torch.cuda.current_stream(self.device)
                if last not in (None, self._last_stream):
                    self._last_stream.wait_stream(last)
            if self._interrupted:
                self.clear()
            self._interrupted = True
            yield
            self._interrupted = False

    def clear(self) -> None:
        """After the tables have changed. In place, because a captured graph holds the addresses."""
        with self._lock:
            self.take_prefetched()
            for partition in () if self._asleep else self.partitions:
                partition.state.clear()
            if self.mailbox and not self._asleep:
                self.mailbox.forget_failure()

    def sleep(self) -> None:
        self._asleep = self._asleep or [
            partition.state.counts.to("cpu", copy=True) for partition in self.partitions
        ]

    def wake(self) -> None:
        for partition, counts in zip(self.partitions, self._asleep or (), strict=False):
            partition.state.counts.copy_(counts)
        self._asleep = None
        self.clear()

    def forget_counts(self) -> None:
        for partition in self.partitions:
            partition.state.counts.zero_()

    def prefetch(self, layer: "CachedLayer", in_triton: bool) -> None:
        if self._stream is None:
            layer.stage_everything(in_triton)
        elif torch.cuda.is_current_stream_capturing():
            return  # vLLM captures a model in pieces, and the copy would start in one and end in the next
        else:
            # For the layer that last used that memory.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self._stream):
                layer.stage_everything(in_triton)
        self._ahead = layer

    def take_prefetched(self) -> "CachedLayer | None":
        """Every call starts here, so none changes an entry that a copy is still reading."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None and self._stream is not None:
            if torch.cuda.is_current_stream_capturing():
                return None  # a capture begins by waiting for the device, and its replays have no such copy
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
        return ahead


class CachedLayer:
    def __init__(self, pool: Pool, position: int, partition: Partition, index: int, experts: Experts) -> None:
        self.pool, self.position, self.partition, self.index = pool, position, partition, index
        self.count = experts.matrices[1].shape[0]
        self.staging = (
            carved(pool.staging[position % STAGED_LAYERS], partition.layout, self.count)
            if pool.staging
            else None
        )
        self._binding = Binding[None]()
        self._binding.get(experts.tensors, (), lambda: self.point_at(experts))

    def point_at(self, experts: Experts) -> None:
        if (layout_of(experts), experts.matrices[1].shape[0]) != (self.partition.layout, self.count):
            raise ValueError("offloaded experts have changed their size or format; load the model afresh")
        self.experts, device = experts, self.pool.device
        self.host = [as_rows(table) for table in expert_tables(experts)]
        if device.type == "cuda":  # a kernel can read only pinned memory
            self.host = [
                rows.contiguous().pin_memory() if rows.is_cpu and not rows.is_pinned() else rows
                for rows in self.host
            ]
        self.placed = functools.cache(lambda tensor: tensor.to(device))
        self.pooled = held_in(experts, self.partition.rows, self.placed)
        self._movers: dict[bool, Mover] = {}
        if self.pool.mailbox:
            self.pool.mailbox.point_at([layer.on_host() for layer in self.pool.layers])

    def on_host(self) -> Experts:
        """Addressed by row, with no map."""
        return replace(self.experts, expert_map=None)

    def follow(self, experts: Experts) -> None:
        """If a tensor has been replaced, the pool starts afresh."""

        def start_afresh() -> None:
            self.pool.clear()
            self.point_at(experts)

        self._binding.get(experts.tensors, (), start_afresh)

    def mover(self, in_triton: bool) -> Mover:
        if in_triton not in self._movers:
            kind: type[Mover] = Mover
            if in_triton:
                from . import kernels  # Triton may be absent

                kind = kernels.TritonMover
            self._movers[in_triton] = kind(
                self.partition.state, self.index, self.pooled.expert_map, self.host, self.partition.rows
            )
        return self._movers[in_triton]

    def stage_everything(self, in_triton: bool) -> None:
        assert self.staging is not None
        self.mover(in_triton).stage(self.staging, everything=True)

    def staging_rows(self) -> list[torch.Tensor]:
        size = self.count * sum(self.partition.layout)
        return self.staging or carved(
            self.partition.memory.new_empty(size), self.partition.layout, self.count
        )

    def staged(self) -> Experts:
        """The whole layer on the device, until the pool next uses its staging memory."""
        self.pool.take_prefetched()
        rows = self.staging_rows()
        self.mover(self.pool.device.type == "cuda").stage(rows, everything=True)
        return held_in(self.experts, rows, self.placed)

    def prepare(self, plan: Plan) -> Call:
        return Call(self, plan)
