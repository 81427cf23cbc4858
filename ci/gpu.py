"""Time, check and race the kernels on a GPU, then serve a whole model: `python -m ci.gpu`.

The first timings come first, and the file is written after every step. Run it again, and it goes on from
where it was stopped.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.files import write_whole
from vllm_moe_plugin.ops.formats.base import FORMATS
from vllm_moe_plugin.ops.measure.offload import time_offload
from vllm_moe_plugin.ops.measure.samples import MODELS, in_format
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.plan.verdicts import key_of
from vllm_moe_plugin.runners import Platform, platform_on
from vllm_moe_plugin.tools.bench.harness import TOKENS, Extras, Harness
from vllm_moe_plugin.tools.bench.results import PLUGIN, Ceilings, Result, measure_ceilings, summary
from vllm_moe_plugin.tools.bench.rivals import installed_rivals
from vllm_moe_plugin.tools.bench.survey import named_record
from vllm_moe_plugin.tools.machine import device_name
from vllm_moe_plugin.versions import versions

from . import gpu_checks as checks
from .gpu_checks import Check
from .whole_model import tokens_per_second

PARTS = ("time", "check", "race", "serve")
FIRST_MODEL = "qwen3.5-35b-a3b"  # its experts are small, and it has a shared one
FIRST_TOKENS = (1, 4)  # timed for every block before any other count is
BATCH_SIZES = (1, 8)


class Step(NamedTuple):
    """A step is one thing to do, with the place of its result in the report."""

    section: str
    name: str
    run: Callable[[], object]


def all_checks(models: Sequence[str], formats: Sequence[str], platform: Platform) -> Iterator[Check]:
    """List the checks of each model in each format, and then those of the awkward cases."""

    def check(name: str, record: LayerRecord, function: Callable[..., None], **sizes: object) -> Check:
        return Check(name, record, functools.partial(function, **sizes))

    for model, format in itertools.product(models, formats):
        name = f"{model} {format}"
        record = named_record(model, format, platform)
        yield check(name, record, checks.matches_reference, token_counts=(1, 4, 33, 64, 70, 512, 4096))
        yield check(
            f"{name}, candidates", record, checks.every_candidate_is_right, token_counts=(1, 4, 16, 512)
        )
        yield check(f"{name}, graph replay", record, checks.replays_with_new_routes, tokens=8)

    many = named_record("deepseek-v3-tp8", "bf16", platform)
    yield check("launch count", many, checks.launches_few_kernels, most_launches={1: 3, 4: 4, 16: 4, 64: 4})
    yield check("graph replay at one token", many, checks.replays_with_new_routes, tokens=1)
    yield check("graph replay at prefill", many, checks.replays_with_new_routes, tokens=512, replays=32)
    yield check("repeatability", many, checks.repeats_bit_for_bit, token_counts=(1, 8, 64, 512), runs=200)
    for format in ("bf16", "mxfp4"):
        record = named_record("qwen3-30b-a3b", format, platform)
        name = f"offload in {format}"
        yield check(name, record, checks.offloads_bit_for_bit, token_counts=(1, 8, 64, 512), replays=16)

    block_fp8 = in_format(Shape(160, 5120, 384, 8), "fp8_block128", platform.profile.fp8)
    for name, shape, function, tokens in (
        ("long prefill", Shape(8, 7168, 16, 8), checks.matches_reference, [37_500]),
        ("weights past 2^31 elements", Shape(80, 7168, 2048, 2), checks.reaches_the_last_expert, [1, 512]),
        # Its column tiles do not divide between chiplets, nor its rows into steps.
        ("hidden size 2,880", Shape(32, 2880, 2880, 4), checks.matches_reference, [1, 4, 16, 64, 512]),
        ("hidden size 2,880, repeated", Shape(32, 2880, 2880, 4), checks.repeats_bit_for_bit, [1, 16, 64]),
        ("grid limit", in_format(Shape(8, 32, 32, 8), "Q4_0"), checks.matches_reference, [8192]),
        ("every untuned token count", block_fp8, checks.stays_inside_its_output, range(1, 513)),
    ):
        yield check(name, LayerRecord.plain(shape, Routing(shape.top_k)), function, token_counts=tokens)
    yield check(
        "tune and resume", named_record(FIRST_MODEL, "Q4_K", platform), checks.tunes_and_resumes, seconds=60
    )


def timing_steps(options: argparse.Namespace, platform: Platform) -> Iterator[Step]:
    """List a step for each point. Each compiles only the kernels of its own range."""
    rivals = installed_rivals(platform.device)
    held: dict[tuple[str, str], Harness] = {}

    def timed(model: str, format: str, tokens: int) -> list[dict[str, object]]:
        """Time one block at one token count, print each result, and return them as JSON."""
        if (model, format) not in held:
            held.clear()  # the card has room for one
            held[model, format] = Harness(
                named_record(model, format, platform), platform, "triton", timed=True
            )
        points = held[model, format].points(model, rivals, [tokens], extras=Extras(True, True))
        results = [result for point in points for result in point]
        for each in results:
            said = f"{each.timing.median_us:.1f} us" if each.timing else each.problem
            print(model, format, tokens, each.routing, each.contender, said, each.kernel, flush=True)
        return [each.as_json() for each in results]

    def offloaded(model: str, format: str) -> dict[str, float]:
        held.clear()
        shape, routing = MODELS[model]
        times = time_offload(in_format(shape, format), routing, options.resident, "triton", platform.device)
        return times._asdict() | times.summary

    blocks = list(itertools.product(options.models, options.formats))
    first = [tokens for tokens in options.tokens if tokens in FIRST_TOKENS]
    rest = [tokens for tokens in options.tokens if tokens not in FIRST_TOKENS]
    yield Step("ceilings", "bf16", lambda: measure_ceilings(platform.device, torch.bfloat16)._asdict())
    for token_counts in (first, rest):
        for (model, format), tokens in itertools.product(blocks, token_counts):
            yield Step(
                "timings", f"{model} {format} {tokens}", functools.partial(timed, model, format, tokens)
            )
    for model, format in blocks:
        yield Step("offload", f"{model} {format}", functools.partial(offloaded, model, format))


def _chosen_parts(options: argparse.Namespace) -> Sequence[str]:
    if options.only:
        return [options.only]
    if importlib.util.find_spec("vllm"):
        return PARTS
    return PARTS[:2]  # the race and the server need vLLM


def all_steps(options: argparse.Namespace, platform: Platform) -> Iterator[Step]:
    """List the steps of the parts that the options choose, with the timings first."""
    parts = _chosen_parts(options)
    if "time" in parts:
        yield from timing_steps(options, platform)
    wanted = list(all_checks(options.models, options.formats, platform)) if "check" in parts else []
    if "race" in parts:
        race = functools.partial(checks.races_real_vllm, token_counts=(1, 16, 512))
        for model, format in itertools.product(options.models, options.formats):
            wanted.append(Check(f"{model} {format}, start-up", named_record(model, format, platform), race))
    for check in wanted:
        yield Step("checks", check.name, functools.partial(check.outcome, platform))
    if "serve" in parts:
        for size, plugin in itertools.product(BATCH_SIZES, (True, False)):
            server = "the plugin" if plugin else "vLLM alone"
            name = f"{options.serve or 'random weights'}, {size} at a time, {server}"
            serve = functools.partial(tokens_per_second, options.serve, size, plugin)
            yield Step("tokens_per_second", name, serve)


def resumed(path: Path, platform: Platform) -> dict[str, Any]:
    """Return the report so far, if the file has one from this device, these versions and this code."""
    device = device_name(platform.device)
    fresh = {"device": device, "versions": versions(), "revision": key_of(device)}
    if not path.exists():
        return fresh
    report = json.loads(path.read_text())
    if report.get("revision") != fresh["revision"]:
        raise SystemExit(f"{path} is from another device or another version of the code; name another --out")
    return report


def run_steps(steps: Iterator[Step], report: dict[str, Any], path: Path) -> bool:
    """Do each step that the report lacks, or that failed, and return whether all have now passed."""
    passed = True
    for step in steps:
        section = report.setdefault(step.section, {})
        if step.name in section and not _has_failed(section[step.name]):
            continue
        try:
            section[step.name] = step.run()
        except Exception:
            section[step.name] = traceback.format_exc()
        if not isinstance(section[step.name], list):  # timings print themselves
            print(f"{step.name}: {section[step.name]}", flush=True)
        passed &= not _has_failed(section[step.name])
        report["summary"] = _summary(report)
        write_whole(path, json.dumps(report, indent=1))
    return passed


def _has_failed(result: object) -> bool:
    if isinstance(result, list):
        return any(each["problem"] for each in result if each["contender"] == PLUGIN)
    return isinstance(result, str) and result != "ok"


def _summary(report: dict[str, Any]) -> dict[str, float]:
    ceilings = report.get("ceilings", {}).get("bf16")
    if not isinstance(ceilings, dict):
        return {}
    results = [
        Result(**each | {"timing": each["timing"] and Timing(**each["timing"])})
        for point in report.get("timings", {}).values()
        if isinstance(point, list)
        for each in point
    ]
    return summary(results, Ceilings(**ceilings))


def parser() -> argparse.ArgumentParser:
    """Build the parser of this script's command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    models = list(dict.fromkeys([FIRST_MODEL, *MODELS]))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=models)
    formats = ["int4", "bf16", "fp8_block128", "mxfp4", "Q4_K"]
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=formats)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, help="the counts to time")
    parser.add_argument(
        "--resident", type=float, default=0.375, help="the share at which offloading is timed"
    )
    parser.add_argument("--serve", metavar="MODEL", help="the whole model; default: a random one, made here")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    return parser


def main() -> int:
    """Do the steps that the report lacks, and return the exit status."""
    options = parser().parse_args()
    if not torch.cuda.is_available():
        parser().error("there is no GPU here; `vllm-moe audit` compiles the kernels without one")
    if options.only in ("race", "serve") and importlib.util.find_spec("vllm") is None:
        parser().error(f"--only {options.only} needs vLLM; install it")
    platform = platform_on(torch.device("cuda"))
    report = resumed(options.out, platform)
    passed = run_steps(all_steps(options, platform), report, options.out)
    print(json.dumps({key: report.get(key) for key in ("summary", "tokens_per_second")}, indent=1))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
