import argparse
import dataclasses
import functools

from ..ops import Routing
from ..ops.backends.triton.cards import AMD_TARGETS, PROFILES
from ..ops.checks import check_choice
from ..ops.formats import usual_formats
from ..ops.testing.assembly import Statistics
from ..ops.testing.audit import Case, Finding, audit, compiling_pool
from ..ops.testing.samples import MODELS
from ..runners import runner_named
from ..versions import versions
from .layers import Model
from .output import print_json, print_table, progress, tile_text
from .rivals.beside_vllm import compile_side_by_side, package_folder

TOKENS = (1, 64, 512, 4096)
# With no arguments, the usual quantised formats get one shape at one size for each form, and one of prefill.
SAMPLE_MODEL, SAMPLE_TOKENS = "qwen3-30b-a3b", (1, 16, 4096)
SAMPLE_FORMATS = ("fp8", "fp8_block128", "Q4_K", "Q6_K", "Q8_0", "int4", "mxfp4", "nvfp4")
TITLE = "Compile statistics, not speeds. Tiles are rows x columns x depth, warps, stages."
CASE = ("target", "model", "format", "tokens", "kernel", "tile")
FIGURES = (
    "shared bytes",
    "registers",
    "spills",
    "occupancy",
    "instructions",
    "matrix instruction",
    "load bits",
    "issue share",
    "before weights",
    "fences",
    "programs",
    "reads, even",
    "reads, skewed",
)


def run(options: argparse.Namespace) -> int:
    cases = _cases(options)
    if options.beside_vllm:
        return _beside_vllm(cases, options.json)
    with progress() as bar:
        findings = [
            each for found in bar.track(audit(cases), len(cases), description="Compiling") for each in found
        ]
    breached = [finding for finding in findings if finding.breaches]
    if options.json:
        print_json(
            {
                "passed": not breached,
                "versions": versions(),
                "kernels": list(map(dataclasses.asdict, findings)),
            }
        )
    else:
        # The small kernels are listed only when they breach a limit.
        print_table(
            TITLE, (*CASE, *FIGURES, ""), (_row(each) for each in findings if each.tile or each.breaches)
        )
        print(f"{len(findings)} kernels compiled, {len(breached)} in breach")
    return int(bool(breached))


def _cases(options: argparse.Namespace) -> list[Case]:
    runners = [runner_named(name) for name in options.device or AMD_TARGETS]
    for runner in runners:
        check_choice("--device", runner.device.name, PROFILES)
    formats = usual_formats() if options.format == ["all"] else options.format or [None]
    models = [Model(name, options) for name in options.models or MODELS]
    wanted = [
        (model, format, options.tokens or TOKENS, options.resident) for model in models for format in formats
    ]
    if not (options.models or options.format or options.beside_vllm):
        sample = Model(SAMPLE_MODEL, options)
        wanted += [
            (sample, format, options.tokens or SAMPLE_TOKENS, options.resident) for format in SAMPLE_FORMATS
        ]
        wanted.append((sample, "mxfp4", options.tokens or SAMPLE_TOKENS[:2], options.resident or 0.375))
    return [
        Case(
            runner.device,
            model.name,
            record.shape,
            record.routing or Routing(record.shape.top_k),
            tokens,
            resident=share,
        )
        for runner in runners
        for model, format, token_counts, share in wanted
        for record in model.records(runner, format)
        for tokens in token_counts
    ]


def _row(finding: Finding) -> list[object]:
    names = (
        finding.target,
        finding.model,
        finding.format,
        finding.tokens,
        finding.kernel,
        tile_text(finding.tile),
    )
    return [*names, *dataclasses.astuple(finding.statistics), "; ".join(finding.breaches)]


def _beside_vllm(cases: list[Case], as_json: bool) -> int:
    for case in cases:
        format = case.shape.up.format
        if (
            not (format.is_dense or format.is_fp8 or (format.family == "ggml" and format.is_packed))
            or format.shuffled
        ):
            raise ValueError(
                f"vLLM has no Triton kernel for {format.name}; use a dense, FP8 or ggml --format"
            )
    compare = functools.partial(compile_side_by_side, package_folder("vllm"))
    rows: list[tuple[list[object], Statistics]] = []
    with compiling_pool() as pool, progress() as bar:
        for case, both in zip(
            cases, bar.track(pool.map(compare, cases), len(cases), description="Compiling"), strict=True
        ):
            names = case.profile.arch, case.model, case.shape.up_format, case.tokens
            rival = "vLLM" if both.plugin_at_vllm_tile else "GGUF plugin"
            rows.append(([*names, rival, tile_text(both.vllm_tile)], both.vllm))
            if both.plugin_at_vllm_tile:
                rows.append(
                    ([*names, "plugin at vLLM's tile", tile_text(both.vllm_tile)], both.plugin_at_vllm_tile)
                )
            rows.append(([*names, "plugin", tile_text(both.plugin_tile)], both.plugin))
    if as_json:
        kernels = [
            dict(zip(CASE, names, strict=True), statistics=dataclasses.asdict(found)) for names, found in rows
        ]
        print_json({"versions": versions(), "kernels": kernels})
    else:
        print_table(
            TITLE,
            (*CASE, *FIGURES),
            ([*names, *dataclasses.astuple(found)] for names, found in rows),
        )
    return 0
