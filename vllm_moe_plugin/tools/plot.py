"""A bench's picture: for each layer, its times above and the rivals' ratios below."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..ops.checks import check_choice
from ..ops.measure.bench import Result


def check_writable(path: str) -> None:
    """Before minutes of timing."""
    check_choice("the suffix of --plot", Path(path).suffix, (".png", ".svg", ".pdf"))
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot is in {Path(path).parent}, which does not exist; create it")


def draw(results: list[Result], title: str, path: str) -> None:
    panels: dict[str, dict[tuple[str, str], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda each: each.tokens):
        if result.timing and result.gb_s:  # not a single launch
            panels[f"{Path(result.model).name}, {result.format}"][result.contender, result.routing].append(
                result
            )
    names = list(dict.fromkeys(result.contender for result in results))
    figure = Figure((2 + 4.5 * max(1, len(panels)), 8), layout="constrained")
    axes = figure.subplots(2, max(1, len(panels)), squeeze=False, sharex=True)
    for (heading, lines), times, ratios in zip(panels.items(), *axes, strict=False):
        for (contender, routing), points in lines.items():
            tokens = [each.tokens for each in points]
            timings = [each.timing for each in points if each.timing]
            style = dict(
                color=f"C{names.index(contender)}", linestyle="-" if routing == "even" else ":", marker="."
            )
            median, low, high = zip(*timings, strict=True)
            times.plot(tokens, median, label=f"{contender}, {routing}", **style)
            times.fill_between(tokens, low, high, color=style["color"], alpha=0.15, linewidth=0)
            ratios.plot(tokens, [each.ratio for each in points], **style)
        times.set_title(heading, parse_math=False)
        times.set(xscale="log", yscale="log", ylabel="µs for one layer (lower is faster)")
        ratios.set(xlabel="tokens", ylabel="time over the plugin's", yscale="log")
        ratios.yaxis.set_major_locator(LogLocator(2))
        ratios.yaxis.set_major_formatter("{x:g}x")
        counts = sorted({result.tokens for result in results})
        ratios.set_xticks(counts, map(str, counts), fontsize="small")
        ratios.minorticks_off()
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=120)
