"""`vllm-moe survey`: a standard set of blocks, checked and timed on this device, as Markdown for a report."""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ops.checks import DTYPES
from ...ops.measure.samples import MODELS, block_of, in_format
from ...plan.record import LayerRecord
from ...runners import Platform, platform_on
from ...versions import versions
from ..machine import device_name, this_device
from .command import check_plot, finish
from .harness import Harness
from .results import Ceilings, Result, collected, measure_ceilings, summary
from .rivals import installed_rivals

COLUMNS = (
    "Block",
    "Format",
    "Tokens",
    "Error",
    "µs",
    "Of copy",
    "Kernel",
    "Best rival",
    "µs",
    "Times as fast",
)
BAR = 16  # characters for equal times


def run(options: argparse.Namespace) -> int:
    """Survey this machine's device, and return the exit status."""
    check_plot(options)
    platform = platform_on(this_device())
    return survey(platform, platform.choose_backend("auto"), options)


def named_record(model: str, format: str, platform: Platform) -> LayerRecord:
    """Describe one of the well-known blocks, in a format."""
    shape, routing = MODELS[model]
    shape = in_format(shape, format, platform.profile.fp8)
    record = LayerRecord.plain(shape, routing, selection_bias=routing.scoring == "sigmoid")
    return replace(record, block=block_of(model, shape))


def survey(platform: Platform, backend: str, options: argparse.Namespace) -> int:
    """Check and time the platform's standard blocks, and return the exit status.

    It prints each point's row as soon as it is timed, and stops at the first point past the budget.
    """
    deadline = time.monotonic() + options.budget
    layers, token_counts = platform.surveyed
    ceilings = measure_ceilings(platform.device, DTYPES["bf16"])
    rivals = installed_rivals(platform.device)
    title = f"{backend} on {device_name(platform.device)}"
    points: list[list[Result]] = []

    def say(*lines: str) -> None:
        if not options.json:
            print(*lines, sep="\n", flush=True)

    def timed_points() -> Iterator[list[Result]]:
        for model, format in layers:
            harness = Harness(named_record(model, format, platform), platform, backend, timed=True)
            for point in harness.points(model, rivals, token_counts, routings=["skewed"]):
                points.append(point)
                say(_table_row(_cells(point, ceilings)))
                yield point
                if time.monotonic() > deadline:
                    return

    say(
        f"### vllm-moe survey: {title}\n",
        ", ".join(f"{name} {version}" for name, version in versions().items()) + ".",
        f"Copy {ceilings.copy_gb_s:.0f} GB/s, matmul {ceilings.matmul_tflops:.3g} TFLOPS.\n",
        _table_row(COLUMNS),
        _table_row(["---"] * len(COLUMNS)),
    )
    total = len(layers) * len(token_counts)
    results, stopped = collected(timed_points(), total)
    figures = summary(results, ceilings)
    say(f"\n{len(points)} of {total} points, with a budget of {options.budget} s.\n", *_bars(points))
    say(*(f"- {name}: {value:.2f}" for name, value in figures.items()))
    about = {
        "device": device_name(platform.device),
        "backend": backend,
        "versions": versions(),
        "ceilings": ceilings._asdict(),
        "summary": figures,
    }
    return finish(options, title, about, results, stopped)


def _table_row(cells: Sequence[str]) -> str:
    """Make a row of a Markdown table, in which a cell may hold neither a bar nor a line break."""
    cleaned = [" ".join(cell.replace("|", "/").split()) for cell in cells]
    return f"| {' | '.join(cleaned)} |"


def _best_rival(point: list[Result]) -> Result | None:
    return min(point[1:], key=lambda each: each.ratio or float("inf"), default=None)


def _cells(point: list[Result], ceilings: Ceilings) -> list[str]:
    ours = point[0]
    cells = [ours.model, ours.format, str(ours.tokens)]
    if ours.timing is None or ours.gb_s is None:
        return [*cells, f"**{ours.problem}**"]
    share = ours.gb_s / ceilings.copy_gb_s
    cells += [f"{ours.error:.1e}", f"{ours.timing.median_us:.1f}", f"{share:.0%}", ours.kernel]
    best = _best_rival(point)
    if best is None:
        return cells
    if best.timing and best.ratio:
        return [*cells, best.contender, f"{best.timing.median_us:.1f}", f"{best.ratio:.2f}"]
    return [*cells, best.problem[:80]]


def _bars(points: list[list[Result]]) -> list[str]:
    """Draw each point's ratio to its fastest rival, in text."""
    lines = []
    for point in points:
        best = _best_rival(point)
        if best and best.ratio:
            bar = ("█" * round(BAR * min(best.ratio, 3))).ljust(BAR)
            lines.append(
                f"{best.model:16}{best.format:13}{best.tokens:5} {bar[:BAR]}|{bar[BAR:]} {best.ratio:.2f}x"
            )
    return ["```", "Times as fast as the fastest rival; | marks a tie.", *lines, "```\n"] if lines else []
