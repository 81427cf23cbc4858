"""Time a call the way serving runs it: replayed from a graph, or eagerly with Python's time included."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Timed = Callable[[], object]

COLD_BYTES = 512 << 20  # twice the largest last-level cache of any card: an MI300X's
MOST_TURNS = 64


class Timing(NamedTuple):
    median_us: float
    low_us: float  # the fastest and slowest samples
    high_us: float


def cold_turns(bytes_per_call: float) -> int:
    """Return how many calls, each on other weights, push the first call's out of the cache."""
    return min(MOST_TURNS, math.ceil(COLD_BYTES / bytes_per_call))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def rehearse(call: Timed, device: torch.device, graphed: bool = True) -> None:
    """Make a call that is about to be timed, which compiles what it needs.

    If a graph could not hold it, because it waits for the device, it raises here. That spares a failed
    capture, after which some ROCm releases refuse every later call.
    """
    call()
    synchronize(device)
    if not graphed or device.type != "cuda":
        return
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def capture(calls: Sequence[Timed], device: torch.device, graphed: bool = True) -> Timed:
    """Return one callable that makes all the calls: on a GPU, and with `graphed`, a graph's replay."""

    def run_all() -> None:
        for call in calls:
            call()

    rehearse(run_all, device, graphed)
    if not graphed or device.type != "cuda":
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
    contenders: Sequence[Sequence[Timed]],
    device: torch.device,
    samples: int = 9,
    sample_seconds: float = 0.005,
    clock: Callable[[], float] = lambda: time.perf_counter(),
    graphed: bool = True,
) -> list[Timing]:
    """Return each contender's time for one call. Their samples alternate, so that drift favours nobody."""

    def seconds(run: Timed, repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            run()
        synchronize(device)
        return (clock() - start) / repeats

    runs = [capture(calls, device, graphed) for calls in contenders]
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
