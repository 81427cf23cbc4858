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
    """The token counts after the span before, up to `last`."""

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
        return not self.kernels, self.no_fallback, self.wrong, self.disputed, not self.by_choice


@dataclass(frozen=True)
class Plan:
    spans: tuple[Span, ...]
    # What the kernels were chosen for, once the plan is to be run.
    work: Any = field(default=None, compare=False)
    profile: AnyProfile = field(default=None, compare=False)
    key: str = field(default="", compare=False)

    @classmethod
    def of(cls, backend: Backend, work: Work, profile: AnyProfile) -> "Plan":
        """Every candidate. Raises Unsupported."""
        edges = backend.edges(work, profile)
        return cls(
            tuple(Span(last, tuple(backend.candidates(work, profile, last))) for last in edges), work, profile
        )

    @classmethod
    def only(cls, kernel: KernelConfig, work: Work, profile: AnyProfile) -> "Plan":
        return cls((Span(kernels=(kernel,)),)).for_serving(work, profile)

    @classmethod
    def left(cls, reason: str, by_choice: bool = False, no_fallback: bool = False) -> "Plan":
        return cls((Span(reason=reason, by_choice=by_choice, no_fallback=no_fallback),))

    @property
    def backend(self) -> str | None:
        """None if upstream keeps the whole layer."""
        return next((span.kernels[0].backend for span in self.spans if span.kernels), None)

    @property
    def objection(self) -> Span | None:
        """The most severe reason to leave any token count."""
        return max((span for span in self.spans if not span.kernels), key=lambda s: s.severity, default=None)

    def at(self, tokens: int) -> Span:
        for span in self.spans:
            if tokens <= span.last:
                break
        return span

    def ranges(self) -> Iterator[tuple[int, Span]]:
        """Each span, after the token count that it starts at."""
        return zip([1, *(span.last + 1 for span in self.spans)], self.spans, strict=False)

    def up_to(self, tokens: int) -> "Plan":
        """With no span that only longer batches would reach."""
        reached = [span for first, span in self.ranges() if first <= tokens]
        return replace(self, spans=(*reached[:-1], replace(reached[-1], last=ANY_COUNT)))

    def for_serving(self, work: Work, profile: AnyProfile) -> "Plan":
        """Only the winners, under a key. A span that is upstream's is never run, so a neighbour covers it."""
        won = tuple(Span(span.last, span.kernels[:1]) for span in self.spans if span.kernels)
        key = hashlib.sha256(repr((won, work, profile)).encode()).hexdigest()[:16]
        # Layers share it. A part shared with only the first of them would cost Dynamo a second graph.
        return SERVING.setdefault(key, Plan(won, copy.deepcopy(work), profile, key))
