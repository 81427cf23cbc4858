"""A pool of entries that layers share. An entry is room for one expert on the device.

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

from ..backends.prepared import Binding
from ..spec import Experts
from .mailbox import Mailbox
from .policy import State
from .tables import as_rows, expert_tables, held_in, layout_of, split_into_tables
from .transfer import Mover

STAGED_LAYERS = 2  # one is computed while the next is copied


class Counts(NamedTuple):
    """These are a pool's totals, over all its layers and calls."""

    hits: int
    misses: int
    bytes_copied: int  # from the host


class Partition:
    """A partition holds the entries of the layers whose experts have the same size."""

    def __init__(
        self, layout: tuple[int, ...], layers: int, experts: int, entries: int, device: torch.device
    ) -> None:
        self.layout = layout
        self.entries = entries
        self.state = State.empty(layers, experts, entries, device)
        self.memory = torch.empty(entries * sum(layout), dtype=torch.uint8, device=device)
        self.rows = split_into_tables(self.memory, layout, entries)


class Pool:
    """A pool keeps about `entries` of some layers' experts on a device.

    `layers` are in the order that they run. Each kind of layer gets the same share of its experts.
    """

    @torch.inference_mode(False)  # tensors made in that mode could be written only in it
    def __init__(self, layers: Sequence[Experts], entries: int, device: torch.device) -> None:
        self.device = device
        # Layers are of one kind if they have as many experts, of the same size.
        positions_of_kind = defaultdict(list)
        for position, experts in enumerate(layers):
            positions_of_kind[layout_of(experts), experts.matrices[1].shape[0]].append(position)
        self.total = sum(count * len(positions) for (_, count), positions in positions_of_kind.items())

        self.partitions: list[Partition] = []
        place_of_layer: dict[int, tuple[Partition, int]] = {}
        for (layout, count), positions in positions_of_kind.items():
            share = max(1, min(entries, self.total) * count * len(positions) // self.total)
            partition = Partition(layout, len(positions), count, share, device)
            self.partitions.append(partition)
            for index, position in enumerate(positions):
                place_of_layer[position] = (partition, index)
        self.entries = sum(partition.entries for partition in self.partitions)

        # A lone layer borrows staging memory for a call, or the pool would hold more than the layer itself.
        self.staging: list[torch.Tensor] = []
        if len(layers) > 1:
            size = max(count * sum(layout) for layout, count in positions_of_kind)
            self.staging = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(STAGED_LAYERS)]

        self.mailbox: Mailbox | None = None
        self.layers = [
            CachedLayer(self, position, *place_of_layer[position], experts)
            for position, experts in enumerate(layers)
        ]
        # Prefetches run on this stream, beside the layer before theirs.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and self.staging else None
        self._lock = threading.RLock()
        self._interrupted = False
        self._last_stream: torch.cuda.Stream | None = None
        self._prefetched: CachedLayer | None = None
        self._asleep: list[torch.Tensor] | None = None  # the counts, while the device's memory is away

    def compute_misses_on_cpu(self, threads: int) -> Mailbox:
        """Start the CPU's worker, which then computes misses. Raises Unsupported."""
        self.mailbox = Mailbox([layer.on_host() for layer in self.layers], self.device, threads)
        return self.mailbox

    @property
    def nbytes(self) -> int:
        """Return the device memory that the entries and the staging memory take."""
        in_entries = sum(partition.memory.nbytes for partition in self.partitions)
        return in_entries + sum(memory.nbytes for memory in self.staging)

    def counts(self) -> Counts:
        """Read the totals back, which waits for the device."""
        counters = self._asleep or [partition.state.counts for partition in self.partitions]
        totals = Counts(0, 0, 0)
        for partition, counter in zip(self.partitions, counters, strict=True):
            hits, misses, copied = counter.tolist()
            bytes_copied = copied * sum(partition.layout)
            totals = Counts(totals.hits + hits, totals.misses + misses, totals.bytes_copied + bytes_copied)
        return totals

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the pool for one call, after all earlier calls on any thread or stream.

        A call that did not finish may have assigned an entry without filling it, so the next one
        empties the pool.
        """
        with self._lock:
            if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                last = self._last_stream
                self._last_stream = torch.cuda.current_stream(self.device)
                if last not in (None, self._last_stream):
                    self._last_stream.wait_stream(last)
            if self._interrupted:
                self.clear()
            self._interrupted = True
            yield
            self._interrupted = False

    def clear(self) -> None:
        """Empty the pool, as after its tables have changed.

        It does so in place, because a captured graph holds the addresses.
        """
        with self._lock:
            self.take_prefetched()
            if self._asleep:  # the memory is away, and `wake` clears it
                return
            for partition in self.partitions:
                partition.state.clear()
            if self.mailbox:
                self.mailbox.forget_failure()

    def sleep(self) -> None:
        """Save the counts on the host, before the device's memory is taken away."""
        if not self._asleep:
            self._asleep = [partition.state.counts.to("cpu", copy=True) for partition in self.partitions]

    def wake(self) -> None:
        """Restore the counts and start empty, once the device's memory is back."""
        for partition, counts in zip(self.partitions, self._asleep or (), strict=False):
            partition.state.counts.copy_(counts)
        self._asleep = None
        self.clear()

    def forget_counts(self) -> None:
        for partition in self.partitions:
            partition.state.counts.zero_()

    def prefetch(self, layer: "CachedLayer", in_triton: bool) -> None:
        """Start copying all of a layer to its staging memory, before its call."""
        if self._stream is None:
            layer.stage_everything(in_triton)
        elif torch.cuda.is_current_stream_capturing():
            return  # vLLM captures a model in pieces, and the copy would start in one and end in the next
        else:
            # Wait for the layer that last used that memory.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self._stream):
                layer.stage_everything(in_triton)
        self._prefetched = layer

    def take_prefetched(self) -> "CachedLayer | None":
        """Wait for any prefetch, and return the layer that it staged.

        Every call starts here, so that none changes an entry which a copy is still reading.
        """
        layer = self._prefetched
        self._prefetched = None
        if layer is not None and self._stream is not None:
            if torch.cuda.is_current_stream_capturing():
                return None  # a capture begins by waiting for the device, and its replays have no such copy
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
        return layer


class CachedLayer:
    """This is one layer of a pool: number `position` in the pool, and `index` in its partition."""

    def __init__(self, pool: Pool, position: int, partition: Partition, index: int, experts: Experts) -> None:
        self.pool = pool
        self.position = position
        self.partition = partition
        self.index = index
        self.count = experts.matrices[1].shape[0]
        self.staging: list[torch.Tensor] | None = None
        if pool.staging:
            memory = pool.staging[position % STAGED_LAYERS]
            self.staging = split_into_tables(memory, partition.layout, self.count)
        self._binding = Binding[None]()
        self._binding.get(experts.tensors, (), lambda: self.point_at(experts))

    def point_at(self, experts: Experts) -> None:
        """Read the layer from these tensors from now on. The caller empties the pool."""
        if (layout_of(experts), experts.matrices[1].shape[0]) != (self.partition.layout, self.count):
            raise ValueError("offloaded experts have changed their size or format; load the model afresh")
        self.experts = experts
        device = self.pool.device
        self.host = [as_rows(table) for table in expert_tables(experts)]
        if device.type == "cuda":  # a kernel can read only pinned memory
            self.host = [
                rows.contiguous().pin_memory() if rows.is_cpu and not rows.is_pinned() else rows
                for rows in self.host
            ]
        # This moves the few tensors that are not tables, such as the expert map, once each.
        self.placed = functools.cache(lambda tensor: tensor.to(device))
        self.pooled = held_in(experts, self.partition.rows, self.placed)
        self._movers: dict[bool, Mover] = {}
        if self.pool.mailbox:
            self.pool.mailbox.point_at([layer.on_host() for layer in self.pool.layers])

    def on_host(self) -> Experts:
        """Return the layer as the CPU computes it: addressed by row, with no expert map."""
        return replace(self.experts, expert_map=None)

    def follow(self, experts: Experts) -> None:
        """Take these tensors, and empty the pool, if any of them has been replaced."""

        def start_afresh() -> None:
            self.pool.clear()
            self.point_at(experts)

        self._binding.get(experts.tensors, (), start_afresh)

    def mover(self, in_triton: bool) -> Mover:
        """Return the object that plans and copies for this layer, in Triton or in torch."""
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
        """Return the layer's staging memory, or fresh memory if the pool keeps none."""
        if self.staging:
            return self.staging
        memory = self.partition.memory.new_empty(self.count * sum(self.partition.layout))
        return split_into_tables(memory, self.partition.layout, self.count)

    def staged(self) -> Experts:
        """Return the whole layer on the device. It lasts until the staging memory's next use."""
        self.pool.take_prefetched()
        rows = self.staging_rows()
        self.mover(in_triton=self.pool.device.type == "cuda").stage(rows, everything=True)
        return held_in(self.experts, rows, self.placed)
