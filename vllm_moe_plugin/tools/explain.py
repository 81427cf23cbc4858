import argparse
import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .. import settings
from ..ops.backends.base import KernelConfig, Tile, VendorBackend
from ..ops.backends.plan import Plan
from ..ops.backends.prepared import BACKENDS
from ..plan.plan import plan
from ..plan.record import LayerRecord
from ..runners import Platform, platform_named, platform_on
from ..settings import printable
from .layers import Model
from .machine import this_device
from .memory import memory_lines, memory_of, path_for, serve_command
from .output import print_json, print_table
from .question import Layer

TOKENS = (1, 16, 64, 512, 4096)


def run(options: argparse.Namespace) -> int:
    platform = platform_named(options.device) if options.device else platform_on(this_device())
    card_bytes, model = (options.memory or 0) << 30 or platform.card_bytes, Model(options.model, options)
    built = model.built(platform, options.format, card_bytes)
    memory = memory_of(built, card_bytes, model.tp * model.dp, platform)
    layers = [
        {"count": count, **_explain(layer, platform, options.tokens or TOKENS, path_for(memory))}
        for layer, count in Counter(built.layers).items()
    ]
    report: dict[str, Any] = {
        "model": options.model,
        "device": platform.profile.name,
        "needs": platform.needs,
        "layers": layers,
        "memory": memory,
        "command": serve_command(model, built, platform),
    }
    if options.json:
        print_json(report)
        return 0
    for layer in layers:
        facts = [(key, value) for key, value in layer.items() if isinstance(value, str) and value]
        facts += [("needs", report["needs"])] if report["needs"] else []
        what = f"{layer['count']} MoE layers" if model.source else "one layer of this shape"
        print_table(f"{options.model} on {report['device']}: {what}", ("", ""), facts)
        if layer["kernels"]:
            header = ("tokens", "kernel", "first GEMM", "second GEMM", "tiles from", "also raced")
            print_table(
                "Tiles are BLOCK_M x BLOCK_N x BLOCK_K, warps, stages.",
                header,
                map(_kernel_row, layer["kernels"]),
            )
    if memory:
        print_table("Memory", ("", ""), memory_lines(memory, built))
    elif model.source:
        way_out = "drop --format" if options.format else "pass --memory"
        print(f"Memory is not worked out, since a size is unknown; {way_out}.")
    if report["command"]:
        print(printable(report["command"]))
    return 0


def _explain(layer: Layer, platform: Platform, token_counts: Sequence[int], path: str) -> dict[str, Any]:
    if settings.backend() == "off":
        layer = Layer(None, f"{settings.BACKEND} is off")
    if (record := layer.record) is None:
        return {"path": "refused" if layer.refused else "left to vLLM", "reason": layer.reason, "kernels": []}
    decision = plan(record, platform.profile, platform.choose_backend(settings.backend()))
    shape = record.shape
    if decision.backend is None:
        return {"path": "left to vLLM", "reason": decision.spans[0].reason, "kernels": []}
    extras = {
        "shared experts": layer.shared_experts,
        f"output scale {layer.output_scale:g}": layer.output_scale != 1,
    }
    rival = platform.default_winner(record)
    encoding = f" ({shape.fp8_encoding.removeprefix('torch.float8_')})" if shape.fp8_encoding else ""
    return {
        "path": path,
        "backend": decision.backend,
        "router": router_text(record),
        "experts": f"{shape.experts} on this rank, hidden size {shape.hidden}, width {shape.width}, "
        f"{record.work.activation.name}",
        "format": f"{shape.formats}{encoding} weights, {shape.dtype} activations",
        "activations": _activations_text(layer, decision),
        "by vLLM": _listed(extras),
        "rival": f"{rival}, which keeps any range that the plugin does not win" if rival else "",
        "cost": backend.cost(decision.spans[-1].kernels[0], record.work)
        if isinstance(backend := BACKENDS[decision.backend], VendorBackend)
        else "",
        "record": record_json(record),
        "kernels": [kernel_json(decision, tokens) for tokens in token_counts],
    }


def _activations_text(layer: Layer, decision: Plan) -> str:
    wider = [span for span in decision.spans if not span.kernels[0].activation_quant]
    if not (layer.rounds_to and layer.record and wider):
        return ""
    when = "" if len(wider) == len(decision.spans) else f" up to {wider[-1].last} tokens"
    return (
        f"the checkpoint rounds them to {layer.rounds_to}; the plugin keeps {layer.record.shape.dtype}{when}"
    )


def kernel_json(decision: Plan, tokens: int) -> dict[str, Any]:
    kernel, *others = decision.at(tokens).kernels
    return {"tokens": tokens, **_config_json(kernel), "candidates": list(map(_config_json, others))}


def _config_json(kernel: KernelConfig) -> dict[str, Any]:
    if kernel.tiles is None:
        return {"kernel": str(kernel)}
    tiles = {"up": dataclasses.asdict(kernel.tiles.up), "down": dataclasses.asdict(kernel.tiles.down)}
    return {"kernel": str(kernel), "form": kernel.form, **tiles, "source": kernel.source}


def router_text(record: LayerRecord) -> str:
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


def record_json(record: LayerRecord) -> dict[str, Any]:
    fields = dataclasses.asdict(record)
    return (
        fields.pop("work")
        | fields
        | {
            "activation": record.work.activation._asdict(),
            "shared": record.shared and record.shared._asdict(),
        }
    )


def _kernel_row(kernel: dict[str, Any]) -> list[object]:
    tiles = [Tile(**kernel[name]) if name in kernel else "" for name in ("up", "down")]
    forms = Counter(each.get("form", each["kernel"]) for each in kernel["candidates"])
    others = ", ".join(f"{count} {form}" for form, count in forms.items())
    return [kernel["tokens"], kernel["kernel"], *tiles, kernel.get("source"), others]
