"""Time a call the way serving runs it: replayed from a graph on a GPU, synchronised elsewhere."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Call = Callable[[], object]


class Timing(NamedTuple):
    median_us: float
    low_us: float  # the fastest and slowest samples
    high_us: float


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def capture(calls: Sequence[Call], device: torch.device) -> Call:
    """One callable that runs them all, after a first run that compiles what they need."""

    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    synchronize(device)
    if device.type != "cuda":
        return run_all
    graph = torch.cuda.CUDAGraph()
    serving = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            run_all()
    finally:
        torch.cuda.set_stream(serving)  # torch leaves it switched if the capture fails
    return graph.replay


def time_side_by_side(
    contenders: Sequence[Sequence[Call]],
    device: torch.device,
    samples: int = 9,
    sample_seconds: float = 0.005,
    clock: Callable[[], float] = lambda: time.perf_counter(),
) -> list[Timing]:
    """Time per call for each contender. Their samples alternate, so that drift favours nobody."""

    def seconds(run: Call, repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            run()
        synchronize(device)
        return (clock() - start) / repeats

    runs = [capture(calls, device) for calls in contenders]
    repeats = [max(1, int(sample_seconds / seconds(run, 1))) for run in runs]
    rounds = []
    for sample in range(samples):
        order = range(len(runs))[:: -1 if sample % 2 else 1]  # so that nobody always inherits the same cache
        taken_now = {index: seconds(runs[index], repeats[index]) for index in order}
        rounds.append([taken_now[index] for index in range(len(runs))])
    timings = []
    for calls, taken in zip(contenders, zip(*rounds, strict=True), strict=True):
        each = [1e6 * value / len(calls) for value in taken]
        timings.append(Timing(statistics.median(each), min(each), max(each)))
    return timings
