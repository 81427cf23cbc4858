"""A standard set of layers, checked and timed on this device, as Markdown for a report."""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..ops.backends.base import DECODE_TOKENS
from ..ops.checks import DTYPES
from ..ops.measure.bench import PLUGIN, Ceilings, Result, measure_ceilings
from ..ops.measure.samples import MODELS, in_format
from ..plan.record import LayerRecord
from ..runners import Platform, platform_on
from ..versions import versions
from .bench import check_plot, finish
from .machine import device_name, this_device
from .rivals.installed import installed_rivals
from .serving import collected, timed_points

LARGE_BYTES = 100e6  # from here on, decode should run near copy bandwidth
BAR = 16  # characters for equal times


def run(options: argparse.Namespace) -> int:
    check_plot(options)
    platform = platform_on(this_device())
    return survey(platform, platform.choose_backend("auto"), options)


def survey(platform: Platform, backend: str, options: argparse.Namespace) -> int:
    deadline, (layers, tokens) = time.monotonic() + options.budget, platform.surveyed
    ceilings = measure_ceilings(platform.device, DTYPES["bf16"])

    def points() -> Iterator[list[Result]]:
        for model, format in layers:
            shape, routing = MODELS[model]
            shape = in_format(shape, format, platform.profile.fp8)
            record = LayerRecord.plain(shape, routing)
            rivals = installed_rivals(platform.device, DTYPES[shape.dtype])
            for point in timed_points(model, record, platform, backend, rivals, tokens, routings=["skewed"]):
                yield point
                if time.monotonic() > deadline:
                    return

    total = len(layers) * len(tokens)
    results, stopped = collected(points(), total)
    ours = [each for each in results if each.contender == PLUGIN]
    title, figures = f"{backend} on {device_name(platform.device)}", summary(results, ceilings)
    if not options.json:
        print(f"### vllm-moe survey: {title}\n")
        print(", ".join(f"{name} {version}" for name, version in versions().items()), end=".\n")
        print(f"Copy {ceilings.copy_gb_s:.0f} GB/s, matmul {ceilings.matmul_tflops:.3g} TFLOPS.", end=" ")
        print(f"{len(ours)} of {total} points, with a budget of {options.budget} s.\n")
        print(*_markdown(results, ceilings), sep="\n", end="\n\n")
        print(*(f"- {name}: {value:.2f}" for name, value in figures.items()), sep="\n")
    about = {"device": device_name(platform.device), "backend": backend, "versions": versions()}
    return finish(
        options, title, {**about, "ceilings": ceilings._asdict(), "summary": figures}, results, stopped
    )


def _markdown(results: Sequence[Result], ceilings: Ceilings) -> Iterator[str]:
    yield "| Layer | Format | Tokens | Error | µs | Of copy | Kernel | Best rival | µs | Times as fast |"
    yield "|---" * 10 + "|"
    bars = []
    for (model, format, tokens), point in itertools.groupby(
        results, lambda each: (each.model, each.format, each.tokens)
    ):
        ours, *rivals = point
        cells = [model, format, str(tokens)]
        if ours.timing is None or ours.gb_s is None:
            yield f"| {' | '.join(cells)} | **{ours.problem.replace('|', '/')}** |"
            continue
        share = ours.gb_s / ceilings.copy_gb_s
        cells += [f"{ours.error:.1e}", f"{ours.timing.median_us:.1f}", f"{share:.0%}", ours.kernel]
        best = min(rivals, key=lambda each: each.ratio or float("inf"), default=None)
        if best and best.timing and best.ratio:
            cells += [best.contender, f"{best.timing.median_us:.1f}", f"{best.ratio:.2f}"]
            bar = ("█" * round(BAR * min(best.ratio, 3))).ljust(BAR)
            bars.append(f"{model:16}{format:13}{tokens:5} {bar[:BAR]}|{bar[BAR:]} {best.ratio:.2f}x")
        elif best:
            cells.append(" ".join(best.problem.replace("|", "/").split())[:80])
        yield f"| {' | '.join(cells)} |"
    if bars:
        yield from ("", "```", "Times as fast as the fastest rival; | marks a tie.", *bars, "```")


def summary(results: Sequence[Result], ceilings: Ceilings) -> dict[str, float]:
    ratios, bandwidth = defaultdict(list), defaultdict(list)
    for each in results:
        decode = each.tokens <= DECODE_TOKENS
        if not each.contender.startswith(PLUGIN) and each.ratio:
            ratios[f"{each.format} {'decode' if decode else 'prefill'} beside {each.contender}"].append(
                each.ratio
            )
        read = each.gb_s * each.timing.median_us * 1e3 if each.gb_s and each.timing else 0
        if each.contender == PLUGIN and decode and each.gb_s and read > LARGE_BYTES:
            bandwidth[each.format].append(each.gb_s / ceilings.copy_gb_s)
    return {
        **{f"{key}, geometric mean": statistics.geometric_mean(values) for key, values in ratios.items()},
        **{f"{key}, worst": min(values) for key, values in ratios.items()},
        **{f"{key} decode, least share of copy bandwidth": min(values) for key, values in bandwidth.items()},
    }
