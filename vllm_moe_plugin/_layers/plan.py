"""Who computes a layer, and with what: a pure function of its record and the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .._settings import BACKEND, PluginError
from ..ops._hpu import choose_form
from ..ops._hpu.chip import CHIPS, Chip, chip_name, is_lazy
from ..ops._tiles.devices import Profile, profile_of
from ..ops._tiles.shape import DECODE_TOKENS, is_decode
from ..ops._tiles.store import tiles_for
from .record import LayerRecord, Parallelism

Device = Profile | Chip


@dataclass(frozen=True)
class Plan:
    backend: str | None = None  # None leaves the layer to upstream
    reason: str = ""  # for whatever is left to upstream
    decode: bool = True
    prefill: bool = True
    by_choice: bool = False  # left because upstream does it better, not because the plugin cannot
    wrong: bool = False  # left because the plugin's result was wrong
    hopeless: bool = False  # upstream cannot run it either


def strictest(plans: Sequence[Plan]) -> Plan:
    """The plugin keeps only the token counts that every plan gives it."""
    decode = all(each.backend and each.decode for each in plans)
    prefill = all(each.backend and each.prefill for each in plans)
    objections = [each for each in plans if each.reason]
    if not objections:
        return plans[0]
    gravest = max(objections, key=lambda each: (each.hopeless, each.wrong, not each.by_choice))
    backend = plans[0].backend if decode or prefill else None
    return replace(gravest, backend=backend, decode=decode, prefill=prefill)


def device_of(device: torch.device, setting: str = "auto") -> Device:
    return CHIPS[chip_name()] if device.type == "hpu" or setting == "hpu" else profile_of(device)


def name_of(device: Device) -> str:
    return device.name if isinstance(device, Chip) else "cpu" if device.interpreted else device.arch


def choose_backend(device: Device, setting: str) -> str:
    if isinstance(device, Chip):
        if setting == "triton":
            raise PluginError(
                f"{BACKEND} is triton, which does not run on {device.name}; use auto, hpu or torch"
            )
        return "hpu" if setting == "auto" else setting
    if setting == "hpu":
        raise PluginError(
            f"{BACKEND} is hpu, which does not run on {name_of(device)}; use auto, triton or torch"
        )
    if setting != "auto":
        return setting
    return "torch" if device.interpreted else "triton"


def plan_dispatch(parallelism: Parallelism) -> Plan | None:
    """Layers that move tokens between ranks are upstream's, whatever else is true of them."""
    if parallelism.data > 1:
        return Plan(
            reason=f"dp_size is {parallelism.data}, and dispatch between ranks is vLLM's", by_choice=True
        )
    if parallelism.sequence or parallelism.context > 1:
        kind = "sequence" if parallelism.sequence else "context"
        return Plan(reason=f"{kind} parallelism is on, and dispatch between ranks is vLLM's", by_choice=True)
    return None


def plan(record: LayerRecord, device: Device, setting: str = "auto") -> Plan:
    backend = choose_backend(device, setting)
    if (
        backend == "triton"
        and isinstance(device, Profile)
        and device.arch == "sm_75"
        and record.shape.dtype == "bf16"
    ):
        return Plan(reason="sm_75 has no bf16; pass --dtype float16")
    return Plan(backend)


def trial_sizes(place: torch.device, most_tokens: int = 4096) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Token counts for decode and for prefill: one of each form that the kernels take."""
    if place.type == "cpu":
        return (1, 24), (DECODE_TOKENS + 8,)
    most_tokens = max(most_tokens, DECODE_TOKENS + 1)
    return (1, 8, 48), tuple(sorted({min(512, most_tokens), min(4096, most_tokens)}))


def kernel_for(record: LayerRecord, device: Device, backend: str, tokens: int) -> dict[str, object]:
    """What a call with this many tokens launches, from the functions that the call itself uses."""
    if backend == "triton" and isinstance(device, Profile):
        tiles, source = tiles_for(record.shape, tokens, device)
        fp8 = not is_decode(tokens) and record.shape.multiplies_in_fp8(device)
        kernel = (
            "triton decode"
            if is_decode(tokens)
            else "triton prefill, FP8 activations"
            if fp8
            else "triton prefill"
        )
        return {"kernel": kernel, "up": tiles.up._asdict(), "down": tiles.down._asdict(), "source": source}
    if backend == "hpu" and isinstance(device, Chip):
        return {"kernel": f"hpu {_hpu_form(record, device, tokens, graph=True)}"}
    return {"kernel": backend}


def activation_scaling(record: LayerRecord, device: Device, backend: str, tokens: int, compiled: bool) -> str:
    """ "static" or "dynamic" where the call rounds its activations to FP8, else empty."""
    if backend == "hpu" and isinstance(device, Chip):
        form = _hpu_form(record, device, tokens, graph=compiled or is_lazy())
        return "" if "fp8" not in form else "static" if form.endswith("weights") else "dynamic"
    if backend != "triton" or isinstance(device, Chip) or is_decode(tokens):
        return ""
    return (
        "" if not record.shape.multiplies_in_fp8(device) else "static" if record.static_scales else "dynamic"
    )


def _hpu_form(record: LayerRecord, chip: Chip, tokens: int, graph: bool) -> str:
    return choose_form(
        record.shape,
        record.activation,
        tokens,
        chip,
        biased=record.expert_bias,
        weight_on_input=record.weight_on_input,
        static_scales=record.static_scales,
        graph=graph,
    )
