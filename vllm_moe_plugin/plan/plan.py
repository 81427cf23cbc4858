"""Planning is a pure function of a layer's record and the device's profile."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..ops.backends.base import ANY_COUNT, DECODE_TOKENS, AnyProfile
from ..ops.backends.plan import Plan, Span
from ..ops.backends.prepared import BACKENDS
from ..ops.backends.triton import TRITON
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
    if record.block is None or span.kernels[0].backend != TRITON.name:
        return span
    fused = []
    unfused = []
    for index, kernel in enumerate(span.kernels):
        fuses = TRITON.can_fuse(record.work, record.block, profile, span.last, kernel)
        if fuses:
            fused.append(replace(kernel, fused=True))
        if index == 0 or not fuses:
            unfused.append(kernel)
    return replace(span, kernels=(*fused, *unfused))


def strictest(plans: Sequence[Plan]) -> Plan:
    """Return the first plan, less the token counts that any other leaves to upstream."""
    spans = []
    for last in sorted({span.last for each in plans for span in each.spans}):
        opinions = [each.at(last) for each in plans]
        left = [span for span in opinions if not span.kernels]
        span = max(left, key=lambda span: span.severity, default=opinions[0])
        spans.append(replace(span, last=last, unsettled=any(each.unsettled for each in opinions)))
    agreed = Plan(tuple(spans))
    if agreed.backend or all(span.upstream_us for span in spans):  # the times are worth keeping
        return agreed
    return Plan((replace(agreed.objection or Span(), last=ANY_COUNT),))


def objections(decision: Plan) -> Iterator[tuple[str, Span]]:
    """Yield the name of each stretch of token counts that is left to upstream, and its most severe span."""
    for is_ours, stretch in itertools.groupby(decision.ranges(), lambda each: bool(each[1].kernels)):
        firsts, spans = zip(*stretch, strict=True)
        if not is_ours:
            yield range_name(firsts[0], spans[-1].last), max(spans, key=lambda span: span.severity)


def range_name(first: int, last: int) -> str:
    """Name a range of token counts for the log. The range of all counts has no name."""
    named = {(1, ANY_COUNT): "", (1, DECODE_TOKENS): "decode", (DECODE_TOKENS + 1, ANY_COUNT): "prefill"}
    if (first, last) in named:
        return named[first, last]
    if last == ANY_COUNT:
        return f"{first} or more tokens"
    if first < last:
        return f"{first} to {last} tokens"
    return "1 token" if last == 1 else f"{last} tokens"


def token_range(first: int, last: int) -> str:
    """Name a range of token counts for a metric's label."""
    if last == ANY_COUNT:
        return f"{first}+"
    return str(first) if first == last else f"{first}-{last}"
