"""Prove a plan on this device before it serves. In each range, the fastest right kernel wins."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from ..ops.backends.base import DECODE_TOKENS
from ..ops.testing.compare import FP8_ACTIVATION_TOLERANCE
from ..ops.testing.timing import time_side_by_side
from ..settings import logger
from . import verdicts
from .layer import Source
from .plan import Plan, Span, strictest
from .platform import Platform
from .record import LayerRecord
from .trial import Batch, NoReference, Trial

SLOWER = 1.05  # timing noise must not flip a plan
Forward = Callable[[Batch], Any]


class Rival(Protocol):
    """Upstream's way to run the same layer."""

    name: str  # empty if the plugin owns the weights

    def run(self, batch: Batch) -> torch.Tensor: ...
    def can_run(self, batch: Batch) -> bool: ...
    def whole_layer(self, routed: Forward) -> Forward: ...
    def undisturbed(self) -> contextlib.AbstractContextManager[None]: ...


class Guard:
    def __init__(self, platform: Platform, most_tokens: int, timed: bool) -> None:
        self.platform, self.most_tokens, self.timed = platform, max(most_tokens, DECODE_TOKENS + 1), timed
        self._judged: dict[tuple[object, ...], Plan] = {}
        self._unstored: dict[LayerRecord, str] = {}
        self.trials = 0  # of records whose verdict was not cached

    def judge(self, record: LayerRecord, source: Source, plan: Plan, rival: Rival) -> Plan:
        if (case := (record, plan.backend, rival.name)) not in self._judged:
            plan, timed = (
                plan.up_to(self.most_tokens),
                self.timed and not record.offloaded and self.platform.has_rival(record, source),
            )
            sizes = [
                self.platform.trial_sizes(first, span.last, self.most_tokens) for first, span in plan.ranges()
            ]
            key = verdicts.key_of(self.platform.device, record, plan, sizes, timed and rival.name)
            verdict = verdicts.recall(key)
            if not timed and (favourite := self.platform.favourite(record)):
                verdict = Plan.left(f"{favourite} keeps what the guard cannot time, as in sleep mode", True)
            elif verdict is None:
                with torch.no_grad(), self.platform.trying(), rival.undisturbed():
                    spans = [
                        _Heat(self.platform, record, source, span, each, rival).run(timed)
                        for span, each in zip(plan.spans, sizes, strict=True)
                    ]
                verdict, self._unstored[record] = strictest([Plan(tuple(spans))]), key
                self.trials += 1
            self._judged[case] = verdict
        return self._judged[case]

    def store(self, record: LayerRecord, agreed: Plan) -> None:
        """What all ranks have agreed, so that a restart finds the same plan on each."""
        # A failure may pass, as a full card does, and a wrong result may be these weights' alone.
        lasting = all((span.kernels or span.by_choice) and not span.wrong for span in agreed.spans)
        if (key := self._unstored.pop(record, None)) and lasting:
            verdicts.remember(key, agreed)


class _Heat:
    """The candidates of one range, and upstream."""

    def __init__(
        self,
        platform: Platform,
        record: LayerRecord,
        source: Source,
        span: Span,
        sizes: list[int],
        rival: Rival,
    ) -> None:
        self.platform, self.record, self.source = platform, record, source
        self.span, self.sizes, self.rival = span, sizes, rival

    def run(self, timed: bool) -> Span:
        right, faults = [], []
        for kernel in self.span.kernels:
            trial = Trial(self.platform, self.record, self.source, kernel)
            if fault := self._fault(trial):
                faults.append(fault)
            else:
                right.append(trial)
            if right and not timed:
                break
        if not right:
            return max(faults, key=lambda span: span.gravity)
        for fault in faults:
            logger.warning("moe plugin: one candidate is dropped: %s", fault.reason)
        return self._race(right) if timed else replace(self.span, kernels=(right[0].kernel,))

    def _left(self, reason: str, **why: Any) -> Span:
        return replace(self.span, kernels=(), reason=reason, **why)

    def _fault(self, trial: Trial) -> Span | None:
        try:
            for tokens in self.sizes:
                if reason := trial.check(trial.batch(tokens)).fault:
                    return self._left(reason, wrong=True, hopeless=self._is_hopeless(trial, tokens))
        except NoReference as error:
            return self._left(str(error))
        except Exception as error:
            logger.debug("moe plugin: the trial failed", exc_info=True)
            said = str(error).strip().splitlines() or [""]
            reason = f"the plugin's kernels fail at {tokens} tokens ({type(error).__name__}: {said[-1]})"
            return self._left(reason, hopeless=self._is_hopeless(trial, tokens))
        return None

    def _is_hopeless(self, trial: Trial, tokens: int) -> bool:
        # Upstream would call the same converted op.
        return bool(self.record.converted) or not self.rival.can_run(trial.batch(tokens))

    def _race(self, trials: list[Trial]) -> Span:
        theirs = self.platform.as_served(self.rival.run, whole=False)
        try:
            ours, upstreams = self._times(trials, theirs)
        except Exception as error:
            said = f"{type(error).__name__}: {error}"
            if favourite := self.platform.favourite(self.record):
                return self._left(f"{favourite} keeps what the guard cannot time ({said})")
            logger.info("moe plugin: not timed beside vLLM (%s)", said)
            return replace(self.span, kernels=(trials[0].kernel,))
        ranked = sorted(zip(ours, trials, strict=True), key=lambda each: each[0])
        times = dict(our_us=tuple(time for time, _ in ranked), upstream_us=upstreams)
        if upstreams is not None and (ratio := ranked[0][0] / upstreams) > SLOWER:
            at = " and ".join(map(str, self.sizes))
            return self._left(
                f"the plugin takes {ratio:.2f} times as long at {at} tokens", by_choice=True, **times
            )
        return replace(self.span, kernels=tuple(trial.kernel for _, trial in ranked), **times)  # type: ignore[arg-type]

    def _times(self, trials: list[Trial], theirs: Forward) -> tuple[list[float], float | None]:
        """A wrong upstream has no time: vllm-gaudi ignores some routing options, and the GGUF plugin, EP."""
        rounds = [
            [trials[0].batch(tokens) for _ in range(4 if tokens <= DECODE_TOKENS else 1)]
            for tokens in self.sizes
        ]
        errors = (trials[0].typical_error(theirs(first), first) for first, *_ in rounds)
        is_rival = bool(self.rival.name) and max(errors) <= FP8_ACTIVATION_TOLERANCE
        runs: list[Forward] = [trial.run for trial in trials] + [theirs] * is_rival
        if len(runs) == 1:
            return [0.0], None
        timings = [
            time_side_by_side(
                [
                    [functools.partial(self.rival.whole_layer(run), batch) for batch in batches]
                    for run in runs
                ],
                self.platform.place,
                samples=5,
            )
            for batches in rounds
        ]
        times = [statistics.geometric_mean(t.median_us for t in each) for each in zip(*timings, strict=True)]
        return times[: len(trials)], times[-1] if len(times) > len(trials) else None
