"""Time a whole layer, gate and router included, beside its rivals and the device's own ceilings."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..backends.base import Choice
from ..checks import DTYPES
from ..formats import Weight
from ..front import route, run_experts
from ..spec import Experts, Routing, Shape
from .compare import FP8_ACTIVATION_TOLERANCE, row_errors, spread_rows, tolerance
from .samples import Sampler
from .timing import Timing, time_side_by_side

Forward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # x and logits to the layer's output
# Prepares one copy of the weights. Raises NotImplementedError, with the reason, if it cannot run them.
Contender = Callable[[Experts, Routing, torch.Tensor | None], Forward]

PLUGIN = "plugin"
TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048, 8192)
ROTATED_BYTES = 512 << 20  # twice an MI300X's last-level cache
SAMPLES = 25
ROUTINGS = ("even", "skewed")


class Ceilings(NamedTuple):
    copy_gb_s: float
    matmul_tflops: float


@dataclass(frozen=True)
class Result:
    model: str
    format: str
    tokens: int
    routing: str  # even or skewed
    contender: str
    problem: str = ""  # why it was not timed
    error: float | None = None
    timing: Timing | None = None
    ratio: float | None = None  # its time over the plugin's
    gb_s: float | None = None  # of the chosen experts' weights
    tflops: float | None = None
    kernel: str = ""  # the plugin's, with its tiles


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    side = 1024 if device.type == "cpu" else 8192
    source = torch.ones(ROTATED_BYTES // 4, dtype=torch.float32, device=device)
    target, matrix = torch.empty_like(source), Sampler(device).normal(side, side, dtype=dtype)
    copy, matmul = time_side_by_side([[lambda: target.copy_(source)], [lambda: matrix @ matrix.T]], device)
    return Ceilings(2 * source.nbytes / copy.median_us / 1e3, 2 * side**3 / matmul.median_us / 1e6)


class Workload:
    """Copies of one random layer, enough that a call's weights have left the cache before their next turn."""

    def __init__(self, shape: Shape, routing: Routing, device: torch.device) -> None:
        self.shape, self.routing, self.device, self.sampler = shape, routing, device, Sampler(device)
        room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 2 * ROTATED_BYTES
        count = max(1, min(self._turns(1), 16, int(room / (shape.expert_bytes * shape.experts))))
        self.copies = [_as_served(self.sampler.experts(shape))]
        self.copies += [_as_served(_cloned(self.copies[0])) for _ in range(count - 1)]
        self.bias = 0.1 * self.sampler.normal(shape.id_count) if routing.scoring == "sigmoid" else None
        # A token's first value weighs a popularity by Zipf's law, which trained routers roughly follow.
        gate = self.sampler.normal(shape.id_count, shape.hidden) * shape.hidden**-0.5
        gate[:, 0] = -torch.arange(1, shape.id_count + 1, device=device).log()
        self.gate = gate.to(DTYPES[shape.dtype])

    def _turns(self, tokens: int) -> int:
        return math.ceil(ROTATED_BYTES / (self.shape.expert_bytes * self.shape.experts_hit(tokens)))

    def batches(self, tokens: int, skewed: bool = False) -> list[torch.Tensor]:
        """Hidden states, for each copy that takes a turn."""

        def drawn(count: int) -> torch.Tensor:
            x = self.sampler.normal(count, self.shape.hidden, dtype=self.gate.dtype)
            x[:, 0] = float(skewed)
            return x

        batches = [drawn(tokens) for _ in self.copies[: self._turns(tokens)]]
        if self.shape.id_count > self.shape.experts:  # the first is checked, so an expert here must run
            tries = drawn(1024)
            reached = (self.copies[0].local(self.choose(tries)[1]) >= 0).any(1)
            batches[0][0] = tries[int(reached.int().argmax())]
        return batches

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.gate)

    def choose(self, x: torch.Tensor) -> Choice:
        return route(self.logits(x), self.routing, self.bias, "torch")

    def expected(self, x: torch.Tensor) -> torch.Tensor:
        """For the rows that `spread_rows` picks."""
        choice = route(spread_rows(self.logits(x)), self.routing, self.bias, "reference")
        return run_experts(spread_rows(x), self.copies[0], *choice, "reference")

    def tolerance(self) -> float:
        return tolerance(DTYPES[self.shape.dtype], fp8_activations=bool(self.shape.fp8_encoding))


def _as_served(experts: Experts) -> Experts:
    """On ROCm, vLLM spaces dense rows 256 bytes further apart if their length is a multiple of 512."""

    def spaced(weight: Weight) -> Weight:
        table, size = weight.data, weight.data.element_size()
        if not (torch.version.hip and weight.format.is_dense and table.shape[2] * size % 512 == 0):
            return weight
        return weight.with_tables(lambda _: F.pad(table, (0, 256 // size))[..., : table.shape[2]])

    return replace(experts, gate_up=spaced(experts.matrices[0]), down=spaced(experts.matrices[1]))


def _cloned(experts: Experts) -> Experts:
    up, down = (weight.with_tables(torch.clone) for weight in experts.matrices)
    return replace(experts, gate_up=up, down=down)


@torch.no_grad()
def bench(
    model: str,
    work: Workload,
    contenders: Mapping[str, Contender],
    token_counts: Sequence[int],
    routings: Sequence[str] = ROUTINGS,
) -> Iterator[list[Result]]:
    """One list for each token count and kind of routing. `contenders` includes PLUGIN."""
    forwards, absent = {}, {}
    for name, prepare in contenders.items():
        try:
            forwards[name] = [prepare(copy, work.routing, work.bias) for copy in work.copies]
        except NotImplementedError as error:
            absent[name] = str(error)
        except Exception as error:
            if name == PLUGIN:
                raise
            absent[name] = _failure(error)
    for tokens in token_counts:
        for kind in routings:
            blank = Result(model, work.shape.formats, tokens, kind, "")
            timed = _bench_point(blank, work, forwards)
            yield [*timed, *(replace(blank, contender=name, problem=why) for name, why in absent.items())]


def _failure(error: Exception) -> str:
    return f"fails: {type(error).__name__}: {str(error).strip()[:200]}"


class _RivalFailed(Exception):
    pass


def _blamed(name: str, forward: Forward, work: Workload, x: torch.Tensor) -> torch.Tensor:
    try:
        return forward(x, work.logits(x))
    except Exception as error:
        if name == PLUGIN:
            raise
        raise _RivalFailed(name, _failure(error)) from error


def _bench_point(blank: Result, work: Workload, forwards: Mapping[str, list[Forward]]) -> list[Result]:
    batches = work.batches(blank.tokens, skewed=blank.routing == "skewed")
    expected = work.expected(batches[0])
    results = {
        name: _check(replace(blank, contender=name), work, each[0], batches[0], expected)
        for name, each in forwards.items()
    }
    while True:
        right = [name for name, result in results.items() if not result.problem]
        calls = [
            [
                functools.partial(_blamed, name, forward, work, x)
                for forward, x in zip(forwards[name], batches, strict=False)
            ]
            for name in right
        ]
        try:
            timings = dict(zip(right, time_side_by_side(calls, work.device, SAMPLES), strict=True))
            break
        except Exception as error:
            # Some fail only inside a graph, and then ending the capture fails too.
            failure = error if isinstance(error, _RivalFailed) else error.__context__
            if not isinstance(failure, _RivalFailed):
                raise
            name, problem = failure.args
            results[name] = replace(results[name], problem=problem)

    chosen = [work.copies[0].local(work.choose(x)[1]) for x in batches]
    read = work.shape.expert_bytes * sum(len(ids[ids >= 0].unique()) for ids in chosen) / len(chosen)
    flops = 2 * sum(gemm.outputs * gemm.depth for gemm in (work.shape.up, work.shape.down))
    flops *= sum(int((ids >= 0).sum()) for ids in chosen) // len(chosen)
    for name, timing in timings.items():
        time = timing.median_us
        ratio = time / timings[PLUGIN].median_us if PLUGIN in timings else None
        results[name] = replace(
            results[name], timing=timing, ratio=ratio, gb_s=read / time / 1e3, tflops=flops / time / 1e6
        )
    return list(results.values())


def _check(
    result: Result,
    work: Workload,
    forward: Forward,
    x: torch.Tensor,
    expected: torch.Tensor,
) -> Result:
    try:
        errors = row_errors(spread_rows(forward(x, work.logits(x))), expected)
    except Exception as failure:
        if result.contender == PLUGIN:
            raise
        return replace(result, problem=_failure(failure))
    # A rival may round more than we do, and break ties its own way.
    ours = result.contender.startswith(PLUGIN)
    error, limit = (errors.max(), work.tolerance()) if ours else (errors.median(), FP8_ACTIVATION_TOLERANCE)
    return replace(
        result, error=float(error), problem=f"wrong: error over {limit:g}" if error > limit else ""
    )
