"""Whether a model fits a card, as far as its config tells."""

from collections import Counter
from typing import Any

from .. import settings
from ..plan.memory import GIB, USABLE, Budget, gib
from ..runners import Runner
from .layers import Layer

WORKING_BYTES = 4 * GIB  # a short context's KV cache, activations and graphs


def memory_of(
    layers: Counter[Layer], other_weights: int, runner: Runner, ranks: int
) -> dict[str, Any] | None:
    """For each rank. None if the card's size or some layer's is unknown."""
    if not (runner.card_bytes and other_weights and all(layer.record for layer in layers)):
        return None
    sizes = [
        int(layer.record.shape.expert_bytes * layer.record.shape.experts)
        for layer in layers.elements()
        if layer.record
    ]
    budget = Budget(
        int(USABLE * runner.card_bytes), other_weights // ranks, WORKING_BYTES, sum(sizes), max(sizes)
    )
    return {
        "needed_bytes": budget.experts + budget.other_weights + budget.working,
        "card_bytes": runner.card_bytes,
        "usable_bytes": budget.card,
        "expert_bytes": budget.experts,
        "other_weight_bytes": budget.other_weights,
        "working_bytes": budget.working,
        "fits": budget.fits,
        "resident_share": 1.0 if budget.fits else budget.share * runner.offloads,
        "host_bytes": budget.experts * ranks,
    }


def path_for(memory: dict[str, Any] | None) -> str:
    asked = settings.resident()
    if memory and (asked == 1 or asked == "auto") and memory["fits"]:
        return "fast path"
    if memory and not 0 < memory["resident_share"] >= (0 if isinstance(asked, str) else asked):
        return "does not fit"
    return "fast path" if asked == 1 or (asked == "auto" and not memory) else "fast path, offloaded"


def memory_lines(memory: dict[str, Any], runner: Runner) -> list[tuple[str, str]]:
    size = {
        name.removesuffix("_bytes"): gib(value) for name, value in memory.items() if name.endswith("_bytes")
    }
    lines = [
        (
            "each rank needs",
            f"about {size['needed']}: {size['expert']} of experts, "
            f"{size['other_weight']} of other weights, and {size['working']} for a short context",
        ),
        ("the card has", f"{size['card']}, of which vLLM uses {size['usable']}"),
    ]
    if memory["fits"]:
        return lines
    if memory["resident_share"]:
        return [
            *lines,
            (
                "to serve it",
                f"set {settings.RESIDENT}=auto: about {memory['resident_share']:.1%} of the experts fit, "
                f"and all take {size['host']} of host memory",
            ),
        ]
    why = (
        f"no share of the experts fits beside the rest, and they would take {size['host']} of host memory"
        if runner.offloads
        else "this device cannot offload"
    )
    return [
        *lines,
        ("to serve it", f"use more ranks or a smaller format; {settings.RESIDENT} cannot help: {why}"),
    ]
