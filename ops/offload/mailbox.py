"""Misses on the CPU: the threads that answer the card. `protocol` says how."""

import contextlib
import ctypes
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from ..backends.cpu import library, structs, tables
from ..checks import Unsupported
from ..spec import Experts
from .protocol import ANSWERED, MOST_TOKENS, OK, POSTED, PRECISION, STOP, Contents, contents_for
from .tables import expert_tables

WAIT_SECONDS = 1.0
WATCH_SECONDS = 0.35  # two looks fit in one wait
SPARE_CORES = 2  # for the process that drives the card, and for the server
WAY_OUT = "free some cores, or copy the misses (VLLM_MOE_PLUGIN_MISSES=copy)"
NO_ANSWER = f"moe plugin: the CPU gave no experts' sum within {WAIT_SECONDS:g} s; {WAY_OUT}"
LATE_ANSWER = (
    f"moe plugin: the CPU gave no experts' sum within {WATCH_SECONDS:g} s. After {WAIT_SECONDS:g} s the step "
    f"fails, which ROCm shows only as an HSA exception; {WAY_OUT}"
)
ENDINGS = {1: "it ran out of memory", 2: "the card's request was damaged"}  # as in mailbox.c

logger = logging.getLogger("vllm.moe_plugin")


def worker_threads(ranks: int = 1) -> int:
    return max(1, (library.cores() - SPARE_CORES) // ranks)


def _check_readable(tensor: torch.Tensor) -> None:
    """Refuse a tensor that the CPU cannot read.

    Its device says nothing, since vLLM types host memory as the card's. Linux answers a write from unreadable
    memory with an error, where a load would crash.
    """
    ends = os.pipe()
    try:
        os.write(ends[1], (ctypes.c_char * 1).from_address(tensor.data_ptr()))
    except OSError as error:
        raise Unsupported("the CPU cannot read the memory that holds the experts") from error
    finally:
        for end in ends:
            os.close(end)


def _serve(
    contents: Contents, bell: ctypes.c_int, layers: list[tables.BoundLayer | None], threads: int
) -> None:
    """Answer the card until stopped. This thread stays in C, and holds no reference to the mailbox."""
    packed = (structs.LayerStruct * len(layers))(
        *[each.layer if each else structs.LayerStruct() for each in layers]
    )
    header = ctypes.c_void_p(contents.header.data_ptr())
    room = structs.batch_of(contents.x, contents.weights, contents.rows, contents.sums)
    ending = library.load().serve(header, ctypes.byref(bell), packed, len(layers), room, threads)
    if ending:
        logger.error("moe plugin: the thread that computes misses has ended, since %s", ENDINGS[ending])


def _stop(header: torch.Tensor, ring: Callable[[], object], worker: threading.Thread) -> None:
    header[STOP] = 1
    ring()
    worker.join()
    header[STOP] = 0


def _watch(header: torch.Tensor, serving: threading.Event, closed: threading.Event) -> None:
    """Log a request that stays unanswered, before the card's wait runs out.

    Afterwards would be too late: on ROCm the card's assertion ends the process, and prints nothing.
    """
    words = header.numpy()
    unanswered = reported = None
    while not closed.wait(WATCH_SECONDS):
        earlier = unanswered
        posted = int(words[POSTED])
        unanswered = None if posted == words[ANSWERED] else posted
        if unanswered is not None and unanswered == earlier and unanswered != reported and serving.is_set():
            logger.error(LATE_ANSWER)
            reported = unanswered


class Mailbox:
    """The host's side of the mailbox, for some layers that share a pool. Raises Unsupported."""

    @torch.inference_mode(False)
    def __init__(self, layers: Sequence[Experts], device: torch.device, threads: int) -> None:
        reason = library.missing()
        if reason:
            raise Unsupported(reason)
        self.most_tokens = MOST_TOKENS
        self.threads = threads
        self.contents = contents_for(max(each.matrices[1].shape[1] for each in layers), device)
        self.status = torch.ones(3, dtype=torch.int32, device=device)
        self._precision = torch.bfloat16
        self.contents.header[PRECISION] = structs.TYPES[self._precision]
        self._bell = ctypes.c_int()
        # Ends the worker's sleep, and makes its next ones short.
        self.wake: Callable[[], object] = functools.partial(library.load().ring, ctypes.byref(self._bell))
        self.stop: Callable[[], object] = lambda: None
        self.point_at(layers)

        self._serving = threading.Event()
        self._serving.set()
        closed = threading.Event()
        watched = self.contents.header, self._serving, closed
        threading.Thread(target=_watch, args=watched, name="moe-misses-watch", daemon=True).start()
        weakref.finalize(self, closed.set)

    def point_at(self, layers: Sequence[Experts]) -> None:
        """Start a worker on these layers. Those that the kernels cannot read go on copying.

        Raises Unsupported if all would.
        """
        self.stop()
        bound: list[tables.BoundLayer | None] = []
        reason = ""
        for experts in layers:
            try:
                bound.append(tables.layer_of(experts))
            except Unsupported as error:
                bound.append(None)
                reason = str(error)
                continue
            for table in expert_tables(experts):
                _check_readable(table)
        self.positions = [position for position, layer in enumerate(bound) if layer]
        if not self.positions:
            raise Unsupported(reason)
        given = self.contents, self._bell, bound, self.threads
        worker = threading.Thread(target=_serve, args=given, name="moe-misses", daemon=True)
        worker.start()
        self.stop = weakref.finalize(self, _stop, self.contents.header, self.wake, worker)

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Inside this, a wait that runs out sets `has_failed`, and neither fails the step nor is logged."""
        self._serving.clear()
        try:
            yield
        finally:
            self._serving.set()

    def takes(self, position: int, tokens: int) -> bool:
        return tokens <= self.most_tokens and position in self.positions

    @property
    def has_failed(self) -> bool:
        """Whether a wait has run out. Asking waits for the device."""
        return not self.status[OK]

    def forget_failure(self) -> None:
        self.status.fill_(1)

    def post(
        self,
        position: int,
        entries: torch.Tensor,
        expert_map: torch.Tensor | None,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
    ) -> torch.Tensor:
        """Send the misses to the CPU, and give the ids that are left for the card."""
        from .handover import launch, posting  # Triton may be absent

        # It never grows coarser again, since a graph's replay does not come through here.
        if torch.finfo(x.dtype).eps < torch.finfo(self._precision).eps:
            self._precision = x.dtype
            self.contents.header[PRECISION] = structs.TYPES[x.dtype]
        one = posting(self.contents, self.status, position, entries, expert_map, x, weights, ids)
        launch.run([one], x.device)
        return one.arguments["on_card"]

    def collect(self, position: int, out: torch.Tensor) -> torch.Tensor:
        """Wait for the CPU's sum, and add it to `out`."""
        from .handover import collecting, launch

        launch.run([collecting(self.contents, self.status, out, WAIT_SECONDS)], out.device)
        if self._serving.is_set() and position == self.positions[-1]:
            # In the stream and in any graph, so that no token is sampled after it, on any rank.
            torch._assert_async(self.status[OK], NO_ANSWER)
        return out
