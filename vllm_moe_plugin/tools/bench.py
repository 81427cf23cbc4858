import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

import torch

from .. import settings
from ..ops import Routing
from ..ops.checks import DTYPES
from ..ops.formats import usual_formats
from ..ops.testing.bench import (
    PLUGIN,
    TOKENS,
    Ceilings,
    Contender,
    Result,
    Workload,
    bench,
    measure_ceilings,
    plugin,
)
from ..ops.testing.offload import time_offload
from ..ops.testing.samples import MODELS
from ..plan.record import LayerRecord
from ..runners import Runner, runner_on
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
    contenders = {
        PLUGIN: plugin(backend, runner.as_served),
        **_chosen(installed_rivals(place), options.rivals),
    }
    formats = usual_formats() if options.format == ["all"] else options.format or [None]
    models = [Model(name, options) for name in options.models or MODELS]
    layers = [
        (model.name, record) for model in models for each in formats for record in model.records(runner, each)
    ]
    about = {"device": device_name(place), "backend": backend, "versions": versions()}
    title = f"{backend} backend on {device_name(place)}"
    if options.resident:
        return _offloaded(layers, options, runner, about, title)

    ceilings, results = measure_ceilings(place, DTYPES[layers[0][1].shape.dtype]), list[Result]()
    stopped: BaseException | None = None
    try:
        # On Gaudi each point compiles its own graph.
        with progress() as bar, torch._dynamo.config.patch(recompile_limit=1 << 16):
            task = bar.add_task("Timing", total=(total := 2 * len(layers) * len(tokens)))
            points = (
                point
                for name, record in layers
                for point in bench(name, Workload(record.shape, _routing(record), place), contenders, tokens)
            )
            for done, point in enumerate(points, 1):
                results += point
                bar.advance(task)
                if not bar.console.is_terminal:
                    print(
                        f"{done}/{total}",
                        *_row(point[0], ceilings)[:6],
                        sep="  ",
                        file=sys.stderr,
                        flush=True,
                    )
    except (KeyboardInterrupt, Exception) as error:
        if not results:
            raise
        stopped = error
        print(f"vllm-moe bench: stopped early by {error!r}; these are the points so far", file=sys.stderr)

    if options.json:
        found = {"ceilings": ceilings._asdict(), "results": [_as_json(each) for each in results]}
        print_json({**about, **found, "stopped": stopped and repr(stopped)})
    else:
        limits = f"Ceilings: copy {ceilings.copy_gb_s:.0f} GB/s, matmul {ceilings.matmul_tflops:.3g} TFLOPS"
        print_table(f"{title}. {limits}.", HEADER, (_row(each, ceilings) for each in results))
    if options.plot:
        from .plot import draw

        draw(results, title, options.plot)
    failed = stopped is not None or any(each.problem for each in results if each.contender == PLUGIN)
    return 130 if isinstance(stopped, KeyboardInterrupt) else int(failed)


def _routing(record: LayerRecord) -> Routing:
    return record.routing or Routing(record.shape.top_k)


def _chosen(rivals: dict[str, Contender], names: list[str] | None) -> dict[str, Contender]:
    """By a rival's whole name or any word of it, in any letter case."""

    def is_named(rival: str, name: str) -> bool:
        return name.lower() in (rival.lower(), *rival.lower().split())

    for name in names or ():
        if not any(is_named(rival, name) for rival in rivals):
            raise ValueError(
                f"--rivals has {name!r}; those installed for this device are: {', '.join(rivals) or 'none'}"
            )
    return {
        rival: each
        for rival, each in rivals.items()
        if names is None or any(is_named(rival, name) for name in names)
    }


def _offloaded(
    layers: list[tuple[str, LayerRecord]],
    options: argparse.Namespace,
    runner: Runner,
    about: dict[str, Any],
    title: str,
) -> int:
    if options.plot or options.rivals or options.tokens not in (None, [1]):
        raise ValueError(
            "--resident times one token beside reading in place; drop --plot, --rivals and --tokens"
        )
    if not runner.offloads or (runner.place.type != "cpu" and about["backend"] != "triton"):
        raise ValueError(f"--resident cannot time the {about['backend']} back end here; use triton on a GPU")
    rows = []
    for name, record in layers:
        times = time_offload(record.shape, _routing(record), options.resident, about["backend"], runner.place)
        rows.append({"model": name, "format": record.shape.formats, **times._asdict(), **times.summary})
        print(f"{len(rows)}/{len(layers)}  {name}  {record.shape.formats}", file=sys.stderr, flush=True)
    if options.json:
        print_json({**about, "resident": options.resident, "offload": rows})
    else:
        cells = (
            [f"{each:.3g}" if isinstance(each, float) else each for each in row.values()] for row in rows
        )
        print_table(f"{title}, with {options.resident:.1%} resident.", list(rows[0]), cells)
    return 0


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
