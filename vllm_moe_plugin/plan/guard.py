"""Prove a plan on this device before it serves. In each range, the fastest right kernel wins."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..ops.backends.base import DECODE_TOKENS, KernelConfig
from ..ops.backends.plan import Plan, Span
from ..ops.backends.prepared import BACKENDS
from ..ops.checks import DTYPES
from ..ops.spec import Work
from . import verdicts
from .layer import Source, Tables
from .plan import strictest
from .platform import Platform
from .race import Race, Rival
from .record import LayerRecord


class Guard:
    def __init__(self, platform: Platform, most_tokens: int, timed: bool) -> None:
        self.platform, self.most_tokens, self.timed = platform, max(most_tokens, DECODE_TOKENS + 1), timed
        self._judged: dict[tuple[object, ...], Plan] = {}
        self._unstored: dict[LayerRecord, str] = {}
        self._faults: dict[LayerRecord, str] = {}
        self.trials = 0  # of records whose verdict was not cached

    def judge(self, record: LayerRecord, source: Source, plan: Plan, rival: Rival) -> Plan:
        if (case := (record, plan.backend, rival.name)) not in self._judged:
            races = races_of(
                self.platform, record, source, plan.up_to(self.most_tokens), rival, self.most_tokens
            )
            entrants = [(race.span, race.sizes) for race in races]
            key = verdicts.key_of(self.platform.profile, record, entrants, self.timed and rival.name)
            verdict = verdicts.recall(key)
            if not self.timed and (default_winner := self.platform.default_winner(record)):
                verdict = Plan.left(f"{default_winner} keeps what cannot be timed", True)
            elif verdict is None or not _is_possible(verdict, races):
                verdict, self._unstored[record] = strictest([Plan(tuple(run_races(races, self.timed)))]), key
                self.trials += 1
            self._judged[case] = verdict
        return self._judged[case]

    def once(self, record: LayerRecord, find_fault: Callable[[], str]) -> str:
        """A further check, for the first layer of each record."""
        if record not in self._faults:
            with torch.no_grad(), self.platform.trying():
                self._faults[record] = find_fault()
        return self._faults[record]

    def store(self, record: LayerRecord, agreed: Plan) -> None:
        """What all ranks have agreed, so that a restart finds the same plan on each."""
        # A failure may pass, as a full card does, and a wrong result may be these weights' alone.
        lasting = all(
            (span.kernels or span.by_choice) and not (span.wrong or span.unsettled) for span in agreed.spans
        )
        if (key := self._unstored.pop(record, None)) and lasting:
            verdicts.remember(key, agreed)


def _is_possible(verdict: Plan, races: list[Race]) -> bool:
    """Whether these races could have given it. The file may have been damaged in a way that still reads."""
    if [span.last for span in verdict.spans] != [race.span.last for race in races]:
        return len(verdict.spans) == 1 and verdict.backend is None and verdict.spans[0].by_choice
    return all(_could_give(race.span, span) for span, race in zip(verdict.spans, races, strict=True))


def _could_give(entered: Span, won: Span) -> bool:
    timed_badly = won.upstream_us is not None and not (won.our_us and won.upstream_us > 0)
    if won.wrong or won.no_fallback or timed_badly:
        return False
    return not won.kernels or _parts(won.kernels[0]) <= set().union(*map(_parts, entered.kernels))


def _parts(kernel: KernelConfig) -> set[object]:
    """A winner may take its two tiles from different entrants."""
    if (tiles := kernel.tiles) is None:
        return {kernel}
    kind = kernel.backend, kernel.activation_quant, tiles.fp8_activations
    return {(kind, "up", tiles.up), (kind, "down", tiles.down)}


def races_of(
    platform: Platform, record: LayerRecord, source: Source, plan: Plan, rival: Rival, most_tokens: int
) -> list[Race]:
    """One for each range. The tiles that upstream has tuned for it join the candidates."""
    races = []
    for first, span in plan.ranges():
        sizes = platform.trial_sizes(first, span.last, most_tokens)
        backend = BACKENDS[span.kernels[0].backend]
        if tiles := rival.tuned_tiles(record, sizes[-1]):
            theirs = backend.suggested(record.work, platform.profile, sizes[-1], tiles)
            if theirs and all(theirs.tiles != kernel.tiles for kernel in span.kernels):
                span = replace(span, kernels=(*span.kernels, theirs))
        races.append(Race(platform, record, source, span, sizes, rival))
    return races


def run_races(races: list[Race], timed: bool) -> list[Span]:
    """Of one layer."""
    first = races[0]
    with torch.no_grad(), first.platform.trying(), first.rival.undisturbed():
        if not (timed and first.record.offloaded):
            return _run(races, timed)
        # Copies would hide the kernels' times, so they race on the card. The winners then try the pool.
        on_card = Tables(first.source.cached_layer.staged(), first.source.selection_bias())  # type: ignore[attr-defined]
        record = replace(first.record, offloaded=False)
        won = _run([replace(race, record=record, source=on_card) for race in races], timed=True)
        pairs = zip(races, won, strict=True)
        return [replace(race, span=span).run(timed=False) if span.kernels else span for race, span in pairs]


def _run(races: list[Race], timed: bool) -> list[Span]:
    first = races[0]
    experts = first.source.experts()
    shape = first.record.shape
    backend = BACKENDS[first.span.kernels[0].backend]
    work = Work.of(experts, shape.top_k, DTYPES[shape.dtype])
    if not first.record.offloaded:
        backend.compile(
            (backend.prepare(experts, work, first.platform.profile, kernel), race.sizes[0])
            for race in races
            for kernel in race.span.kernels[: None if timed else 1]
        )
    return [race.run(timed) for race in races]
