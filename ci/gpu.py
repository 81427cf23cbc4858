"""Check, replay, race and time the kernels on a GPU. Run as `python -m ci.gpu`."""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.triton.cards import profile_of
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.formats.base import FORMATS
from vllm_moe_plugin.ops.measure import bench
from vllm_moe_plugin.ops.measure.offload import time_offload
from vllm_moe_plugin.ops.measure.samples import MODELS, in_format
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import platform_on
from vllm_moe_plugin.tools.rivals.installed import installed_rivals
from vllm_moe_plugin.tools.serving import timed_points
from vllm_moe_plugin.tools.survey import summary
from vllm_moe_plugin.versions import versions

from . import gpu_checks as checks

# A name, the layer to build, and the check to run on it.
Check = tuple[str, tuple[Shape, Routing], Callable[[checks.Layer], None]]


def all_checks(models: Sequence[str], formats: Sequence[str], fp8: torch.dtype | None) -> Iterator[Check]:
    for model in models:
        for format in formats:
            name, layer = f"{model} {format}", (in_format(MODELS[model][0], format, fp8), MODELS[model][1])
            yield name, layer, lambda it: checks.matches_reference(it, (1, 4, 33, 64, 70, 512, 4096))
            yield (
                f"{name}, candidates",
                layer,
                lambda it: checks.every_candidate_is_right(it, (1, 4, 16, 512)),
            )
            yield f"{name}, graph replay", layer, lambda it: checks.replays_with_new_routes(it, 8)
    many, block_fp8 = MODELS["deepseek-v3-tp8"], in_format(Shape(160, 5120, 384, 8), "fp8_block128", fp8)
    yield "launch count", many, lambda it: checks.launches_few_kernels(it, (1, 4, 64, 512))
    yield "graph replay at prefill", many, lambda it: checks.replays_with_new_routes(it, 512, 32)
    yield "repeatability", many, lambda it: checks.repeats_bit_for_bit(it, (1, 8, 64, 512))
    small = MODELS["qwen3-30b-a3b"]
    for format in ("bf16", "mxfp4"):
        layer = in_format(small[0], format), small[1]
        yield f"offload in {format}", layer, lambda it: checks.offloads_bit_for_bit(it, (1, 8, 64, 512), 16)
    yield "graph replay at one token", many, lambda it: checks.replays_with_new_routes(it, 1)
    for name, shape, check, tokens in (
        ("long prefill", Shape(8, 7168, 16, 8), checks.matches_reference, [37_500]),
        ("weights past 2^31 elements", Shape(80, 7168, 2048, 2), checks.reaches_the_last_expert, [1, 512]),
        # Its column tiles do not divide between chiplets, nor its rows into steps.
        ("hidden size 2,880", Shape(32, 2880, 2880, 4), checks.matches_reference, [1, 4, 16, 64, 512]),
        ("hidden size 2,880, repeated", Shape(32, 2880, 2880, 4), checks.repeats_bit_for_bit, [1, 16, 64]),
        ("grid limit", in_format(Shape(8, 32, 32, 8), "Q4_0"), checks.matches_reference, [8192]),
        ("every untuned token count", block_fp8, checks.stays_inside_its_output, range(1, 513)),
    ):
        yield name, (shape, Routing(shape.top_k)), functools.partial(check, token_counts=tokens)
    tuned = in_format(Shape(256, 2048, 512, 8), "Q4_K"), Routing(8)
    yield "tune and resume", tuned, lambda it: checks.tunes_and_resumes(it, 60)


def run_checks(wanted: Iterable[Check], device: torch.device) -> dict[str, str]:
    outcomes = {}
    for name, layer, check in wanted:
        try:
            check(checks.Layer(*layer, device))
            outcomes[name] = "ok"
        except Exception:
            outcomes[name] = traceback.format_exc()
        print(f"{name}: {outcomes[name]}", flush=True)
    return outcomes


def races(options: argparse.Namespace, fp8: torch.dtype | None) -> Iterator[Check]:
    for model, format in itertools.product(options.models, options.formats):
        layer = in_format(MODELS[model][0], format, fp8), MODELS[model][1]
        yield f"{model} {format}, start-up", layer, lambda it: checks.races_real_vllm(it, (1, 16, 512))


def run_timings(options: argparse.Namespace, device: torch.device) -> Iterator[bench.Result]:
    platform = platform_on(device)
    for model, format in itertools.product(options.models, options.formats):
        shape = in_format(MODELS[model][0], format, platform.profile.fp8)
        record = LayerRecord.plain(shape, MODELS[model][1])
        rivals = installed_rivals(device, DTYPES[shape.dtype])
        for point in timed_points(
            model, record, platform, "triton", rivals, options.tokens, candidates=True, launches=True
        ):
            for each in point:
                said = f"{each.timing.median_us:.1f} us" if each.timing else each.problem
                print(model, format, each.tokens, each.routing, each.contender, said, each.kernel, flush=True)
                yield each


def offload_timings(options: argparse.Namespace, device: torch.device) -> dict[str, dict[str, float]]:
    found = {}
    for model, format in itertools.product(options.models, options.formats):
        shape, routing = MODELS[model]
        times = time_offload(in_format(shape, format), routing, options.resident, "triton", device)
        found[f"{model} {format}"] = times._asdict() | times.summary
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("check", "race", "time"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=list(FORMATS),
        default=["bf16", "fp8_block128", "Q4_K", "int4", "mxfp4"],
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=bench.TOKENS, help="the counts to time")
    parser.add_argument(
        "--resident", type=float, default=0.375, help="the share at which offloading is timed"
    )
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU here; `vllm-moe audit` compiles the kernels without one")
    has_vllm = importlib.util.find_spec("vllm") is not None
    if options.only == "race" and not has_vllm:
        parser.error("--only race needs vLLM; install it")
    device = torch.device("cuda")
    report: dict[str, object] = {"device": torch.cuda.get_device_name(), "versions": versions()}
    report["command"], failed = sys.argv[1:], False
    try:
        fp8, wanted = profile_of(device).fp8, list[Check]()
        if options.only in (None, "check"):
            wanted += all_checks(options.models, options.formats, fp8)
        if options.only in (None, "race") and has_vllm:
            wanted += races(options, fp8)
        report["checks"] = outcomes = run_checks(wanted, device)
        failed = any(outcome != "ok" for outcome in outcomes.values())
        if options.only in (None, "time"):
            ceilings = bench.measure_ceilings(device, torch.bfloat16)
            results = list(run_timings(options, device))
            report |= dict(ceilings=ceilings._asdict(), results=list(map(dataclasses.asdict, results)))
            report["summary"] = summary(results, ceilings)
            report["offload"] = offload = offload_timings(options, device)
            print(json.dumps([report["summary"], offload], indent=1))
            failed |= any(each.problem for each in results if each.contender == bench.PLUGIN)
    finally:
        options.out.write_text(json.dumps(report, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
