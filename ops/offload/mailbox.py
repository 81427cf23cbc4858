"""Misses on the CPU: the threads that answer the card. `protocol` says how."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..backends.cpu import library, structs
from ..checks import Unsupported
from ..spec import Experts
from .protocol import MOST_TOKENS, OK, STOP, Contents, contents_for
from .tables import tables_of

WAIT_SECONDS = 1.0
SPARE_CORES = 2  # for the process that drives the card, and for the server
NO_ANSWER = (
    f"moe plugin: the CPU gave no experts' sum within {WAIT_SECONDS:g} s; "
    "free some cores, or copy the misses (VLLM_MOE_PLUGIN_MISSES=copy)"
)


def worker_threads(ranks: int = 1) -> int:
    return max(1, (library.cores() - SPARE_CORES) // ranks)


def _check_readable(tensor: torch.Tensor) -> None:
    """vLLM types its host memory as the card's. The kernel says EFAULT where a load would crash."""
    ends = os.pipe()
    try:
        os.write(ends[1], (ctypes.c_char * 1).from_address(tensor.data_ptr()))
    except OSError as error:
        raise Unsupported("the CPU cannot read the memory that holds the experts") from error
    finally:
        for end in ends:
            os.close(end)


def _serve(contents: Contents, layers: Sequence[structs.Layer], threads: int) -> None:
    room = structs.batch_of(contents.x, contents.weights, contents.rows, contents.sums)
    header, packed = ctypes.c_void_p(contents.header.data_ptr()), (structs.Layer * len(layers))(*layers)
    library.load().serve(header, packed, len(layers), ctypes.byref(room), threads)


def _stop(header: torch.Tensor, worker: threading.Thread) -> None:
    header[STOP] = 1
    worker.join()
    header[STOP] = 0


class Mailbox:
    @torch.inference_mode(False)
    def __init__(self, layers: Sequence[Experts], device: torch.device, threads: int) -> None:
        if reason := library.missing():
            raise Unsupported(reason)
        self.most_tokens, self.threads, self.fails_the_step = MOST_TOKENS, threads, True
        self.contents = contents_for(max(each.matrices[1].shape[1] for each in layers), device)
        self.status = torch.ones(3, dtype=torch.int32, device=device)
        self.stop: Any = lambda: None
        self.point_at(layers)

    def point_at(self, layers: Sequence[Experts]) -> None:
        """Layers in a format with no CPU kernel go on copying. Raises Unsupported if all would."""
        self.stop()
        found, reason = {}, ""
        for position, experts in enumerate(layers):
            try:
                found[position] = structs.layer_of(experts)
            except Unsupported as error:
                reason = str(error)
                continue
            for table in tables_of(experts):
                _check_readable(table)
        self.positions = list(found)
        if not found:
            raise Unsupported(reason)
        given = self.contents, [found.get(each, structs.Layer()) for each in range(len(layers))], self.threads
        # It holds no reference to the mailbox, and stays in C until it is stopped.
        worker = threading.Thread(target=_serve, args=given, name="moe-misses", daemon=True)
        worker.start()
        self.stop = weakref.finalize(self, _stop, self.contents.header, worker)

    def takes(self, position: int, tokens: int) -> bool:
        return tokens <= self.most_tokens and position in self.positions

    @property
    def has_failed(self) -> bool:
        """Waits for the device."""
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
        """Gives the ids that are left for the card."""
        from .handover import launch, posting  # Triton may be absent

        one = posting(self.contents, self.status, position, entries, expert_map, x, weights, ids)
        launch.run([one], x.device)
        return one.arguments["on_card"]

    def collect(self, position: int, out: torch.Tensor) -> torch.Tensor:
        from .handover import collecting, launch

        amd = torch.version.hip is not None
        launch.run([collecting(self.contents, self.status, out, WAIT_SECONDS, amd)], out.device)
        if self.fails_the_step and position == self.positions[-1]:
            # In the stream and in any graph, so that no token is sampled after it, on any rank.
            torch._assert_async(self.status[OK], NO_ANSWER)
        return out
