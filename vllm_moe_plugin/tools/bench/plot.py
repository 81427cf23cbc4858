"""A bench's picture: a row for each block, with its times on the left and its gain on the right."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ...ops.checks import check_choice
from .results import PLUGIN, Result

WIDTH_INCHES = 8
ROW_INCHES = 2.1
DOTS_PER_INCH = 110  # 880 pixels, which is about the width of an issue
GAINS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 16, 32, 64)
LINE_STYLES = {"even": ".-", "skewed": ".--"}


def check_writable(path: str) -> None:
    """Refuse a path that cannot take the picture, before minutes are spent on timing."""
    check_choice("the suffix of --plot", Path(path).suffix, (".png", ".svg", ".pdf"))
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot is in {Path(path).parent}, which does not exist; create it")


def draw(results: list[Result], title: str, path: str) -> None:
    """Write the picture. All rows share their scales, so that they can be compared."""
    timed = [each for each in results if each.timing and each.gb_s]  # single launches have no bytes
    blocks: dict[str, dict[tuple[str, str], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in timed:
        heading = f"{Path(result.model).name}, {result.format}"
        blocks[heading][result.contender, result.routing].append(result)
    contenders = dict.fromkeys(result.contender for result in timed)
    colours = {name: f"C{index}" for index, name in enumerate(contenders)}

    rows = max(1, len(blocks))
    figure = Figure((WIDTH_INCHES, 1.2 + ROW_INCHES * rows), layout="constrained")
    axes = figure.subplots(rows, 2, squeeze=False, sharex=True, sharey="col")
    legend: dict[str, Line2D] = {}
    for (heading, lines), (times, gains) in zip(blocks.items(), axes, strict=False):
        for (contender, routing), points in lines.items():
            line = _draw_line(times, gains, points, colours[contender])
            legend[f"{contender}, {routing} routes"] = line
        times.set_title(heading, loc="left", fontsize="medium", parse_math=False)
        _label(times, gains, timed)
    for bottom in axes[-1]:
        bottom.set_xlabel("tokens")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=2, fontsize="small")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=DOTS_PER_INCH)


def _draw_line(times: Axes, gains: Axes, points: list[Result], colour: str) -> Line2D:
    points = sorted(points, key=lambda each: each.tokens)
    tokens = [each.tokens for each in points]
    median, low, high = zip(*(each.timing for each in points if each.timing), strict=True)
    style = LINE_STYLES[points[0].routing]
    (line,) = times.plot(tokens, median, style, color=colour)
    times.fill_between(tokens, low, high, color=colour, alpha=0.15, linewidth=0)
    if points[0].contender != PLUGIN:
        gains.plot(tokens, [each.ratio or math.nan for each in points], style, color=colour)
    return line


def _label(times: Axes, gains: Axes, results: list[Result]) -> None:
    times.set(xscale="log", yscale="log", ylabel="µs for one block")
    gains.set(yscale="log", ylabel="plugin's gain")
    gains.axhline(1, color="grey", linewidth=0.8)
    ratios = [each.ratio for each in results if each.ratio]
    least = min(0.7, *(ratio / 1.1 for ratio in ratios), 1)
    most = max(2.2, *(ratio * 1.1 for ratio in ratios), 1)
    ticks = [gain for gain in GAINS if least <= gain <= most]
    if len(ticks) > 7:
        ticks = [gain for gain in ticks if gain not in (0.75, 1.5, 3, 6)]
    gains.set_yticks(ticks, [f"{gain:g}x" for gain in ticks])
    gains.set_ylim(least, most)
    counts = sorted({each.tokens for each in results})
    for panel in (times, gains):
        panel.set_xticks(counts, map(str, counts), fontsize="x-small")
        panel.minorticks_off()
        panel.grid(alpha=0.25)
