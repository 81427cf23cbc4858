"""The command line of `vllm-moe audit`: choose the cases, and print the findings."""

import argparse
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...ops import Routing
from ...ops.backends.base import PROJECTION_EDGES
from ...ops.backends.triton.cards import AMD_TARGETS, PROFILES
from ...ops.checks import check_choice
from ...ops.formats import usual_formats
from ...ops.measure.samples import MODELS, in_format
from ...ops.spec import Shape
from ...runners import Platform, platform_named
from ...versions import versions
from ..layers import Model
from ..output import print_json, print_table, progress
from . import floors
from .findings import DENSE, Case, Finding, audit

TOKENS = (1, 64, 512, 4096)
# With no arguments, the usual quantised formats get one shape at one size for each form, and one of prefill.
SAMPLE_MODEL = "qwen3-30b-a3b"
SAMPLE_TOKENS = (1, 16, 4096)
SAMPLE_FORMATS = ("fp8", "fp8_block128", "Q4_K", "Q6_K", "Q8_0", "int4", "mxfp4", "nvfp4")
DENSE_SHAPE = Shape(1, 2048, 4096, 1, gated=False)
DENSE_FORMATS = ("Q4_K", "Q6_K", "Q8_0")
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


class _Request(NamedTuple):
    """A request asks for one model in one format, on every card."""

    model: Model
    format: str | None  # None for the model's own
    token_counts: Sequence[int]
    resident: float | None  # the share on the card, if the experts are offloaded


def run(options: argparse.Namespace) -> int:
    """Compile the cases that the options name, print the findings, and return the exit status."""
    cases = _cases(options)
    if options.beside_vllm:
        profiles = list(dict.fromkeys(case.profile for case in cases))
        names_cases = options.models or options.format or options.tokens
        return floors.run(profiles, cases if names_cases else [], options)
    findings: list[Finding] = []
    with progress() as bar:
        for found in bar.track(audit(cases), len(cases), description="Compiling"):
            findings += found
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
    """List what the options ask to have compiled: dense matrices first, then MoE layers."""
    platforms = [platform_named(name) for name in options.device or AMD_TARGETS]
    for platform in platforms:
        check_choice("--device", platform.profile.name, PROFILES)
    formats = usual_formats(slow=True) if options.format == ["all"] else options.format or [None]
    models = [Model(name, options) for name in options.models or MODELS if name != DENSE]
    is_default_audit = not (options.models or options.format or options.beside_vllm)

    cases = []
    if DENSE in options.models or is_default_audit:
        dense_formats = [format for format in formats if format] if options.format else DENSE_FORMATS
        dense_tokens = options.tokens or PROJECTION_EDGES
        for platform, format, tokens in itertools.product(platforms, dense_formats, dense_tokens):
            cases.append(Case(platform.profile, DENSE, in_format(DENSE_SHAPE, format), Routing(1), tokens))

    requests = [
        _Request(model, format, options.tokens or TOKENS, options.resident)
        for model in models
        for format in formats
    ]
    if is_default_audit:
        requests += _sample_requests(options)
    for platform, request in itertools.product(platforms, requests):
        cases += _cases_of(request, platform, options.all_tiles)
    return cases


def _sample_requests(options: argparse.Namespace) -> list[_Request]:
    """List the sample model in the usual quantised formats, and once more with its experts offloaded."""
    sample = Model(SAMPLE_MODEL, options)
    token_counts = options.tokens or SAMPLE_TOKENS
    requests = [_Request(sample, format, token_counts, options.resident) for format in SAMPLE_FORMATS]
    offloaded = _Request(sample, "mxfp4", options.tokens or SAMPLE_TOKENS[:2], options.resident or 0.375)
    return [*requests, offloaded]


def _cases_of(request: _Request, platform: Platform, all_tiles: bool) -> list[Case]:
    """Make a case for each kind of layer in the model, at each token count."""
    return [
        Case(
            platform.profile,
            request.model.name,
            record.shape,
            record.routing or Routing(record.shape.top_k),
            tokens,
            resident=request.resident,
            candidates=all_tiles,
            block=None if request.resident else record.block,
        )
        for record in request.model.records(platform, request.format)
        for tokens in request.token_counts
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
