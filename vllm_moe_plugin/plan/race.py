"""One range of token counts: check each candidate, hear upstream's witness, and time whole blocks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..ops.backends.base import DECODE_TOKENS, KernelConfig, Tiles
from ..ops.backends.plan import Span
from ..ops.measure.contest import Clock, Entrant, Fault, Standings, contest
from ..ops.measure.timing import Timed, cold_turns
from ..settings import logger
from .platform import Platform
from .record import LayerRecord
from .subject import Batch, Subject
from .trial import NoReference, Trial

DECODE_TURNS = 4  # at least, since a few tokens' time depends on how they happen to be routed
WITNESSED_TOKENS = 16  # at least, so that the median row is a typical one
# How far upstream's median row may lie from the reference, by what it rounds the activations to.
WITNESS_LIMITS = {"": 0.04, "FP8": 0.1, "int8": 0.1, "FP4": 0.4}
Ours = Entrant[KernelConfig]
UPSTREAM = KernelConfig("upstream")


@dataclass
class Race:
    """The race for one range. The first of `subjects` is checked; all take turns while it is timed."""

    platform: Platform
    record: LayerRecord
    subjects: Sequence[Subject]  # layers that have this record
    span: Span
    sizes: list[int]  # the token counts that stand for the range
    _entrants: dict[KernelConfig, Ours] = field(default_factory=dict, init=False)
    _trials: dict[tuple[KernelConfig, int], Trial] = field(default_factory=dict, init=False)

    def run(self, clock: Clock | None) -> Span:
        """Return the range with its right kernels, fastest first, or with the reason to leave it."""
        try:
            return self._run(clock)
        finally:  # they hold scratch memory and batches on the card
            self._entrants.clear()
            self._trials.clear()
            vars(self).pop("_batches", None)

    def _run(self, clock: Clock | None) -> Span:
        entrants = [self._entrant(kernel) for kernel in self.span.kernels]
        first = contest(entrants, clock)
        if not first.ranked:
            return max(map(self._left_for, first.faults.values()), key=lambda span: span.severity)
        for fault in first.faults.values():
            logger.warning("moe plugin: one candidate is dropped: %s", self._reason(fault))

        upstream = self._upstream(first.ranked[0].subject)
        if upstream and upstream.fault and upstream.fault.error is None:
            return self._left(upstream.fault.reason, disputed=True)
        if not self.platform.custody.may_time_upstream(self.subjects[0].source):
            upstream = None
        final = first
        if clock is not None and not first.not_timed:
            rivals = [upstream] if upstream else []
            final = contest([*self._finalists(first, clock), *rivals], clock)
        may_differ = any(fault.may_pass for fault in (*first.faults.values(), *final.faults.values()))
        verdict = self._verdict(final, upstream if clock else None)
        return replace(verdict, unsettled=verdict.unsettled or may_differ)

    def _verdict(self, standings: Standings[KernelConfig], upstream: Ours | None) -> Span:
        ours = [entrant for entrant in standings.ranked if not entrant.is_rival]
        if not ours:
            return self._left_for(next(iter(standings.faults.values())))
        failure = standings.not_timed or (standings.faults.get(upstream) if upstream else None)
        if failure is not None:
            default_winner = self.platform.default_winner(self.record)
            if default_winner:
                return self._left(f"{default_winner} keeps what cannot be timed ({failure.reason})")
            logger.info("moe plugin: not timed beside vLLM (%s)", failure.reason)
        if not standings.timings:
            return replace(self.span, kernels=(ours[0].subject,), unsettled=failure is not None)

        times = {entrant: timing.median_us for entrant, timing in standings.timings.items()}
        span = replace(
            self.span,
            kernels=tuple(entrant.subject for entrant in ours),
            our_us=tuple(times[entrant] for entrant in ours),
            upstream_us=times.get(upstream) if upstream else None,
        )
        winner = standings.ranked[0]
        if not winner.is_rival:
            return span
        ratio = span.our_us[0] / times[winner]
        reason = f"the plugin takes {ratio:.2f} times as long at {self.sizes[-1]} tokens"
        return replace(span, kernels=(), reason=reason, by_choice=True)

    def _finalists(self, first: Standings[KernelConfig], clock: Clock) -> list[Ours]:
        """Add the best pairing of the two GEMMs' tiles to the first round's entrants, fused and not."""
        best = self._best_pair(first.ranked, clock)
        finalists = [best, *first.ranked]
        if best.subject.fused:  # vLLM's second stream may hide the shared expert better than fusing does
            finalists.append(self._entrant(replace(best.subject, fused=False)))
        return list(dict.fromkeys(finalists))

    def _best_pair(self, ranked: list[Ours], clock: Clock) -> Ours:
        """Choose each GEMM's tile apart, beside the leader's other tile. No new kernel is compiled."""
        leader = ranked[0].subject
        if leader.tiles is None or len(ranked) == 1:
            return ranked[0]
        lead = leader.tiles
        # The two GEMMs must agree on how the rows between them are stored.
        alike = {
            each.subject.tiles: each
            for each in ranked
            if each.subject.tiles is not None
            and each.subject.tiles.fp8_activations == lead.fp8_activations
            and each.subject.fused == leader.fused
        }

        def paired(tiles: Tiles) -> Ours:
            kernel = replace(leader, tiles=tiles, form=tiles.form, source="the best of each GEMM")
            return alike.get(tiles) or self._entrant(kernel)

        def fastest(pairs: list[Tiles]) -> Tiles:
            # Only the pair that is chosen is checked, which spares the reference's time.
            unchecked = [Entrant(tiles, lambda: "", paired(tiles).calls) for tiles in dict.fromkeys(pairs)]
            winners = contest(unchecked, clock).ranked
            return winners[0].subject if winners else lead

        up = fastest([replace(lead, up=tiles.up) for tiles in alike]).up
        down = fastest([replace(lead, down=tiles.down) for tiles in alike]).down
        pair = paired(replace(lead, up=up, down=down))
        return ranked[0] if pair.fault else pair

    def _trial(self, kernel: KernelConfig, layer: int = 0) -> Trial:
        if (kernel, layer) not in self._trials:
            self._trials[kernel, layer] = Trial(self.platform, self.record, self.subjects[layer], kernel)
        return self._trials[kernel, layer]

    def _entrant(self, kernel: KernelConfig) -> Ours:
        def check() -> str:
            trial = self._trial(kernel)
            faults = (trial.check(trial.batch(tokens)).fault for tokens in self.sizes)
            return next(filter(None, faults), "")

        def calls() -> list[Timed]:
            return self._in_turn(lambda layer: self._trial(kernel, layer).run_whole_block)

        return self._entrants.setdefault(kernel, Entrant(kernel, check, calls))

    def _upstream(self, right_kernel: KernelConfig) -> Ours | None:
        """Return upstream as an entrant, unless it cannot be tried or is known to be wrong here.

        Our reference comes from our own reading of the layer, so only upstream can show a misread option.
        """
        subject = self.subjects[0]
        rival = subject.rival
        if not rival.is_fallback or not self.platform.custody.may_try_upstream(subject.source):
            return None

        @functools.cache
        def routed(layer: int) -> Callable[[Batch], torch.Tensor]:
            return self.platform.as_served(self.subjects[layer].rival.run, whole=False)

        def whole_block(layer: int, batch: Batch) -> torch.Tensor:
            def inner(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
                return routed(layer)(Batch(x, logits, batch.choice))

            return self.subjects[layer].surroundings.around(inner, batch.x, batch.logits, fused=False)

        def check() -> str:
            trial = self._trial(right_kernel)
            batches = [
                rival.as_it_routes(trial.batch(max(tokens, WITNESSED_TOKENS))) for tokens in self.sizes
            ]
            limit = self.record.work.activation.limit
            if limit:  # usual tokens would not show that a clamp is dropped
                batches.append(batches[0]._replace(x=batches[0].x * 2 * limit))
            with self.platform.custody.as_upstream_reads(subject.source):
                results = [routed(0)(batch) for batch in batches]
            error = max(map(trial.typical_error, results, batches))
            if error <= WITNESS_LIMITS[rival.rounding() or ("FP8" if self.record.work.converted else "")]:
                return ""
            return (
                f"vLLM's result differs from the plugin's by {error:.2g}, so the plugin may have misread it"
            )

        def calls() -> list[Timed]:
            return self._in_turn(lambda layer: functools.partial(whole_block, layer))

        return Entrant(UPSTREAM, check, calls, is_rival=True)

    def _in_turn(self, run_on: Callable[[int], Callable[[Batch], torch.Tensor]]) -> list[Timed]:
        """List the calls to time. Each takes a new batch and the next layer, so its weights are cold."""
        layers = len(self.subjects) if self.platform.caches_weights else 1
        return [functools.partial(run_on(turn % layers), batch) for turn, batch in enumerate(self._batches)]

    @functools.cached_property
    def _batches(self) -> list[Batch]:
        tokens = self.sizes[-1]
        shape = self.record.shape
        turns = DECODE_TURNS if tokens <= DECODE_TOKENS else 1
        if self.platform.caches_weights:
            turns = max(turns, cold_turns(shape.expert_bytes * shape.experts_hit(tokens)))
        trial = self._trial(self.span.kernels[0])
        return [trial.batch(tokens) for _ in range(turns)]

    def _reason(self, fault: Fault) -> str:
        if fault.error is None:
            return fault.reason
        if isinstance(fault.error, NoReference):
            return str(fault.error)
        return f"the plugin's kernels fail at {self.sizes[-1]} tokens ({fault.reason})"

    def _left_for(self, fault: Fault) -> Span:
        if isinstance(fault.error, NoReference):
            return self._left(self._reason(fault))
        return self._left(
            self._reason(fault),
            wrong=fault.error is None,
            no_fallback=self._has_no_fallback(),
            unsettled=fault.may_pass,
        )

    def _left(self, reason: str, **why: bool) -> Span:
        return replace(self.span, kernels=(), reason=reason, **why)  # type: ignore[arg-type]

    def _has_no_fallback(self) -> bool:
        subject = self.subjects[0]
        if subject.rival.known_fault:
            return True
        if not self.platform.custody.may_try_upstream(subject.source):
            return False
        batch = self._trial(KernelConfig("reference")).batch(self.sizes[-1])
        return not subject.rival.can_run(batch)
