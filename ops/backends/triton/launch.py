"""A kernel launch held as data, so that it can be run, counted, or only compiled."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import torch
import triton

from ..base import Tile
from .kernels.operands import Rows, Slots, Stage
from .problem import Problem

COMPILING_THREADS = 8
Kernel: TypeAlias = triton.runtime.KernelInterface
_recordings: list[list["Launch"]] = []


class Launch(NamedTuple):
    """One launch of a kernel, with all of its arguments."""

    kernel: Kernel
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    gemm: "BoundGemm | None" = None  # if it streams that GEMM's weights
    shared: "BoundGemm | None" = None  # if it streams a shared expert's too

    @property
    def name(self) -> str:
        """The kernel's name, as a profiler shows it."""
        return self.kernel.fn.__name__

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments)


class BoundGemm(NamedTuple):
    """All that one GEMM's launches take that does not depend on the tokens."""

    tile: Tile
    problem: Problem
    stage: Stage  # with no source or target yet
    column_tiles: int
    steps: int
    options: dict[str, Any]  # the compiler's


class SharedCall(NamedTuple):
    """The shared expert's part in one GEMM of one batch. It has a row for each token on both sides."""

    gemm: BoundGemm
    slots: Slots
    source: Rows
    target: Rows


class Call(NamedTuple):
    """What a form is handed for one GEMM of one batch. kernels/schedule.py describes the schedule."""

    gemm: BoundGemm
    slots: Slots
    tokens: int
    order: Any = None
    row_tiles: Any = None
    shared: SharedCall | None = None

    @property
    def slot_count(self) -> int:
        return self.tokens * self.gemm.problem.shape.top_k

    def shared_arguments(self) -> dict[str, object]:
        """Return the shared expert as the kernels take it. Triton 3.6 cannot compare a tuple with None."""
        if self.shared is None:
            return dict(shared=(), shared_slots=())
        stage = self.shared.gemm.stage._replace(source=self.shared.source, target=self.shared.target)
        return dict(shared=stage, shared_slots=self.shared.slots)

    def launch(
        self, kernel: Kernel, grid: tuple[int, ...], source: Rows, target: Rows, **rest: Any
    ) -> Launch:
        stage = self.gemm.stage._replace(source=source, target=target)
        arguments = dict(self.gemm.options, stage=stage, slots=self.slots, **rest)
        return Launch(kernel, grid, arguments, self.gemm, self.shared.gemm if self.shared else None)


# Triton's own two are jitted functions, and take microseconds on the host.
def cdiv(size: int, part: int) -> int:
    return -(-size // part)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def run(launches: Iterable[Launch], device: torch.device) -> None:
    """Launch these in order, on the device's current stream."""
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError(
            f"the triton backend got tensors on {device}; move them to a GPU, use backend='torch', "
            "or set TRITON_INTERPRET=1 before Triton is imported"
        )
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for launch in launches:
            launch.kernel[launch.grid](**launch.arguments)
            for recording in _recordings:
                recording.append(launch)


@contextlib.contextmanager
def recorded() -> Iterator[list[Launch]]:
    """Collect every launch that is run meanwhile, to count or time them."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def compile_all(launches: Iterable[Launch]) -> None:
    """Compile these kernels in threads, since a vLLM worker may start no process.

    One that fails will fail again when it is launched.
    """
    threads = min(COMPILING_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for launch in launches:
            launch.compile()
