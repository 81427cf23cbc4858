"""Whether a model fits a card, and the command that serves it."""

import shlex
from typing import Any

from .. import settings
from ..ops.backends.triton.cards import AMD_TARGETS, card_for
from ..plan.memory import gib
from ..plan.platform import Platform
from .layers import Model
from .question import DTYPES, Built


def memory_of(built: Built, card_bytes: int, ranks: int, platform: Platform) -> dict[str, Any] | None:
    """For each rank."""
    if (budget := built.budget) is None:
        return None
    share = min(1.0, built.offloaded.share) if built.offloaded else 0.0
    return {
        "needed_bytes": budget.experts + budget.other_weights + budget.working,
        "card_bytes": card_bytes,
        "usable_bytes": budget.card,
        "expert_bytes": budget.experts,
        "other_weight_bytes": budget.other_weights,
        "working_bytes": budget.working,
        "context_tokens": built.context,
        "longest_context": built.longest_context,
        "fits": budget.fits,
        "resident_share": 1.0 if budget.fits else share,
        "host_bytes": (built.offloaded or budget).pooled * ranks,
        "whole_layers": built.offloaded.whole if built.offloaded else 0,
        "modelled_tokens_per_second": _modelled(built, share, platform),
    }


def _modelled(built: Built, share: float, platform: Platform) -> list[dict[str, float]]:
    """If routes were even, the hit rate would be the share. Real ones do better."""
    record = next(filter(None, (layer.record for layer in built.layers)), None)
    if not (built.offloaded and record and platform.profile.arch in AMD_TARGETS):
        return []
    speed, shape = 1e12 * card_for(platform.profile.arch).terabytes_per_second, record.shape
    layer = shape.top_k / shape.id_count, shape.top_k, speed
    rates = [share, *(rate for rate in (0.6, 0.8) if rate > share)]
    return [{"hit_rate": rate, **built.offloaded.tokens_per_second(rate, *layer)} for rate in rates]


def path_for(memory: dict[str, Any] | None) -> str:
    asked = settings.resident()
    if asked in (1, "auto") and (memory is None or memory["fits"]):
        return "fast path"
    if memory and not 0 < memory["resident_share"] >= (0 if isinstance(asked, str) else asked):
        return "does not fit"
    return "fast path, offloaded"


def memory_lines(memory: dict[str, Any], built: Built) -> list[tuple[str, str]]:
    size = {
        name.removesuffix("_bytes"): gib(value) for name, value in memory.items() if name.endswith("_bytes")
    }
    lines = [
        (
            "each rank needs",
            f"about {size['needed']}: {size['expert']} of experts, {size['other_weight']} of other weights, "
            f"and {size['working']} to run a context of {built.context:,} tokens",
        ),
        ("the card has", f"{size['card']}, of which vLLM uses {size['usable']}"),
    ]
    if built.text_only:
        lines.append(
            ("not counted", "its vision or audio towers, which cannot be built from the config alone")
        )
    if built.longest_context:
        lines.append(("it fits whole", f"with up to {built.longest_context:,} tokens of context"))
    if built.offloaded:
        pool = f"about {min(1, built.offloaded.share):.1%} of the pooled experts fit"
        lines.append(("offloaded", f"{pool}, and all take {size['host']} of host memory"))
        if whole := built.offloaded.whole:
            lines.append(
                ("on the card alone", f"{whole} more layers, of {len(built.layers)}, with no host copy")
            )
        lines += [
            (
                f"modelled, at {each['hit_rate']:.0%} hits",
                f"{each['copy']:.0f} tokens a second over PCIe 4, "
                f"or {each['cpu']:.0f} with {settings.MISSES}=cpu",
            )
            for each in memory["modelled_tokens_per_second"]
        ]
    elif not memory["fits"]:
        way_out = f"use more ranks or a smaller format; {settings.RESIDENT} cannot help"
        lines.append(("to serve it", f"{way_out}: {built.not_offloaded}"))
    return lines


def serve_command(model: Model, built: Built, platform: Platform) -> str | None:
    """None if nothing would serve it."""
    options, fits = model.options, built.budget is None or built.budget.fits
    if not model.source or not (fits or built.offloaded) or any(layer.refused for layer in built.layers):
        return None
    share = settings.resident()
    if built.offloaded and not (isinstance(share, float) and share < 1 and share <= built.offloaded.share):
        share = "auto"
    words = {
        platform.needs: "=" in platform.needs,
        f"{settings.BACKEND}={settings.backend()}": settings.backend() != "auto",
        f"{settings.RESIDENT}={share}": share != 1,
        f"{settings.MISSES}=cpu": share != 1 and settings.misses() == "cpu",
        f"{settings.REENCODE}=fp8": settings.reencodes(),
        "QUANT_CONFIG=maxabs_quant.json": options.inc,
        "VLLM_ROCM_USE_AITER=1": options.aiter,
        f"vllm serve {shlex.quote(model.name.removesuffix('/config.json'))}": True,
        "--plugins moe": "--plugins" in platform.needs,
        f"--tensor-parallel-size {model.tp}": model.tp > 1,
        f"--data-parallel-size {model.dp}": model.dp > 1,
        "--enable-expert-parallel": options.ep > 1,
        f"--max-model-len {built.context or options.max_model_len}": built.context or options.max_model_len,
        f"--dtype {DTYPES.get(options.dtype)}": options.dtype,
        "--language-model-only": built.text_only,
        f"--enable-eplb --eplb-config.num_redundant_experts {options.eplb}": options.eplb is not None,
        "--quantization inc": options.inc and not built.layers[0].rounds_to,
        "--enable-lora": options.lora,
        "--trust-remote-code": options.trust_remote_code,
    }
    return " ".join(word for word, wanted in words.items() if wanted)
