"""A plan is plain data, and planning is a pure function of a layer's record and the device."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..ops.backends.base import ANY_COUNT, DECODE_TOKENS, Device, KernelConfig
from ..ops.backends.prepared import BACKENDS, Recipe
from ..ops.checks import Unsupported
from .record import LayerRecord, Parallelism


@dataclass(frozen=True)
class Span:
    """The token counts after the span before, up to `last`."""

    last: int = ANY_COUNT
    kernels: tuple[
        KernelConfig, ...
    ] = ()  # the first runs, unless the guard prefers another; none is upstream's
    reason: str = ""  # why upstream keeps it
    by_choice: bool = False  # upstream does it better; it is not that the plugin cannot
    wrong: bool = False  # the plugin's result was wrong
    hopeless: bool = False  # upstream cannot run it either
    unsettled: bool = False  # something raised that may not raise again, so the result is not stored
    our_us: tuple[float, ...] = ()  # the guard's time for each right candidate, fastest first
    upstream_us: float | None = None

    @property
    def gravity(self) -> tuple[bool, ...]:
        return not self.kernels, self.hopeless, self.wrong, not self.by_choice


@dataclass(frozen=True)
class Plan:
    spans: tuple[Span, ...]

    @classmethod
    def left(cls, reason: str, by_choice: bool = False, hopeless: bool = False) -> "Plan":
        return cls((Span(reason=reason, by_choice=by_choice, hopeless=hopeless),))

    @property
    def backend(self) -> str | None:
        """None if upstream keeps the whole layer."""
        return next((span.kernels[0].backend for span in self.spans if span.kernels), None)

    @property
    def objection(self) -> Span | None:
        """The gravest reason to leave any token count."""
        return max((span for span in self.spans if not span.kernels), key=lambda s: s.gravity, default=None)

    def at(self, tokens: int) -> Span:
        for span in self.spans:
            if tokens <= span.last:
                break
        return span

    def ranges(self) -> Iterator[tuple[int, Span]]:
        """Each span, after the token count that it starts at."""
        return zip([1, *(span.last + 1 for span in self.spans)], self.spans, strict=False)

    def objections(self) -> Iterator[tuple[str, Span]]:
        """For each stretch that is left to upstream: its name, and the gravest reason."""
        for ours, stretch in itertools.groupby(self.ranges(), lambda each: bool(each[1].kernels)):
            firsts, spans = zip(*stretch, strict=True)
            if not ours:
                yield range_name(firsts[0], spans[-1].last), max(spans, key=lambda span: span.gravity)

    def up_to(self, tokens: int) -> "Plan":
        """With no span that only longer batches would reach."""
        reached = [span for first, span in self.ranges() if first <= tokens]
        return Plan((*reached[:-1], replace(reached[-1], last=ANY_COUNT)))

    def recipe(self, record: LayerRecord, device: Device) -> Recipe:
        """The plugin's part. A span that is upstream's never gets this far, so a neighbour covers it."""
        steps = [(span.last, span.kernels[0]) for span in self.spans if span.kernels]
        return Recipe(record.work, device, (*steps[:-1], (ANY_COUNT, steps[-1][1]))).registered()


def range_name(first: int, last: int) -> str:
    """Empty for all token counts."""
    named = {(1, ANY_COUNT): "", (1, DECODE_TOKENS): "decode", (DECODE_TOKENS + 1, ANY_COUNT): "prefill"}
    end = "" if first == last else " or more" if last == ANY_COUNT else f" to {last}"
    return named.get((first, last), f"{first}{end} token{'s' * (last > 1)}")


def token_range(first: int, last: int) -> str:
    """As a metric's label."""
    return f"{first}+" if last == ANY_COUNT else str(first) if first == last else f"{first}-{last}"


def plan(record: LayerRecord, device: Device, backend: str) -> Plan:
    chosen, work = BACKENDS[backend], record.work
    try:
        edges = chosen.edges(work, device)
        return Plan(tuple(Span(last, tuple(chosen.candidates(work, device, last))) for last in edges))
    except Unsupported as error:
        return Plan.left(str(error))


def plan_dispatch(parallelism: Parallelism) -> Plan | None:
    """Layers that move tokens between ranks are upstream's, whatever else is true of them."""
    if parallelism.data > 1:
        return Plan.left(f"dp_size is {parallelism.data}, and dispatch between ranks is vLLM's", True)
    if parallelism.sequence or parallelism.context > 1:
        kind = "sequence" if parallelism.sequence else "context"
        return Plan.left(f"{kind} parallelism is on, and dispatch between ranks is vLLM's", True)
    return None


def strictest(plans: Sequence[Plan]) -> Plan:
    """The first plan, less the token counts that any other leaves to upstream."""
    spans = []
    for last in sorted({span.last for each in plans for span in each.spans}):
        objections = [span for each in plans if not (span := each.at(last)).kernels]
        span = max(objections, key=lambda s: s.gravity, default=plans[0].at(last))
        spans.append(replace(span, last=last, unsettled=any(each.at(last).unsettled for each in plans)))
    agreed = Plan(tuple(spans))
    if agreed.backend or all(span.upstream_us for span in spans):  # the times are worth keeping
        return agreed
    return Plan((replace(agreed.objection or Span(), last=ANY_COUNT),))
