"""The `vllm serve` line for an answer."""

import json
import shlex

from ... import settings
from ..layers import Model
from ..question import DTYPES, ServingOptions
from .card import AskedCard
from .fit import Fit


def serve_command(model: Model, card: AskedCard, serving: ServingOptions, fit: Fit) -> str | None:
    """Return the command that serves the model, or None if nothing would."""
    if not (model.source and fit.serves):
        return None
    words = [*_environment(model, card, fit), "vllm", "serve", model.name.removesuffix("/config.json")]
    if card.is_in_a_desktop:  # vLLM would listen on every address, and ask for no key
        words += ["--host", "127.0.0.1"]
    if card.platform.needs.startswith("--"):
        words += card.platform.needs.split()
    words += _model_flags(model, fit)
    serving = serving._replace(max_model_len=fit.context or serving.max_model_len)
    for name, value in serving.given().items():
        words += [f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join([*words, *fit.parser_flags])


def _environment(model: Model, card: AskedCard, fit: Fit) -> list[str]:
    resident = fit.offloading.setting if fit.offloading else settings.resident()
    wanted = {
        card.platform.needs: "=" in card.platform.needs,
        f"{settings.BACKEND}={settings.backend()}": settings.backend() != "auto",
        f"{settings.RESIDENT}={resident}": resident != 1,
        f"{settings.MISSES}=cpu": resident != 1 and settings.misses() == "cpu",
        f"{settings.REENCODE}=fp8": settings.reencodes(),
        "QUANT_CONFIG=maxabs_quant.json": model.options.inc,
        "VLLM_ROCM_USE_AITER=1": model.options.aiter,
    }
    return [setting for setting, is_wanted in wanted.items() if is_wanted]


def _model_flags(model: Model, fit: Fit) -> list[str]:
    """Return vLLM's flags for the options that `explain` spells in its own way."""
    options = model.options
    wanted = {
        f"--tensor-parallel-size {model.tp}": model.tp > 1,
        f"--data-parallel-size {model.dp}": model.dp > 1,
        "--enable-expert-parallel": options.ep > 1,
        f"--dtype {DTYPES.get(options.dtype)}": options.dtype,
        "--language-model-only": fit.text_only,
        f"--enable-eplb --eplb-config.num_redundant_experts {options.eplb}": options.eplb is not None,
        "--quantization inc": options.inc and not fit.layers[0].rounds_to,
        "--enable-lora": options.lora,
        "--trust-remote-code": options.trust_remote_code,
    }
    return [word for flags, is_wanted in wanted.items() if is_wanted for word in flags.split()]
