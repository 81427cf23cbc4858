"""`vllm-moe bench`: time whole blocks beside the installed rivals."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from ... import settings
from ...ops.checks import DTYPES
from ...ops.formats import usual_formats
from ...ops.measure.offload import time_offload
from ...ops.measure.samples import MODELS
from ...ops.spec import Routing
from ...plan.record import LayerRecord
from ...runners import Platform, platform_on
from ...versions import versions
from ..layers import Model
from ..machine import device_name, this_device
from ..output import print_json, print_table, progress
from .harness import ROUTINGS, TOKENS, Contender, Extras, Harness
from .results import PLUGIN, Ceilings, Result, collected, measure_ceilings
from .rivals import installed_rivals

HEADER = ("model", "format", "tokens", "routing", "", "µs", "range", "x plugin", "GB/s", "TFLOPS", "kernel")


def run(options: argparse.Namespace) -> int:
    """Time the blocks that the options name, print the results, and return the exit status."""
    device = this_device()
    if device.type == "cpu" and options.backend not in ("cpu", "torch"):
        raise ValueError(
            "there is no accelerator here, and a time in Triton's interpreter is not a speed; "
            "pass --backend cpu to time this CPU, or run `vllm-moe audit`"
        )
    check_plot(options)
    platform = platform_on(device)
    tokens = options.tokens or TOKENS
    backend = platform.choose_backend(options.backend or settings.backend().replace("off", "auto"))
    if options.launches and backend != "triton":
        raise ValueError(f"--launches times Triton kernels, and the back end is {backend}; drop it")
    rivals = _chosen(installed_rivals(device), options.rivals)  # before any model is read
    formats = usual_formats() if options.format == ["all"] else options.format or [None]
    models = [Model(name, options) for name in options.models or MODELS]
    layers = [
        (model.name, record)
        for model in models
        for each in formats
        for record in model.records(platform, each)
    ]
    about = {"device": device_name(device), "backend": backend, "versions": versions()}
    title = f"{backend} backend on {device_name(device)}"
    if options.resident:
        return _offloaded(layers, options, platform, about, title)

    ceilings = measure_ceilings(device, DTYPES[layers[0][1].shape.dtype])
    extras = Extras(options.candidates, options.launches)
    points = (
        point
        for name, record in layers
        for point in Harness(record, platform, backend, timed=True).points(
            name, rivals, tokens, extras=extras
        )
    )
    results, stopped = collected(points, len(ROUTINGS) * len(layers) * len(tokens))
    if not options.json:
        limits = f"Ceilings: copy {ceilings.copy_gb_s:.0f} GB/s, matmul {ceilings.matmul_tflops:.3g} TFLOPS"
        print_table(f"{title}. {limits}.", HEADER, (_row(each, ceilings) for each in results))
    return finish(options, title, {**about, "ceilings": ceilings._asdict()}, results, stopped)


def check_plot(options: argparse.Namespace) -> None:
    """Refuse a `--plot` path that cannot be written. matplotlib is imported only if there is one."""
    if options.plot:
        from .plot import check_writable

        check_writable(options.plot)


def finish(
    options: argparse.Namespace,
    title: str,
    about: Mapping[str, object],
    results: list[Result],
    stopped: BaseException | None,
) -> int:
    """Write the JSON and the plot, where they are asked for, and return the exit status."""
    if options.json:
        print_json(
            {**about, "results": [each.as_json() for each in results], "stopped": stopped and repr(stopped)}
        )
    if options.plot:
        from .plot import draw

        draw(results, title, options.plot)
    failed = stopped is not None or any(each.problem for each in results if each.contender == PLUGIN)
    if isinstance(stopped, KeyboardInterrupt):
        return 130
    return int(failed)


def _chosen(rivals: dict[str, Contender], names: list[str] | None) -> dict[str, Contender]:
    """Pick the rivals that are named, by a whole name or any word of it, in any letter case."""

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
    platform: Platform,
    about: Mapping[str, object],
    title: str,
) -> int:
    """Time offloading in place of whole blocks."""
    backend = str(about["backend"])
    others = options.plot, options.rivals, options.candidates, options.launches
    if any(others) or options.tokens not in (None, [1]):
        raise ValueError(
            "--resident times one token beside reading in place; drop --plot, --rivals, --candidates, "
            "--launches and --tokens"
        )
    if not platform.offloads or (platform.device.type != "cpu" and backend != "triton"):
        raise ValueError(f"--resident cannot time the {backend} back end here; use triton on a GPU")
    rows = []
    with progress() as bar:
        for name, record in bar.track(layers, description="Timing"):
            routing = record.routing or Routing(record.shape.top_k)
            times = time_offload(record.shape, routing, options.resident, backend, platform.device)
            rows.append({"model": name, "format": record.shape.formats, **times._asdict(), **times.summary})
    if options.json:
        print_json({**about, "resident": options.resident, "offload": rows})
    else:
        cells = (
            [f"{each:.3g}" if isinstance(each, float) else each for each in row.values()] for row in rows
        )
        print_table(f"{title}, with {options.resident:.1%} resident.", list(rows[0]), cells)
    return 0


def _row(result: Result, ceilings: Ceilings) -> list[object]:
    names: list[object] = [
        Path(result.model).name,
        result.format,
        result.tokens,
        result.routing,
        result.contender,
    ]
    if result.timing is None:
        return [*names, "", result.problem]
    times = f"{result.timing.median_us:.1f}", f"{result.timing.low_us:.0f}-{result.timing.high_us:.0f}"
    if result.gb_s is None or result.tflops is None:  # one launch
        return [*names, *times]
    return [
        *names,
        *times,
        result.ratio and f"{result.ratio:.2f}",
        f"{result.gb_s:.1f} ({result.gb_s / ceilings.copy_gb_s:.0%})",
        f"{result.tflops:.3g} ({result.tflops / ceilings.matmul_tflops:.0%})",
        result.kernel,
    ]
