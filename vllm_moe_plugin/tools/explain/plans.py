"""What the plugin would do with a layer, as a part of a report. `check` shows some of it too."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ... import settings
from ...ops.backends.base import KernelConfig, VendorBackend
from ...ops.backends.plan import Plan
from ...ops.backends.prepared import backend_of
from ...plan.plan import plan
from ...plan.platform import Platform
from ...plan.record import LayerRecord
from ..question import Layer

Json = dict[str, object]
TILE_HEADER = ("tokens", "kernel", "first GEMM", "second GEMM", "tiles from", "also raced")


class LayerPlan(NamedTuple):
    """This describes one kind of layer. It has a record and a plan only if the plugin would run it."""

    facts: dict[str, str]  # some may be empty
    record: LayerRecord | None = None
    plan: Plan | None = None

    def as_json(self, token_counts: Sequence[int]) -> Json:
        if self.record is None or self.plan is None:
            return {**self.facts, "kernels": []}
        kernels = [kernel_json(self.plan, tokens) for tokens in token_counts]
        return {**self.facts, "record": record_json(self.record), "kernels": kernels}


def plan_of(layer: Layer, platform: Platform, path: str) -> LayerPlan:
    """Plan a layer as serving would. `path` is what to call it if the plugin runs it."""
    if settings.backend() == "off":
        layer = Layer(None, f"{settings.BACKEND} is off")
    record = layer.record
    if record is None:
        return LayerPlan({"path": "refused" if layer.refused else "left to vLLM", "reason": layer.reason})
    decision = plan(record, platform.profile, platform.choose_backend(settings.backend()))
    if decision.backend is None:
        return LayerPlan({"path": "left to vLLM", "reason": decision.spans[0].reason})

    shape = record.shape
    left_to_vllm = {
        "shared experts": layer.shared_experts,
        f"output scale {layer.output_scale:g}": layer.output_scale != 1,
    }
    rival = platform.default_winner(record)
    encoding = f" ({shape.fp8_encoding.removeprefix('torch.float8_')})" if shape.fp8_encoding else ""
    facts = {
        "path": path,
        "backend": decision.backend,
        "router": router_text(record),
        "experts": f"{shape.experts} on this rank, hidden size {shape.hidden}, width {shape.width}, "
        f"{record.work.activation.name}",
        "format": f"{shape.formats}{encoding} weights, {shape.dtype} activations",
        "activations": _activations_text(layer.rounds_to, shape.dtype, decision),
        "by vLLM": _listed(left_to_vllm),
        "rival": f"{rival}, which keeps any range that the plugin does not win" if rival else "",
        "cost": _cost_text(record, decision),
    }
    return LayerPlan(facts, record, decision)


def _cost_text(record: LayerRecord, decision: Plan) -> str:
    """Say what a vendor's op spends on the layer. Other back ends have no such account."""
    backend = backend_of(decision)
    if not isinstance(backend, VendorBackend):
        return ""
    return backend.cost(decision.spans[-1].kernels[0], record.work)


def _activations_text(rounds_to: str, dtype: str, decision: Plan) -> str:
    """Say where the plugin keeps activations wider than the checkpoint would."""
    wider = [span for span in decision.spans if not span.kernels[0].activation_quant]
    if not (rounds_to and wider):
        return ""
    when = "" if len(wider) == len(decision.spans) else f" up to {wider[-1].last} tokens"
    return f"the checkpoint rounds them to {rounds_to}; the plugin keeps {dtype}{when}"


def kernel_json(decision: Plan, tokens: int) -> Json:
    """Describe the kernel for a token count, and the others that would race it."""
    kernel, *others = decision.at(tokens).kernels
    return {"tokens": tokens, **_config_json(kernel), "candidates": list(map(_config_json, others))}


def _config_json(kernel: KernelConfig) -> Json:
    if kernel.tiles is None:
        return {"kernel": str(kernel)}
    tiles = {"up": dataclasses.asdict(kernel.tiles.up), "down": dataclasses.asdict(kernel.tiles.down)}
    return {"kernel": str(kernel), "form": kernel.form, **tiles, "source": kernel.source}


def tile_row(decision: Plan, tokens: int) -> list[object]:
    """Describe the kernel for a token count, and the others that race it, as a row under `TILE_HEADER`."""
    kernel, *others = decision.at(tokens).kernels
    forms = Counter(each.form if each.tiles else str(each) for each in others)
    raced = ", ".join(f"{count} {form}" for form, count in forms.items())
    if kernel.tiles is None:
        return [tokens, kernel, "", "", "", raced]
    return [tokens, kernel, kernel.tiles.up, kernel.tiles.down, kernel.source, raced]


def router_text(record: LayerRecord) -> str:
    """Say in a few words how a layer chooses its experts."""
    routing = record.routing
    if routing is None:
        return f"{record.foreign_router}, top-{record.shape.top_k}"
    return _listed(
        {
            f"{routing.scoring} top-{routing.top_k}": True,
            f"from {routing.top_groups} of {routing.num_groups} groups": routing.num_groups > 1,
            "selection bias": record.selection_bias,
            "renormalised": routing.renormalize,
            f"scale {routing.scale:g}": routing.scale != 1,
        }
    )


def _listed(parts: dict[str, bool]) -> str:
    return ", ".join(part for part, present in parts.items() if present)


def record_json(record: LayerRecord) -> Json:
    """Return a layer's record, with the fields of its `work` at the top level."""
    fields = dataclasses.asdict(record)
    work = fields.pop("work")
    shared = record.shared._asdict() if record.shared else None
    return work | fields | {"activation": record.work.activation._asdict(), "shared": shared}
