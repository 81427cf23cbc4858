"""Check and time a random block as it would serve, from its hidden states to its sum."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...ops.backends.base import KernelConfig, Tiles
from ...ops.backends.plan import Span
from ...ops.measure.compare import FP8_ACTIVATION_TOLERANCE, row_errors, spread_rows
from ...ops.measure.contest import Clock, Entrant, Fault, contest
from ...ops.measure.timing import Timed, Timing
from ...plan.guard import Serving, races_of, run_races
from ...plan.plan import plan
from ...plan.record import LayerRecord
from ...plan.subject import Batch, Rival, Subject
from ...plan.trial import Outcome, Trial
from ...runners import Platform
from .random_layer import RandomLayer
from .results import PLUGIN, Result

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048, 8192)
ROUTINGS = ("even", "skewed")
SAMPLES = 25
SERVING = Serving(graphed_tokens=512)  # as vLLM's defaults have it

BlockCall = Callable[[Batch], torch.Tensor]  # runs a whole MoE block
# Prepares another library's block from one copy of the weights. If it cannot, it raises NotImplementedError.
Contender = Callable[[RandomLayer, Subject], BlockCall]


class Extras(NamedTuple):
    """These flags say what to time besides the winner of the start-up race."""

    candidates: bool = False
    launches: bool = False


@dataclass
class Row:
    """A row is a contender's result in the making. Its check fills in the error."""

    result: Result
    error: float | None = None


class _TunedFiles(Rival):
    """This brings vLLM's tuned tiles into the race, as when serving. vLLM itself is timed afterwards."""

    def tuned_tiles(self, record: LayerRecord, tokens: int) -> Tiles | None:
        from ...integrations.vllm.upstream.tuned import tuned_tiles

        return tuned_tiles(record.shape, tokens)


class Harness:
    """A harness checks and times one random block on this device, by the plan that serving would make."""

    def __init__(self, record: LayerRecord, platform: Platform, backend: str, timed: bool = False) -> None:
        if timed:  # the rivals are built with SiLU and no biases, and a model's own router is not at hand
            plain = LayerRecord.plain(record.shape, record.routing, record.selection_bias)
            record = replace(plain, block=record.block)
        self.record = record
        self.platform = platform
        self.plan = plan(record, platform.profile, backend)
        if self.plan.objection:
            raise ValueError(f"the layer is left to vLLM: {self.plan.objection.reason}")
        self.layer = RandomLayer(record, platform, timed)
        has_tuned_files = platform.device.type == "cuda" and importlib.util.find_spec("vllm")
        self.subjects = self.layer.subjects(_TunedFiles() if has_tuned_files else None)
        self._won: dict[int, Span] = {}
        self._rivals: dict[Contender, list[BlockCall]] = {}

    def trial(self, kernel: KernelConfig, copy: int = 0) -> Trial:
        return Trial(self.platform, self.record, self.subjects[copy], kernel)

    def check(self, tokens: int, kernel: KernelConfig | None = None) -> Outcome:
        """Compare one kernel, or else the default, with the reference."""
        with self.trying():
            trial = self.trial(kernel or self.plan.at(tokens).kernels[0])
            return trial.check(trial.batch(tokens))

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        with torch.no_grad(), self.platform.trying():
            yield

    def race(self, tokens: int) -> Span:
        """Run the start-up race for this token count's range, once. Only its own kernels are compiled."""
        last = self.plan.at(tokens).last
        if last not in self._won:
            races = races_of(self.platform, self.record, self.subjects, self.plan, SERVING)
            (self._won[last],) = run_races([race for race in races if race.span.last == last], SERVING)
        return self._won[last]

    def clock(self, tokens: int) -> Clock:
        return Clock(self.platform.device, graphed=tokens <= SERVING.graphed_tokens, samples=SAMPLES)

    def entrant(self, result: Result, kernel: KernelConfig, batches: list[Batch]) -> Entrant[Row]:
        """Make a contest's entrant of one of our kernels."""
        trials = [self.trial(kernel, copy) for copy in range(len(self.subjects))]
        row = Row(replace(result, kernel=_described(kernel)))

        def check() -> str:
            outcome = trials[0].check(batches[0])
            row.error = outcome.experts_error
            return outcome.fault

        return Entrant(row, check, lambda: _in_turn([each.run_whole_block for each in trials], batches))

    def _rival(self, result: Result, prepare: Contender, batches: list[Batch]) -> Entrant[Row]:
        """Make a contest's entrant of another library's block."""
        row = Row(result)

        def check() -> str:
            if prepare not in self._rivals:  # a rival copies the weights
                self._rivals[prepare] = [prepare(self.layer, subject) for subject in self.subjects]
            batch = batches[0]
            expected = self.layer.expected(Batch(spread_rows(batch.x), spread_rows(batch.logits), None))
            first_copy = self._rivals[prepare][0]
            actual = spread_rows(first_copy(batch))
            # A rival may round more than we do, and break ties its own way.
            error = float(row_errors(actual, expected).median())
            row.error = error
            return "" if error <= FP8_ACTIVATION_TOLERANCE else f"error over {FP8_ACTIVATION_TOLERANCE:g}"

        return Entrant(row, check, lambda: _in_turn(self._rivals[prepare], batches), is_rival=True)

    def points(
        self,
        model: str,
        rivals: Mapping[str, Contender],
        token_counts: Sequence[int],
        routings: Sequence[str] = ROUTINGS,
        extras: Extras = Extras(),  # noqa: B008
    ) -> Iterator[list[Result]]:
        """Yield every contender's result, for each token count and each kind of routing."""
        for tokens in token_counts:
            for routing in routings:
                blank = Result(model, self.record.shape.formats, tokens, routing, PLUGIN)
                with self.trying():
                    point = self._point(blank, rivals, extras)
                yield point

    def _point(self, blank: Result, rivals: Mapping[str, Contender], extras: Extras) -> list[Result]:
        """Check and time every contender at one token count and one kind of routing."""
        span = self.race(blank.tokens)
        if not span.kernels:
            return [replace(blank, problem=span.reason)]
        batches = self.layer.batches(blank.tokens, skewed=blank.routing == "skewed")
        entrants = [self.entrant(blank, span.kernels[0], batches)]
        runners_up = span.kernels[1:] if extras.candidates else ()
        for place, kernel in enumerate(runners_up, start=2):
            entrants.append(self.entrant(replace(blank, contender=f"{PLUGIN} {place}"), kernel, batches))
        for name, prepare in rivals.items():
            entrants.append(self._rival(replace(blank, contender=name), prepare, batches))
        standings = contest(entrants, self.clock(blank.tokens))

        results = []
        plugins_timing = standings.timings.get(entrants[0])
        for entrant in entrants:
            result = replace(entrant.subject.result, error=entrant.subject.error)
            fault = standings.faults.get(entrant) or standings.not_timed
            if fault is None:
                results.append(self._timed(result, standings.timings[entrant], plugins_timing, batches))
            else:
                results.append(replace(result, problem=_problem(fault)))
        if extras.launches and plugins_timing:
            results += self._launch_times(blank, span.kernels[0], batches)
        return results

    def _timed(self, result: Result, timing: Timing, plugins: Timing | None, batches: list[Batch]) -> Result:
        """Fill in a result's time, and what that means for the bytes and the arithmetic that were needed."""
        shape = self.record.shape
        chosen = [self.layer.experts.local(self.layer.choose(batch)[1]) for batch in batches]
        experts = sum(len(ids[ids >= 0].unique()) for ids in chosen) / len(chosen)
        slots = sum(int((ids >= 0).sum()) for ids in chosen) / len(chosen)
        needed_bytes = experts * shape.expert_bytes
        products = slots * shape.expert_values
        if self.record.block and self.record.block.shared:
            needed_bytes += self.record.block.shared.shape.expert_bytes
            products += result.tokens * self.record.block.shared.shape.expert_values
        time = timing.median_us
        ratio = time / plugins.median_us if plugins else None
        return replace(
            result,
            timing=timing,
            ratio=ratio,
            gb_s=needed_bytes / time / 1e3,
            tflops=2 * products / time / 1e6,
        )

    def _launch_times(self, blank: Result, kernel: KernelConfig, batches: list[Batch]) -> list[Result]:
        """Time each of a Triton kernel's launches alone, on what those before it have written."""
        from ...ops.backends.triton import launch

        trials = [self.trial(kernel, copy) for copy in range(len(self.subjects))]
        turns = []
        for call in _in_turn([each.run for each in trials], batches):
            with launch.recorded() as launches:
                call()
            turns.append([functools.partial(launch.run, [each], self.platform.device) for each in launches])
        entrants = [
            Entrant(each.name, lambda: "", functools.partial(list, calls))
            for each, calls in zip(launches, zip(*turns, strict=True), strict=True)
        ]
        timings = contest(entrants, self.clock(blank.tokens)).timings
        return [replace(blank, contender=f"launch: {each.subject}", timing=timings[each]) for each in timings]


def _in_turn(copies: Sequence[Callable[[Batch], object]], batches: list[Batch]) -> list[Timed]:
    """Make a call for each batch. The copies of the weights take turns, so that none stays in the cache."""
    return [functools.partial(copies[turn % len(copies)], batch) for turn, batch in enumerate(batches)]


def _problem(fault: Fault) -> str:
    if fault.error is None:
        return f"wrong: {fault.reason}"
    if isinstance(fault.error, NotImplementedError):
        return str(fault.error)
    return f"fails: {fault.reason[:200]}"


def _described(kernel: KernelConfig) -> str:
    return f"{kernel}: {kernel.tiles.up}; {kernel.tiles.down}" if kernel.tiles else str(kernel)
