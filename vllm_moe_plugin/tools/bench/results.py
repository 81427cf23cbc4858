"""What a bench yields: its points, the device's ceilings, and their summary."""

import dataclasses
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...ops.backends.base import DECODE_TOKENS
from ...ops.measure import timing
from ...ops.measure.samples import Sampler
from ...ops.measure.timing import Timing
from ..output import progress

PLUGIN = "plugin"
LARGE_BYTES = 100e6  # from here on, decode should run near copy bandwidth


class Ceilings(NamedTuple):
    """The ceilings are the speeds that the device reaches with nothing else to do."""

    copy_gb_s: float
    matmul_tflops: float


@dataclass(frozen=True)
class Result:
    """A result is one contender's time and error, at one token count and one kind of routing."""

    model: str
    format: str
    tokens: int
    routing: str  # even or skewed
    contender: str
    problem: str = ""  # why it was not timed
    error: float | None = None
    timing: Timing | None = None
    ratio: float | None = None  # its time over the plugin's
    gb_s: float | None = None  # of the chosen experts' weights, the shared one's included
    tflops: float | None = None
    kernel: str = ""  # the plugin's, with its tiles

    def as_json(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"timing": self.timing and self.timing._asdict()}


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Time a large copy and a large matmul."""
    side = 1024 if device.type == "cpu" else 8192
    source = torch.ones(timing.COLD_BYTES // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    matrix = Sampler(device).normal(side, side, dtype=dtype)
    calls = [[lambda: target.copy_(source)], [lambda: matrix @ matrix.T]]
    copy, matmul = timing.time_side_by_side(calls, device)
    return Ceilings(2 * source.nbytes / copy.median_us / 1e3, 2 * side**3 / matmul.median_us / 1e6)


def collected(points: Iterable[list[Result]], total: int) -> tuple[list[Result], BaseException | None]:
    """Run the points, and return what was timed and what stopped the run, if it did not finish."""
    results: list[Result] = []
    try:
        with progress() as bar:
            for point in bar.track(points, total, description="Timing"):
                results += point
    except (KeyboardInterrupt, Exception) as error:
        if not results:
            raise
        print(f"vllm-moe: stopped early by {error!r}; these are the points so far", file=sys.stderr)
        return results, error
    return results, None


def summary(results: Sequence[Result], ceilings: Ceilings) -> dict[str, float]:
    """Reduce the points to each format's ratios to each rival, and its least share of the bandwidth."""
    ratios = defaultdict(list)
    shares = defaultdict(list)
    for each in results:
        phase = "decode" if each.tokens <= DECODE_TOKENS else "prefill"
        if each.ratio and not each.contender.startswith(PLUGIN):
            ratios[f"{each.format} {phase} beside {each.contender}"].append(each.ratio)
        if each.contender == PLUGIN and phase == "decode" and each.gb_s and each.timing:
            bytes_read = each.gb_s * each.timing.median_us * 1e3
            if bytes_read > LARGE_BYTES:
                shares[each.format].append(each.gb_s / ceilings.copy_gb_s)
    return {
        **{f"{key}, geometric mean": statistics.geometric_mean(values) for key, values in ratios.items()},
        **{f"{key}, worst": min(values) for key, values in ratios.items()},
        **{f"{key} decode, least share of copy bandwidth": min(values) for key, values in shares.items()},
    }
