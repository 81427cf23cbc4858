"""Prove a plan on this device before it serves. In each range, the fastest right kernel wins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from ..ops.backends.base import ANY_COUNT, DECODE_TOKENS, KernelConfig, new_arrivals
from ..ops.backends.plan import Plan, Span
from ..ops.backends.triton import TRITON
from ..ops.checks import DTYPES
from ..ops.measure.contest import Clock
from ..ops.spec import Work
from . import verdicts
from .layer import Tables
from .plan import strictest, with_fusion
from .platform import Platform
from .race import Race
from .record import LayerRecord
from .subject import Subject
from .trial import Trial

if TYPE_CHECKING:
    from ..ops.backends.triton.block import BoundBlock
    from ..ops.backends.triton.launches import BoundExperts


@dataclass(frozen=True)
class Serving:
    """How the server will call its layers, which is how they are raced."""

    most_tokens: int = ANY_COUNT
    graphed_tokens: int = ANY_COUNT  # batches up to this are replayed from graphs; longer ones run eagerly
    timed: bool = True

    def clock(self, device: torch.device, tokens: int) -> Clock | None:
        return Clock(device, graphed=tokens <= self.graphed_tokens) if self.timed else None


class Guard:
    """The start-up check of a model's kernels. It judges each kind of layer once, and stores its verdict."""

    def __init__(self, platform: Platform, serving: Serving) -> None:
        self.platform = platform
        self.serving = replace(serving, most_tokens=max(serving.most_tokens, DECODE_TOKENS + 1))
        self.trials = 0  # of records whose verdict was not stored
        self._unstored: dict[LayerRecord, str] = {}

    def judge(self, record: LayerRecord, subjects: Sequence[Subject], plan: Plan) -> Plan:
        """Return the plan with only its right kernels, fastest first. All the layers have this record."""
        serving = self.serving
        default_winner = self.platform.default_winner(record)
        if default_winner and not serving.timed:
            return Plan.left(f"{default_winner} keeps what cannot be timed", by_choice=True)

        races = races_of(self.platform, record, subjects, plan.up_to(serving.most_tokens), serving)
        entrants = [
            (race.span, race.sizes, serving.clock(torch.device("meta"), race.sizes[-1])) for race in races
        ]
        key = verdicts.key_of(self.platform.profile, record, entrants, subjects[0].rival.name)
        stored = verdicts.recall(key)
        if stored is not None and _is_possible(stored, races):
            return stored
        self._unstored[record] = key
        self.trials += 1
        return strictest([Plan(tuple(run_races(races, serving)))])

    def store(self, record: LayerRecord, agreed: Plan) -> None:
        """Keep what all ranks have agreed, so that a restart finds the same plan on each."""
        # A failure may pass, as a full card does, and a wrong result may be these weights' alone.
        lasting = all(
            (span.kernels or span.by_choice) and not (span.wrong or span.unsettled) for span in agreed.spans
        )
        key = self._unstored.pop(record, None)
        if key and lasting:
            verdicts.remember(key, agreed)

    def warm_up(self, record: LayerRecord, subject: Subject, agreed: Plan) -> None:
        """Launch each range's winner once, so that no request waits for a compiler.

        A stored verdict runs no trial, and the winner may be one that only another rank has tried.
        """
        if not _compiles(agreed.backend, self.platform):
            return
        winners = [
            (span.kernels[0], self.platform.trial_sizes(first, span.last, self.serving.most_tokens)[-1])
            for first, span in agreed.ranges()
            if span.kernels
        ]
        with torch.no_grad(), self.platform.trying(), subject.rival.undisturbed():
            _compile_ahead(self.platform, record, subject, winners)
            for kernel, tokens in winners:
                trial = Trial(self.platform, record, subject, kernel)
                batch = trial.batch(tokens)
                trial.run(batch)
                trial.run_with_narrow_logits(batch)


def _is_possible(verdict: Plan, races: list[Race]) -> bool:
    """Whether these races could have given it. The file may have been damaged in a way that still reads."""
    if [span.last for span in verdict.spans] != [race.span.last for race in races]:
        return len(verdict.spans) == 1 and verdict.backend is None and verdict.spans[0].by_choice
    return all(_could_give(race.span, span) for span, race in zip(verdict.spans, races, strict=True))


def _could_give(entered: Span, won: Span) -> bool:
    timed_badly = won.upstream_us is not None and not (won.our_us and won.upstream_us > 0)
    if won.wrong or won.disputed or won.no_fallback or timed_badly:
        return False
    if not won.kernels:
        return True
    winner = won.kernels[0]
    # Any entrant's tiles may win unfused, but only those that were entered so may win fused.
    sources = [kernel for kernel in entered.kernels if kernel.fused or not winner.fused]
    return _parts(winner) <= set().union(*map(_parts, sources))


def _parts(kernel: KernelConfig) -> set[object]:
    """Split a kernel into its two tiles, which a winner may take from different entrants."""
    tiles = kernel.tiles
    if tiles is None:
        return {kernel}
    kind = kernel.backend, kernel.activation_quant, tiles.fp8_activations
    return {(kind, "up", tiles.up), (kind, "down", tiles.down)}


def races_of(
    platform: Platform, record: LayerRecord, subjects: Sequence[Subject], plan: Plan, serving: Serving
) -> list[Race]:
    """Make one race for each range. The tiles that upstream has tuned for it join the candidates."""
    races = []
    for first, span in plan.ranges():
        sizes = platform.trial_sizes(first, span.last, serving.most_tokens)
        tuned = subjects[0].rival.tuned_tiles(record, sizes[-1])
        theirs = None
        if tuned and span.kernels[0].backend == TRITON.name:
            theirs = TRITON.suggested(record.work, platform.profile, sizes[-1], tuned)
        if theirs and all(theirs.tiles != kernel.tiles for kernel in span.kernels):
            theirs = with_fusion(replace(span, kernels=(theirs,)), record, platform.profile).kernels[0]
            span = replace(span, kernels=(*span.kernels, theirs))
        races.append(Race(platform, record, subjects, span, sizes))
    return races


def run_races(races: list[Race], serving: Serving) -> list[Span]:
    """Run all the races of one record."""
    first = races[0]
    subject = first.subjects[0]
    with torch.no_grad(), first.platform.trying(), subject.rival.undisturbed():
        if not (serving.timed and first.record.offloaded):
            return _run(races, serving)
        # Copies would hide the kernels' times, so they race on the card. The winners then try the pool.
        assert subject.source.cached_layer is not None
        staged = subject.source.cached_layer.staged()
        on_card = [replace(subject, source=Tables(staged, subject.source.selection_bias()))]
        resident = replace(first.record, offloaded=False)
        won = _run([replace(race, record=resident, subjects=on_card) for race in races], serving)
        return [
            replace(race, span=span).run(clock=None) if span.kernels else span
            for race, span in zip(races, won, strict=True)
        ]


def _run(races: list[Race], serving: Serving) -> list[Span]:
    first = races[0]
    entrants = [
        (kernel, race.sizes[0])
        for race in races
        for kernel in (race.span.kernels if serving.timed else race.span.kernels[:1])
    ]
    _compile_ahead(first.platform, first.record, first.subjects[0], entrants)
    return [race.run(serving.clock(first.platform.device, race.sizes[-1])) for race in races]


def _compiles(backend: str | None, platform: Platform) -> bool:
    """Whether a kernel is compiled on its first launch, so that start-up must launch each once."""
    return backend == TRITON.name and not platform.profile.interpreted


def _compile_ahead(
    platform: Platform, record: LayerRecord, subject: Subject, kernels: list[tuple[KernelConfig, int]]
) -> None:
    """Compile these kernels side by side, each for its token count. A launch would compile one at a time."""
    if record.offloaded or not _compiles(kernels[0][0].backend, platform):
        return
    experts = subject.source.experts()
    block = subject.surroundings.block()
    work = Work.of(experts, record.shape.top_k, DTYPES[record.shape.dtype])
    arrivals = new_arrivals(platform.device)

    def bound(kernel: KernelConfig) -> "BoundExperts | BoundBlock":
        if kernel.fused and block is not None and record.routing is not None:
            return TRITON.prepare_block(
                experts, block, record.routing, arrivals, work, platform.profile, kernel
            )
        return TRITON.prepare(experts, work, platform.profile, kernel)

    TRITON.compile((bound(kernel), tokens) for kernel, tokens in kernels)
