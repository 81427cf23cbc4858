"""Prove a plan on this device before it serves: right against the reference, and no slower than upstream."""

import contextlib
import functools
import statistics
from dataclasses import replace
from typing import Protocol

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


class Rival(Protocol):
    """Upstream's way to run the same layer."""

    name: str

    def run(self, batch: Batch) -> torch.Tensor: ...
    def can_run(self, batch: Batch) -> bool: ...
    def undisturbed(self) -> contextlib.AbstractContextManager[None]: ...


class Guard:
    def __init__(self, platform: Platform, most_tokens: int, timed: bool) -> None:
        self.platform, self.most_tokens, self.timed = platform, max(most_tokens, DECODE_TOKENS + 1), timed
        self._judged: dict[LayerRecord, Plan] = {}

    def judge(self, record: LayerRecord, source: Source, plan: Plan, rival: Rival) -> Plan:
        if record not in self._judged:
            plan = plan.up_to(self.most_tokens)
            sizes = [
                self.platform.trial_sizes(first, span.last, self.most_tokens) for first, span in plan.ranges()
            ]
            key = verdicts.key_of(self.platform.device, record, plan, sizes, self.timed and rival.name)
            verdict = verdicts.recall(key)
            if verdict is None:
                with torch.no_grad(), self.platform.trying(), rival.undisturbed():
                    spans = zip(plan.spans, sizes, strict=True)
                    verdict = strictest(
                        [Plan(tuple(self._try(record, source, *each, rival) for each in spans))]
                    )
                # A failure may pass, as a full card does, and a wrong result may be these weights' alone.
                if all(span.kernels or span.by_choice for span in verdict.spans):
                    verdicts.remember(key, verdict)
            self._judged[record] = verdict
        return self._judged[record]

    def _try(self, record: LayerRecord, source: Source, span: Span, sizes: list[int], rival: Rival) -> Span:
        trial, left = Trial(self.platform, record, source, span.kernels[0]), replace(span, kernels=())
        try:
            for tokens in sizes:
                if fault := trial.check(trial.batch(tokens)).fault:
                    return replace(
                        left, reason=fault, wrong=True, hopeless=not rival.can_run(trial.batch(tokens))
                    )
        except NoReference as error:
            return replace(left, reason=str(error))
        except Exception as error:
            logger.debug("moe plugin: the trial failed", exc_info=True)
            said = str(error).strip().splitlines() or [""]
            reason = f"the plugin's kernels fail at {tokens} tokens ({type(error).__name__}: {said[-1]})"
            return replace(left, reason=reason, hopeless=not rival.can_run(trial.batch(tokens)))
        if self.timed and (ratio := self._time_over_upstreams(rival, trial, sizes)) > SLOWER:
            reason = f"the plugin takes {ratio:.2f} times as long at {' and '.join(map(str, sizes))} tokens"
            return replace(left, reason=reason, by_choice=True)
        return span

    def _time_over_upstreams(self, rival: Rival, trial: Trial, sizes: list[int]) -> float:
        """1 where upstream is no rival: vllm-gaudi ignores some routing options, and the GGUF plugin, EP."""
        theirs = self.platform.as_served(rival.run)
        ratios = []
        try:
            for tokens in sizes:
                batches = [trial.batch(tokens) for _ in range(4 if tokens <= DECODE_TOKENS else 1)]
                if trial.typical_error(theirs(batches[0]), batches[0]) > FP8_ACTIVATION_TOLERANCE:
                    return 1.0
                calls = [[functools.partial(run, batch) for batch in batches] for run in (trial.run, theirs)]
                our_time, their_time = time_side_by_side(calls, self.platform.place, samples=5)
                ratios.append(our_time.median_us / their_time.median_us)
        except Exception as error:
            logger.info("moe plugin: not timed beside vLLM (%s: %s)", type(error).__name__, error)
            return 1.0
        return statistics.geometric_mean(ratios)
