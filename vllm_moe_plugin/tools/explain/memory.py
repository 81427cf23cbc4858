"""The report's account of memory, and of the speed that offloading would have."""

from typing import TypedDict

from ... import settings
from ...ops.backends.triton.cards import AMD_TARGETS, card_for
from ...plan.memory import gib, likely_hit_rates
from .card import AskedCard
from .fit import Fit, FitKind


class Memory(TypedDict):
    """This accounts for one rank's memory, under the keys of the JSON report."""

    needed_bytes: int
    card_bytes: int
    usable_bytes: int
    expert_bytes: int
    other_weight_bytes: int
    draft_bytes: int
    working_bytes: int
    context_tokens: int
    longest_context: int
    fits: bool
    resident_share: float
    host_bytes: int  # for all ranks
    whole_layers: int
    modelled_tokens_per_second: list[dict[str, float]]


def memory_of(fit: Fit, card: AskedCard, ranks: int) -> Memory | None:
    """Return the account, or None if a size is not known."""
    budget = fit.budget
    if budget is None:
        return None
    served = fit.offloading.budget if fit.offloading else budget
    resident_share = fit.offloading.share if fit.offloading else float(fit.outcome is FitKind.WHOLE)
    return Memory(
        needed_bytes=budget.experts + budget.all_but_experts,
        card_bytes=card.memory,
        usable_bytes=budget.card,
        expert_bytes=budget.experts,
        other_weight_bytes=budget.other_weights,
        draft_bytes=budget.draft,
        working_bytes=budget.working,
        context_tokens=fit.context,
        longest_context=fit.longest_context,
        fits=budget.fits,
        resident_share=resident_share,
        host_bytes=served.pooled * ranks,
        whole_layers=served.whole,
        modelled_tokens_per_second=_modelled_speeds(fit, card),
    )


def _modelled_speeds(fit: Fit, card: AskedCard) -> list[dict[str, float]]:
    """Model the speed at each hit rate that the pool could reach. The model is of an AMD card on PCIe."""
    records = [layer.record for layer in fit.layers if layer.record]
    target = card.platform.profile.name
    if not (fit.offloading and records) or target not in AMD_TARGETS or card.shares_memory:
        return []
    shape = records[0].shape
    used = shape.top_k / shape.id_count
    bandwidth = 1e12 * card_for(target).terabytes_per_second
    return [
        {"hit_rate": rate, **fit.offloading.budget.tokens_per_second(rate, used, shape.top_k, bandwidth)}
        for rate in likely_hit_rates(fit.offloading.share)
    ]


def memory_rows(memory: Memory, fit: Fit, card: AskedCard) -> list[tuple[str, str]]:
    """Return the account in words, as a table's rows."""
    assert fit.budget is not None
    rows = [("each rank needs", f"about {gib(memory['needed_bytes'])}: {fit.budget.needs}")]
    has = f"{gib(card.memory)}, of which vLLM may use {gib(memory['usable_bytes'])}"
    if card.shares_memory:
        rows.append(("shared with the CPU", f"{has}, if the driver lets the GPU address it all"))
    else:
        rows.append(("the card has", has))
    if fit.text_only:
        rows.append(("not counted", "its vision or audio towers, which its config alone cannot build"))
    if fit.longest_context and fit.outcome is not FitKind.WHOLE:
        rows.append(("it fits whole", f"with --max-model-len {fit.longest_context}"))
    if memory["whole_layers"]:
        layers = f"{memory['whole_layers']} of {len(fit.layers)} layers"
        rows.append(("on the card alone", f"{layers}, with no copy on the host"))
    for speed in memory["modelled_tokens_per_second"]:
        copying = f"{speed['copy']:.0f} tokens a second over PCIe 4"
        computing = f"{speed['cpu']:.0f} with {settings.MISSES}=cpu"
        rows.append((f"modelled, at {speed['hit_rate']:.0%} hits", f"{copying}, or {computing}"))
    return rows
