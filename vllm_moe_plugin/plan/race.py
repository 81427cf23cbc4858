"""One range of token counts: check each candidate, and time the right ones beside upstream."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..ops.backends.base import DECODE_TOKENS, KernelConfig, Tiles
from ..ops.backends.plan import Span
from ..ops.measure.compare import FP8_ACTIVATION_TOLERANCE
from ..ops.measure.timing import time_side_by_side
from ..settings import logger
from .layer import Source
from .platform import Platform
from .record import LayerRecord
from .trial import Batch, NoReference, Trial

SLOWER = 1.05  # timing noise must not flip a plan
Forward = Callable[[Batch], Any]


def _cause_of(error: Exception) -> str:
    """Triton puts it after the source. Dynamo puts it first, or among its advice."""
    error = getattr(error, "inner_exception", error)
    lines = [each.strip() for each in str(error).strip().splitlines()] or [""]
    if type(error).__module__.startswith("torch._dynamo"):
        lines = ["; ".join([lines[0], *(each for each in lines if each.startswith("Developer debug"))])]
    return f"{type(error).__name__}: {lines[-1]}"


class Rival:
    """Upstream's way to run the same layer. This one stands for none."""

    name = ""

    def run(self, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def can_run(self, batch: Batch) -> bool:
        return False

    def tuned_tiles(self, record: LayerRecord, tokens: int) -> Tiles | None:
        return None

    def whole_layer(self, routed: Forward) -> Forward:
        return routed

    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


@dataclass
class Race:
    platform: Platform
    record: LayerRecord
    source: Source
    span: Span
    sizes: list[int]
    rival: Rival = field(default_factory=Rival)

    def run(self, timed: bool) -> Span:
        right, faults = [], []
        for kernel in self.span.kernels:
            if fault := self._fault(trial := self._trial(kernel)):
                faults.append(fault)
            else:
                right.append(trial)
            if right and not timed:
                break
        if not right:
            return max(faults, key=lambda span: span.severity)
        for fault in faults:
            logger.warning("moe plugin: one candidate is dropped: %s", fault.reason)
        won = self._race(right) if timed else replace(self.span, kernels=(right[0].kernel,))
        return replace(won, unsettled=any(span.unsettled for span in (won, *faults)))

    def _trial(self, kernel: KernelConfig) -> Trial:
        return Trial(self.platform, self.record, self.source, kernel)

    def _left(self, reason: str, **why: Any) -> Span:
        return replace(self.span, kernels=(), reason=reason, **why)

    def _fault(self, trial: Trial) -> Span | None:
        try:
            for tokens in self.sizes:
                if reason := trial.check(trial.batch(tokens)).fault:
                    return self._left(reason, wrong=True, no_fallback=self._has_no_fallback(trial, tokens))
        except NoReference as error:
            return self._left(str(error))
        except Exception as error:
            logger.debug("moe plugin: the trial failed", exc_info=True)
            reason = f"the plugin's kernels fail at {tokens} tokens ({_cause_of(error)})"
            # The device's errors, such as a full card, may pass. Triton's own will not.
            passing = isinstance(error, RuntimeError | OSError | MemoryError)
            return self._left(reason, no_fallback=self._has_no_fallback(trial, tokens), unsettled=passing)
        return None

    def _has_no_fallback(self, trial: Trial, tokens: int) -> bool:
        return self.platform.may_try_upstream(self.source) and not self.rival.can_run(trial.batch(tokens))

    def _race(self, trials: list[Trial]) -> Span:
        rounds = [
            [trials[0].batch(tokens) for _ in range(4 if tokens <= DECODE_TOKENS else 1)]
            for tokens in self.sizes
        ]
        try:
            trials = self._with_best_pair(trials, rounds)
            theirs = self._right_rival(trials[0], rounds)
            times = self._times([*(trial.run for trial in trials), *theirs], rounds)
        except Exception as error:
            said = f"{type(error).__name__}: {error}"
            if default_winner := self.platform.default_winner(self.record):
                return self._left(f"{default_winner} keeps what cannot be timed ({said})")
            logger.info("moe plugin: not timed beside vLLM (%s)", said)
            return replace(self.span, kernels=(trials[0].kernel,), unsettled=True)
        ranked = sorted(zip(times, trials, strict=False), key=lambda each: each[0])
        span = replace(
            self.span,
            kernels=tuple(trial.kernel for _, trial in ranked),
            our_us=tuple(time for time, _ in ranked),
            upstream_us=times[-1] if theirs else None,
        )
        if span.upstream_us is not None and (ratio := span.our_us[0] / span.upstream_us) > SLOWER:
            reason = (
                f"the plugin takes {ratio:.2f} times as long at {' and '.join(map(str, self.sizes))} tokens"
            )
            return replace(span, kernels=(), reason=reason, by_choice=True)
        return span

    def _with_best_pair(self, trials: list[Trial], rounds: list[list[Batch]]) -> list[Trial]:
        """Each GEMM's winner is chosen apart, beside the leader's other tile. No new kernel is compiled."""
        if len(trials) == 1 or trials[0].kernel.tiles is None:
            return trials
        leader = self._fastest(trials, rounds)
        lead: Any = leader.kernel.tiles
        # The two GEMMs must agree on how the rows between them are stored.
        alike = [
            tiles
            for each in trials
            if (tiles := each.kernel.tiles) and tiles.fp8_activations == lead.fp8_activations
        ]

        def paired(tiles: Tiles) -> Trial:
            known = (trial for trial in trials if trial.kernel.tiles == tiles)
            config = replace(leader.kernel, tiles=tiles, form=tiles.form, source="the best of each GEMM")
            return next(known, None) or self._trial(config)

        def best(gemm: str) -> Any:
            pairs = dict.fromkeys([lead, *(replace(lead, **{gemm: getattr(each, gemm)}) for each in alike)])
            return getattr(self._fastest(list(map(paired, pairs)), rounds).kernel.tiles, gemm)

        pair = paired(replace(lead, up=best("up"), down=best("down")))
        first = pair if pair in trials or self._fault(pair) is None else leader
        return [first, *(trial for trial in trials if trial is not first)]

    def _fastest(self, trials: list[Trial], rounds: list[list[Batch]]) -> Trial:
        times = self._times([trial.run for trial in trials], rounds)
        return trials[times.index(min(times))]

    def _right_rival(self, trial: Trial, rounds: list[list[Batch]]) -> list[Forward]:
        """A wrong upstream has no time: vllm-gaudi ignores some routing options, and the GGUF plugin, EP."""
        if not (self.rival.name and self.platform.may_try_upstream(self.source)):
            return []
        theirs = self.platform.as_served(self.rival.run, whole=False)
        batches = [first for first, *_ in rounds]
        if limit := self.record.work.activation.limit:  # usual tokens would not show that it is dropped
            batches.append(batches[0]._replace(x=batches[0].x * 2 * limit))
        error = max(trial.typical_error(theirs(each), each) for each in batches)
        return [theirs] if error <= FP8_ACTIVATION_TOLERANCE else []

    def _times(self, runs: list[Forward], rounds: list[list[Batch]]) -> list[float]:
        if len(runs) == 1:
            return [0.0]
        timings = [
            time_side_by_side(
                [
                    [functools.partial(self.rival.whole_layer(run), batch) for batch in batches]
                    for run in runs
                ],
                self.platform.device,
                samples=5,
            )
            for batches in rounds
        ]
        return [statistics.geometric_mean(t.median_us for t in each) for each in zip(*timings, strict=True)]
