"""Prove a layer on this device before it serves: right against the reference, and no slower than vLLM."""

import functools
import statistics
from dataclasses import replace
from typing import Any

import torch

from .._settings import logger
from ..ops._hpu.chip import is_lazy
from ..ops._proof.compare import FP8_ACTIVATION_TOLERANCE
from ..ops._proof.timing import time_side_by_side
from ..ops._tiles.shape import DECODE_TOKENS
from . import upstream, verdicts
from .fast_path import Kernels
from .plan import Device, Plan, kernel_for, strictest, trial_sizes
from .record import LayerRecord
from .trial import NoReference, Trial

SLOWER = 1.05  # timing noise must not flip a plan


class Guard:
    def __init__(self, vllm_config: Any, place: torch.device, device: Device) -> None:
        self.config, self.place, self.device = vllm_config, place, device
        self.sizes = trial_sizes(place, vllm_config.scheduler_config.max_num_batched_tokens)
        self.eager = bool(getattr(vllm_config.model_config, "enforce_eager", False))
        self.timed = _can_time(vllm_config, place)
        self._judged: dict[LayerRecord, Plan] = {}

    def judge(self, kernels: Kernels) -> Plan:
        if kernels.experts()._up.data.device.type != self.place.type:
            # INC loads on the CPU, and moves each layer as it converts it. What then runs is INC's own op.
            if self.place.type == "hpu":
                return Plan(kernels.backend)
            return Plan(reason="its weights are offloaded to the CPU")
        if kernels.record not in self._judged:
            key = self._key(kernels)
            verdict = verdicts.recall(key)
            if verdict is None:
                verdict = self._try(kernels)
                # A failure may pass, as a full card does, and a wrong result may be these weights' alone.
                if not verdict.reason or verdict.by_choice:
                    verdicts.remember(key, verdict)
            self._judged[kernels.record] = verdict
        return self._judged[kernels.record]

    def _key(self, kernels: Kernels) -> str:
        record, backend = kernels.record, kernels.backend
        launches = [
            (size, kernel_for(record, self.device, backend, size)) for part in self.sizes for size in part
        ]
        rival = type(kernels.runner.routed_experts.quant_method).__name__ if self.timed else None
        return verdicts.key_of(self.device, record, backend, launches, rival, self.eager)

    def _try(self, kernels: Kernels) -> Plan:
        with torch.no_grad(), upstream.undisturbed(self.config, self.place):
            trial = Trial(kernels, self.place, self.device, self.eager)
            decode, prefill = (self._try_range(kernels, trial, sizes) for sizes in self.sizes)
        # An objection holds for its own range only.
        return strictest(
            [
                replace(decode, backend=kernels.backend, decode=not decode.reason),
                replace(prefill, backend=kernels.backend, prefill=not prefill.reason),
            ]
        )

    def _try_range(self, kernels: Kernels, trial: Trial, sizes: tuple[int, ...]) -> Plan:
        try:
            for tokens in sizes:
                if fault := trial.check(trial.batch(tokens)).fault:
                    return Plan(
                        reason=fault,
                        wrong=True,
                        hopeless=not self._upstream_runs(kernels.runner, trial, tokens),
                    )
        except NoReference as error:
            return Plan(reason=str(error))
        except Exception as error:
            logger.debug("moe plugin: the trial failed", exc_info=True)
            said = str(error).strip().splitlines() or [""]
            reason = f"the plugin's kernels fail at {tokens} tokens ({type(error).__name__}: {said[-1]})"
            return Plan(reason=reason, hopeless=not self._upstream_runs(kernels.runner, trial, tokens))
        if self.timed and (ratio := self._time_over_upstreams(kernels.runner, trial, sizes)) > SLOWER:
            span = " and ".join(map(str, sizes))
            return Plan(reason=f"the plugin takes {ratio:.2f} times as long at {span} tokens", by_choice=True)
        return Plan(trial.kernels.backend)

    def _upstream_runs(self, runner: Any, trial: Trial, tokens: int) -> bool:
        batch = trial.batch(tokens)
        if batch.choice and runner.routed_experts.quant_method.is_monolithic:
            return True  # it routes by itself, which only a real step can show
        try:
            upstream.run(runner, batch)
        except Exception:
            logger.debug("moe plugin: vLLM's kernels fail too", exc_info=True)
            return False
        return True

    def _time_over_upstreams(self, runner: Any, trial: Trial, sizes: tuple[int, ...]) -> float:
        """1 where upstream is no rival: vllm-gaudi ignores some routing options, and the GGUF plugin, EP."""
        theirs = trial.as_served(functools.partial(upstream.run, runner))
        ratios = []
        try:
            for tokens in sizes:
                batches = [trial.batch(tokens) for _ in range(4 if tokens <= DECODE_TOKENS else 1)]
                if trial.typical_error(theirs(batches[0]), batches[0]) > FP8_ACTIVATION_TOLERANCE:
                    return 1.0
                calls = [[functools.partial(run, batch) for batch in batches] for run in (trial.run, theirs)]
                our_time, their_time = time_side_by_side(calls, self.place, samples=5)
                ratios.append(our_time.median_us / their_time.median_us)
        except Exception as error:
            logger.info("moe plugin: not timed beside vLLM (%s: %s)", type(error).__name__, error)
            return 1.0
        return statistics.geometric_mean(ratios)


def _can_time(vllm_config: Any, place: torch.device) -> bool:
    # Sleep mode loads inside a memory pool, where no graph can be captured. Lazy mode skips unused results.
    asleep = getattr(vllm_config.model_config, "enable_sleep_mode", False)
    return place.type != "cpu" and not asleep and not (place.type == "hpu" and is_lazy())
