"""What a worker logs once its layers are adopted, and tells whoever asks."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ...ops.backends.base import KernelConfig
from ...ops.backends.plan import Plan
from ...plan.plan import objections, range_name, token_range
from ...settings import logger


class Report:
    """The account of who runs a model's layers, which is logged as it is made.

    `seconds` is the start-up check's time, or None if every verdict was stored.
    """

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
        self.plans = plans
        self.lines: list[str] = []
        self.taken = Counter({backend: 0})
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

    def figures(self) -> dict[str, object]:
        """Return the account as `moe_plugin_report` gives it."""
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
            "check_seconds": self.seconds or 0.0,
            "time_ratios": {
                tokens: sum(ours for ours, _ in each) / sum(theirs for _, theirs in each)
                for tokens, each in times.items()
            },
        }


def _form(kernel: KernelConfig) -> str:
    return f"{kernel.form}, whole block" if kernel.fused else kernel.form


def _won(plan: Plan) -> str:
    return "; ".join(
        f"{range_name(first, span.last) or 'all'} {span.our_us[0]:.0f} µs against {span.upstream_us:.0f}"
        + (f" ({_form(span.kernels[0])})" if span.kernels[0].form else "")
        for first, span in plan.ranges()
        if span.kernels and span.upstream_us
    )
