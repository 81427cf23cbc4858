"""Planning is a pure function of a layer's record and the device's profile."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..ops.backends.base import ANY_COUNT, DECODE_TOKENS, AnyProfile
from ..ops.backends.plan import Plan, Span
from ..ops.backends.prepared import BACKENDS
from ..ops.checks import Unsupported
from .record import LayerRecord


def plan(record: LayerRecord, profile: AnyProfile, backend: str) -> Plan:
    """List the back end's candidates for each range of token counts, or say why it has none."""
    try:
        unfused = Plan.of(BACKENDS[backend], record.work, profile)
    except Unsupported as error:
        return Plan.left(str(error))
    return replace(unfused, spans=tuple(with_fusion(span, record, profile) for span in unfused.spans))


def with_fusion(span: Span, record: LayerRecord, profile: AnyProfile) -> Span:
    """Fuse each candidate that can be. The default also stays as it is, should fusing prove wrong."""
    if record.block is None:
        return span
    backend = BACKENDS[span.kernels[0].backend]
    fused = []
    unfused = []
    for index, kernel in enumerate(span.kernels):
        fuses = backend.can_fuse(record.work, record.block, profile, span.last, kernel)
        if fuses:
            fused.append(replace(kernel, fused=True))
        if index == 0 or not fuses:
            unfused.append(kernel)
    return replace(span, kernels=(*fused, *unfused))


def strictest(plans: Sequence[Plan]) -> Plan:
    """The first plan, less the token counts that any other leaves to upstream."""
    spans = []
    for last in sorted({span.last for each in plans for span in each.spans}):
        objections = [span for each in plans if not (span := each.at(last)).kernels]
        span = max(objections, key=lambda s: s.severity, default=plans[0].at(last))
        spans.append(replace(span, last=last, unsettled=any(each.at(last).unsettled for each in plans)))
    agreed = Plan(tuple(spans))
    if agreed.backend or all(span.upstream_us for span in spans):  # the times are worth keeping
        return agreed
    return Plan((replace(agreed.objection or Span(), last=ANY_COUNT),))


def objections(decision: Plan) -> Iterator[tuple[str, Span]]:
    """For each stretch that is left to upstream: its name, and the most severe reason."""
    for ours, stretch in itertools.groupby(decision.ranges(), lambda each: bool(each[1].kernels)):
        firsts, spans = zip(*stretch, strict=True)
        if not ours:
            yield range_name(firsts[0], spans[-1].last), max(spans, key=lambda span: span.severity)


def range_name(first: int, last: int) -> str:
    """Empty for all token counts."""
    named = {(1, ANY_COUNT): "", (1, DECODE_TOKENS): "decode", (DECODE_TOKENS + 1, ANY_COUNT): "prefill"}
    end = "" if first == last else " or more" if last == ANY_COUNT else f" to {last}"
    return named.get((first, last), f"{first}{end} {'tokens' if last > 1 else 'token'}")


def token_range(first: int, last: int) -> str:
    """As a metric's label."""
    return f"{first}+" if last == ANY_COUNT else str(first) if first == last else f"{first}-{last}"
