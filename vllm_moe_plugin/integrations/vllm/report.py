"""What a worker logs once its layers are adopted."""

from collections import Counter

from ...plan.plan import Plan, range_name
from ...settings import logger


def report(plans: list[Plan], backend: str, device: str, seconds: float | None) -> list[str]:
    """`seconds` is what the guard took, or None if every verdict was cached."""
    taken = Counter({backend: 0})
    taken.update(filter(None, (decision.backend for decision in plans)))
    lines = [f"moe plugin: {count}/{len(plans)} layers on {name} ({device})" for name, count in taken.items()]
    for line in lines:
        logger.info(line)
    left = Counter((part, span.reason, span.wrong) for each in plans for part, span in each.objections())
    for (part, reason, wrong), count in left.items():
        lines.append(f"moe plugin: {count}/{len(plans)} layers left to vLLM{part and ' at '}{part}: {reason}")
        (logger.warning if wrong else logger.info)(lines[-1])
    when = "cached" if seconds is None else f"the guard took {seconds:.0f} s"
    for won, count in Counter(filter(None, map(_won, plans))).items():
        lines.append(f"moe plugin: {count}/{len(plans)} layers timed beside vLLM ({when}): {won}")
        logger.info(lines[-1])
    return lines


def _won(plan: Plan) -> str:
    return "; ".join(
        f"{range_name(first, span.last) or 'all'} {span.our_us[0]:.0f} µs against {span.upstream_us:.0f}"
        + (f" ({span.kernels[0].form})" if span.kernels[0].form else "")
        for first, span in plan.ranges()
        if span.kernels and span.upstream_us
    )
