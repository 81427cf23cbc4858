import argparse
import dataclasses
from pathlib import Path
from typing import Any

import torch

from .. import settings
from ..ops import Routing
from ..ops.checks import DTYPES
from ..ops.formats import usual_formats
from ..ops.testing.bench import PLUGIN, TOKENS, Ceilings, Result, Workload, bench, measure_ceilings, plugin
from ..ops.testing.samples import MODELS
from ..runners import runner_on
from ..versions import versions
from .layers import Model
from .machine import device_name, this_device
from .output import print_json, print_table, progress
from .rivals.installed import installed_rivals

HEADER = ("model", "format", "tokens", "routing", "", "µs", "range", "x plugin", "GB/s", "TFLOPS")


def run(options: argparse.Namespace) -> int:
    place = this_device()
    if place.type == "cpu" and options.backend != "torch":
        raise ValueError(
            "there is no accelerator here, and a time in Triton's interpreter is not a speed; "
            "pass --backend torch to time this CPU, or run `vllm-moe audit`"
        )
    if options.plot:
        from .plot import check_writable

        check_writable(options.plot)
    runner, tokens = runner_on(place), options.tokens or TOKENS
    backend = runner.choose_backend(options.backend or settings.backend().replace("off", "auto"))
    formats = usual_formats() if options.format == ["all"] else options.format or [None]
    models = [Model(name, options) for name in options.models or MODELS]
    layers = [
        (model.name, record) for model in models for each in formats for record in model.records(runner, each)
    ]
    contenders = {PLUGIN: plugin(backend, runner.as_served), **installed_rivals(place)}

    ceilings, results = measure_ceilings(place, DTYPES[layers[0][1].shape.dtype]), []
    # On Gaudi each point compiles its own graph.
    with progress() as bar, torch._dynamo.config.patch(recompile_limit=1 << 16):
        task = bar.add_task("Timing", total=2 * len(layers) * len(tokens))
        for name, record in layers:
            routing = record.routing or Routing(record.shape.top_k)
            for point in bench(name, Workload(record.shape, routing, place), contenders, tokens):
                results += point
                bar.advance(task)

    title = f"{backend} backend on {device_name(place)}"
    if options.json:
        about = {"device": device_name(place), "backend": backend, "versions": versions()}
        print_json({**about, "ceilings": ceilings._asdict(), "results": [_as_json(each) for each in results]})
    else:
        limits = f"Ceilings: copy {ceilings.copy_gb_s:.0f} GB/s, matmul {ceilings.matmul_tflops:.3g} TFLOPS"
        print_table(f"{title}. {limits}.", HEADER, (_row(each, ceilings) for each in results))
    if options.plot:
        from .plot import draw

        draw(results, title, options.plot)
    return int(any(each.problem for each in results if each.contender == PLUGIN))


def _as_json(result: Result) -> dict[str, Any]:
    return dataclasses.asdict(result) | {"timing": result.timing and result.timing._asdict()}


def _row(result: Result, ceilings: Ceilings) -> list[object]:
    names: list[object] = [
        Path(result.model).name,
        result.format,
        result.tokens,
        result.routing,
        result.contender,
    ]
    if result.timing is None or result.gb_s is None or result.tflops is None:
        return [*names, "", result.problem]
    return [
        *names,
        f"{result.timing.median_us:.1f}",
        f"{result.timing.low_us:.0f}-{result.timing.high_us:.0f}",
        result.ratio and f"{result.ratio:.2f}",
        f"{result.gb_s:.1f} ({result.gb_s / ceilings.copy_gb_s:.0%})",
        f"{result.tflops:.3g} ({result.tflops / ceilings.matmul_tflops:.0%})",
    ]
