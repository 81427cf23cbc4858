"""What a worker logs once its layers are adopted, and tells whoever asks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ...ops.backends.base import KernelConfig
from ...ops.backends.plan import Plan
from ...plan.plan import objections, range_name, token_range
from ...settings import logger
from .offload import pool_of

REPORT = "_moe_plugin_report"  # where a model keeps it


class Report:
    """`seconds` is what the start-up check took, or None if every verdict was cached."""

    def __init__(
        self,
        plans: list[Plan],
        backend: str,
        device: str,
        seconds: float | None,
        draft: bool = False,
        notes: Sequence[str] = (),
    ) -> None:
        self.seconds = seconds
        self.noun = "draft layers" if draft else "layers"
        self.plans, self.taken, self.lines = plans, Counter({backend: 0}), list[str]()
        self.taken.update(filter(None, (decision.backend for decision in plans)))
        for name, count in self.taken.items():
            self._log(count, f"on {name} ({device})")
        left = Counter(
            (part, span.reason, span.wrong or span.disputed)
            for each in plans
            for part, span in objections(each)
        )
        for (part, reason, wrong), count in left.items():
            self._log(count, f"left to vLLM{part and ' at '}{part}: {reason}", wrong)
        when = "cached" if seconds is None else f"the start-up check took {seconds:.0f} s"
        for won, count in Counter(filter(None, map(_won, plans))).items():
            self._log(count, f"timed beside vLLM ({when}): {won}")
        for note, count in Counter(notes).items():
            self._log(count, note)

    def _log(self, count: int, what: str, wrong: bool = False) -> None:
        self.lines.append(f"moe plugin: {count}/{len(self.plans)} {self.noun} {what}")
        (logger.warning if wrong else logger.info)(self.lines[-1])

    def figures(self) -> dict[str, Any]:
        spans = [
            (token_range(first, span.last), span) for each in self.plans for first, span in each.ranges()
        ]
        left = Counter((tokens, span.reason) for tokens, span in spans if not span.kernels)
        times = defaultdict(list)
        for tokens, span in spans:
            if span.upstream_us:
                times[tokens].append((span.our_us[0], span.upstream_us))
        return {
            "layers": {**self.taken, "vllm": len(self.plans) - self.taken.total()},
            "upstream": [
                dict(tokens=tokens, reason=reason, layers=count) for (tokens, reason), count in left.items()
            ],
            "time_ratios": {
                tokens: sum(ours for ours, _ in each) / sum(theirs for _, theirs in each)
                for tokens, each in times.items()
            },
        }


def draft_of(worker: Any) -> Any:
    return getattr(worker, "get_draft_model", lambda: None)()


def worker_report(worker: Any) -> dict[str, Any]:
    """docs/api.md describes it."""
    found: dict[str, Any] = {
        "engine": worker.parallel_config.data_parallel_index,
        "rank": worker.rank,
        "layers": {},
        "draft_layers": {},
        "upstream": [],
        "time_ratios": {},
        "offload": None,
    }
    for module in worker.get_model().modules():  # Gaudi wraps the model
        if REPORT in vars(module):
            found |= vars(module)[REPORT].figures()
        if pool := pool_of(module):
            found["offload"] = {"resident": pool.entries / pool.total, **pool.counts()._asdict()}
    if (draft := draft_of(worker)) is not None and REPORT in vars(draft):
        found["draft_layers"] = vars(draft)[REPORT].figures()["layers"]
    return found


def _form(kernel: KernelConfig) -> str:
    return f"{kernel.form}, whole block" if kernel.fused else kernel.form


def _won(plan: Plan) -> str:
    return "; ".join(
        f"{range_name(first, span.last) or 'all'} {span.our_us[0]:.0f} µs against {span.upstream_us:.0f}"
        + (f" ({_form(span.kernels[0])})" if span.kernels[0].form else "")
        for first, span in plan.ranges()
        if span.kernels and span.upstream_us
    )
