"""A plan is plain data: for each range of token counts, its kernels or why it has none."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..spec import Work
from .base import ANY_COUNT, AnyProfile, Backend, KernelConfig

# A graph can carry only a plan's key. Planning repeats at every start, so a cached graph finds it too.
SERVING: dict[str, "Plan"] = {}


@dataclass(frozen=True)
class Span:
    """A range of token counts, from the end of the span before it up to `last`, and who runs it."""

    last: int = ANY_COUNT
    kernels: tuple[KernelConfig, ...] = ()  # the first runs, unless the race prefers another
    reason: str = ""  # why upstream keeps it
    by_choice: bool = False  # upstream does it better; it is not that the plugin cannot
    wrong: bool = False  # the plugin's result was wrong
    no_fallback: bool = False  # upstream cannot run it either
    disputed: bool = False  # upstream's result is not ours, so the plugin has probably misread the layer
    unsettled: bool = False  # something raised that may not raise again, so the result is not stored
    our_us: tuple[float, ...] = ()  # the guard's time for each right candidate, fastest first
    upstream_us: float | None = None

    @property
    def severity(self) -> tuple[bool, ...]:
        """A key that sorts the gravest reason to leave a span last."""
        return not self.kernels, self.no_fallback, self.wrong, self.disputed, not self.by_choice


@dataclass(frozen=True)
class Plan:
    """A layer's ranges of token counts, in order."""

    spans: tuple[Span, ...]
    # What the kernels were chosen for, once the plan is to be run.
    work: Any = field(default=None, compare=False)
    profile: AnyProfile = field(default=None, compare=False)
    key: str = field(default="", compare=False)

    @classmethod
    def of(cls, backend: Backend, work: Work, profile: AnyProfile) -> "Plan":
        """Make a plan with all of the back end's candidates. Raises Unsupported."""
        edges = backend.edges(work, profile)
        spans = [Span(last, tuple(backend.candidates(work, profile, last))) for last in edges]
        return cls(tuple(spans), work, profile)

    @classmethod
    def only(cls, kernel: KernelConfig, work: Work, profile: AnyProfile) -> "Plan":
        return cls((Span(kernels=(kernel,)),)).for_serving(work, profile)

    @classmethod
    def left(cls, reason: str, by_choice: bool = False, no_fallback: bool = False) -> "Plan":
        return cls((Span(reason=reason, by_choice=by_choice, no_fallback=no_fallback),))

    @property
    def backend(self) -> str | None:
        """The name of the back end that runs it, or None if upstream keeps the whole layer."""
        return next((span.kernels[0].backend for span in self.spans if span.kernels), None)

    @property
    def objection(self) -> Span | None:
        """The span with the most severe reason to be left to upstream, if any is left."""
        return max((span for span in self.spans if not span.kernels), key=lambda s: s.severity, default=None)

    def at(self, tokens: int) -> Span:
        """Return the span that holds this token count."""
        for span in self.spans:
            if tokens <= span.last:
                break
        return span

    def ranges(self) -> Iterator[tuple[int, Span]]:
        """Yield the token count at which each span starts, and the span."""
        return zip([1, *(span.last + 1 for span in self.spans)], self.spans, strict=False)

    def up_to(self, tokens: int) -> "Plan":
        """Drop the spans that only longer batches would reach."""
        reached = [span for first, span in self.ranges() if first <= tokens]
        return replace(self, spans=(*reached[:-1], replace(reached[-1], last=ANY_COUNT)))

    def for_serving(self, work: Work, profile: AnyProfile) -> "Plan":
        """Keep only the winners, under a key. A span of upstream's is never run, so a neighbour covers it."""
        won = tuple(Span(span.last, span.kernels[:1]) for span in self.spans if span.kernels)
        key = hashlib.sha256(repr((won, work, profile)).encode()).hexdigest()[:16]
        # Layers share it. A part shared with only the first of them would cost Dynamo a second graph.
        return SERVING.setdefault(key, Plan(won, copy.deepcopy(work), profile, key))
