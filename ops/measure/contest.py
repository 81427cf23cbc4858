"""Check some ways of computing one thing, time those that are right, and rank them."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch

from .timing import Timed, Timing, rehearse, time_side_by_side

T = TypeVar("T")
MARGIN = 1.05  # by which a rival must be faster to win, so that timing noise does not flip a plan

logger = logging.getLogger("vllm.moe_plugin")


class Fault(NamedTuple):
    """Why an entrant cannot serve."""

    reason: str
    error: Exception | None = None  # what it raised; with none, it ran and its result was wrong

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        logger.debug("moe plugin: a trial failed", exc_info=error)
        return cls(_cause_of(error), error)

    @property
    def may_pass(self) -> bool:
        """Whether it may not happen again, as with a full card. Triton's own errors will."""
        return isinstance(self.error, RuntimeError | OSError | MemoryError)


@dataclass(eq=False)
class Entrant(Generic[T]):
    """One way to compute the thing. `subject` is whatever its owner knows it by."""

    subject: T
    check: Callable[[], str]  # returns why its result is wrong, or nothing
    calls: Callable[[], Sequence[Timed]]  # that take turns while it is timed
    is_rival: bool = False

    @functools.cached_property
    def fault(self) -> Fault | None:
        """What the check found. It runs once, however many contests the entrant enters."""
        try:
            reason = self.check()
        except Exception as error:
            return Fault.of(error)
        return Fault(reason) if reason else None


@dataclass(frozen=True)
class Clock:
    """How entrants are timed: as they would serve, from a graph or eagerly."""

    device: torch.device
    graphed: bool = True
    samples: int = 5


@dataclass
class Standings(Generic[T]):
    """The outcome of a contest. `ranked` has the entrants that are right, the winner first."""

    ranked: list[Entrant[T]] = field(default_factory=list)
    timings: dict[Entrant[T], Timing] = field(default_factory=dict)
    faults: dict[Entrant[T], Fault] = field(default_factory=dict)
    not_timed: Fault | None = None  # if timing failed, and no one entrant was to blame


def contest(entrants: Sequence[Entrant[T]], clock: Clock | None) -> Standings[T]:
    """Rank the entrants. With no clock the first that is right wins, and the rest are not checked."""
    standings = Standings[T]()
    calls = {}
    for entrant in entrants:
        if entrant.fault is not None:
            standings.faults[entrant] = entrant.fault
            continue
        if clock is None:
            standings.ranked.append(entrant)
            return standings
        try:
            own_calls = entrant.calls()
            rehearse(own_calls[0], clock.device, clock.graphed)
        except Exception as error:
            standings.faults[entrant] = Fault.of(error)
        else:
            calls[entrant] = own_calls
    standings.ranked = list(calls)
    if clock is None or not calls:
        return standings

    try:
        timings = time_side_by_side(list(calls.values()), clock.device, clock.samples, graphed=clock.graphed)
    except Exception as error:
        standings.not_timed = Fault.of(error)
        return standings
    standings.timings = dict(zip(calls, timings, strict=True))
    standings.ranked.sort(
        key=lambda each: standings.timings[each].median_us * (MARGIN if each.is_rival else 1)
    )
    return standings


def _cause_of(error: Exception) -> str:
    """Find the line of an error that gives its cause. Triton puts it last; Dynamo first, or in its advice."""
    error = getattr(error, "inner_exception", error)
    lines = [each.strip() for each in str(error).strip().splitlines()] or [""]
    if type(error).__module__.startswith("torch._dynamo"):
        lines = ["; ".join([lines[0], *(each for each in lines if each.startswith("Developer debug"))])]
    return f"{type(error).__name__}: {lines[-1]}"
