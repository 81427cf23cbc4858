import argparse
import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .. import settings
from ..ops.backends.base import KernelConfig, Tile
from ..ops.backends.prepared import BACKENDS
from ..ops.measure.samples import MODELS
from ..plan.plan import Plan, plan, plan_dispatch
from ..plan.record import LayerRecord, Parallelism
from ..runners import Runner, runner_named, runner_on
from .config import check_heads, read_config
from .layers import Layer, Model
from .machine import this_device
from .memory import memory_lines, memory_of, path_for
from .output import print_json, print_table

TOKENS = (1, 16, 64, 512, 4096)


def run(options: argparse.Namespace) -> int:
    runner = runner_named(options.device) if options.device else runner_on(this_device())
    dispatch = plan_dispatch(Parallelism(data=options.dp))
    if settings.backend() == "off":
        dispatch = Plan.left(f"{settings.BACKEND} is off")
    if options.lora:
        dispatch = dispatch or Plan.left("LoRA is on")
    ranks = max(options.tp, options.ep)
    if options.model not in MODELS:
        check_heads(read_config(options.model), ranks if options.dp == 1 else options.tp)
    model = Model(options.model, options)
    found = model.layers(runner, options.format)
    memory = memory_of(found, model.other_weight_bytes, runner, ranks)
    layers = [
        {"count": count, **_explain(layer, runner, dispatch, options.tokens or TOKENS, path_for(memory))}
        for layer, count in found.items()
    ]
    report = {
        "model": options.model,
        "device": runner.device.name,
        "needs": runner.needs,
        "layers": layers,
        "memory": memory,
    }
    if options.json:
        print_json(report)
        return 0
    for layer in layers:
        facts = [(key, value) for key, value in layer.items() if isinstance(value, str) and value]
        facts += [("needs", report["needs"])] if report["needs"] else []
        print_table(f"{options.model} on {report['device']}: {layer['count']} MoE layers", ("", ""), facts)
        if layer["kernels"]:
            header = ("tokens", "kernel", "first GEMM", "second GEMM", "tiles from", "also raced")
            print_table(
                "Tiles are BLOCK_M x BLOCK_N x BLOCK_K, warps, stages.",
                header,
                map(_kernel_row, layer["kernels"]),
            )
    if memory:
        print_table("Memory", ("", ""), memory_lines(memory, runner))
    return 0


def _explain(
    layer: Layer, runner: Runner, dispatch: Plan | None, token_counts: Sequence[int], path: str
) -> dict[str, Any]:
    record = layer.record
    decision = dispatch or (
        plan(record, runner.device, runner.choose_backend(settings.backend()))
        if record
        else Plan.left(layer.reason)
    )
    if record is None or decision.backend is None:
        return {"path": "left to vLLM", "reason": decision.spans[0].reason, "kernels": []}
    shape = record.shape
    extras = ["shared experts"] * layer.shared_experts
    extras += [f"output scale {layer.output_scale:g}"] * (layer.output_scale != 1)
    encoding = f" ({shape.fp8_encoding.removeprefix('torch.float8_')})" if shape.fp8_encoding else ""
    return {
        "path": path,
        "backend": decision.backend,
        "router": router_text(record),
        "experts": f"{shape.experts} on this rank, hidden size {shape.hidden}, width {shape.width}, "
        f"{record.activation.name}",
        "format": f"{shape.formats}{encoding} weights, {shape.dtype} activations",
        "activations": _activations_text(layer, decision),
        "by vLLM": ", ".join(extras),
        "rival": f"{runner.favourite(record)}, which keeps any range that the plugin does not win"
        * bool(runner.favourite(record)),
        "cost": BACKENDS[decision.backend].cost(decision.spans[-1].kernels[0], record.work),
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
    parts = [f"{routing.scoring} top-{routing.top_k}"]
    parts += [f"from {routing.top_groups} of {routing.num_groups} groups"] * (routing.num_groups > 1)
    parts += ["selection bias"] * record.selection_bias + ["renormalised"] * routing.renormalize
    return ", ".join(parts + [f"scale {routing.scale:g}"] * (routing.scale != 1))


def record_json(record: LayerRecord) -> dict[str, Any]:
    return dataclasses.asdict(record) | {
        "activation": record.activation._asdict(),
        "shared": record.shared and record.shared._asdict(),
    }


def _kernel_row(kernel: dict[str, Any]) -> list[object]:
    tiles = [Tile(**kernel[name]) if name in kernel else "" for name in ("up", "down")]
    forms = Counter(each.get("form", each["kernel"]) for each in kernel["candidates"])
    others = ", ".join(f"{count} {form}" for form, count in forms.items())
    return [kernel["tokens"], kernel["kernel"], *tiles, kernel.get("source"), others]
