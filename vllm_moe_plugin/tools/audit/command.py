import argparse
import dataclasses

from ...ops import Routing
from ...ops.backends.base import PROJECTION_EDGES
from ...ops.backends.triton.cards import AMD_TARGETS, PROFILES
from ...ops.checks import check_choice
from ...ops.formats import usual_formats
from ...ops.measure.samples import MODELS, in_format
from ...ops.spec import Shape
from ...runners import platform_named
from ...versions import versions
from ..layers import Model
from ..output import print_json, print_table, progress
from . import floors
from .findings import DENSE, Case, Finding, audit

TOKENS = (1, 64, 512, 4096)
# With no arguments, the usual quantised formats get one shape at one size for each form, and one of prefill.
SAMPLE_MODEL, SAMPLE_TOKENS = "qwen3-30b-a3b", (1, 16, 4096)
SAMPLE_FORMATS = ("fp8", "fp8_block128", "Q4_K", "Q6_K", "Q8_0", "int4", "mxfp4", "nvfp4")
DENSE_SHAPE, DENSE_FORMATS = Shape(1, 2048, 4096, 1, gated=False), ("Q4_K", "Q6_K", "Q8_0")
TITLE = "Compile statistics, not speeds. Tiles are BLOCK_M x BLOCK_N x BLOCK_K, warps, stages."
CASE = ("target", "model", "format", "tokens", "kernel", "tile")
FIGURES = (
    "shared bytes",
    "registers",
    "spills",
    "occupancy",
    "instructions",
    "matrix instruction",
    "load bits",
    "loop vector",
    "loop loads",
    "loop matrix",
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
        profiles = list(dict.fromkeys(case.profile for case in cases))
        return floors.run(
            profiles, cases if options.models or options.format or options.tokens else [], options
        )
    with progress() as bar:
        findings = [
            each for found in bar.track(audit(cases), len(cases), description="Compiling") for each in found
        ]
    breached = [finding for finding in findings if finding.violations]
    if options.json:
        print_json(
            {
                "passed": not breached,
                "versions": versions(),
                "kernels": [_as_json(finding) for finding in findings],
            }
        )
    else:
        # The small kernels are listed only when they breach a limit.
        print_table(
            TITLE, (*CASE, *FIGURES, ""), (_row(each) for each in findings if each.tile or each.violations)
        )
        print(f"{len(findings)} kernels compiled, {len(breached)} in breach")
    return int(bool(breached))


def _cases(options: argparse.Namespace) -> list[Case]:
    platforms = [platform_named(name) for name in options.device or AMD_TARGETS]
    for platform in platforms:
        check_choice("--device", platform.profile.name, PROFILES)
    formats = usual_formats(slow=True) if options.format == ["all"] else options.format or [None]
    models = [Model(name, options) for name in options.models or MODELS if name != DENSE]
    asked = DENSE in options.models or not (options.models or options.format or options.beside_vllm)
    dense = [
        Case(platform.profile, DENSE, in_format(DENSE_SHAPE, format), Routing(1), tokens)
        for platform in platforms
        for format in (filter(None, formats) if options.format else DENSE_FORMATS)
        for tokens in (options.tokens or PROJECTION_EDGES) * asked
    ]
    wanted = [
        (model, format, options.tokens or TOKENS, options.resident) for model in models for format in formats
    ]
    if not (options.models or options.format or options.beside_vllm):
        sample = Model(SAMPLE_MODEL, options)
        wanted += [
            (sample, format, options.tokens or SAMPLE_TOKENS, options.resident) for format in SAMPLE_FORMATS
        ]
        wanted.append((sample, "mxfp4", options.tokens or SAMPLE_TOKENS[:2], options.resident or 0.375))
    return dense + [
        Case(
            platform.profile,
            model.name,
            record.shape,
            record.routing or Routing(record.shape.top_k),
            tokens,
            resident=share,
            candidates=options.all_tiles,
            block=None if share else record.block,
        )
        for platform in platforms
        for model, format, token_counts, share in wanted
        for record in model.records(platform, format)
        for tokens in token_counts
    ]


def _row(finding: Finding) -> list[object]:
    names = (
        finding.target,
        finding.model,
        finding.format,
        finding.tokens,
        finding.kernel,
        finding.tile,
    )
    return [*names, *dataclasses.astuple(finding.statistics), "; ".join(finding.violations)]


def _as_json(finding: Finding) -> dict[str, object]:
    fields = dataclasses.asdict(finding)
    fields["breaches"] = fields.pop("violations")  # the key that users' scripts read
    return fields
