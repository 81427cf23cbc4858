"""Compile the tiles that we would launch, and hold the machine code to the card's limits."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from unittest import mock

import torch

from ..backends.base import Tile, Tiles
from ..backends.triton.cards import Profile
from ..backends.triton.defaults import default_tiles
from ..backends.triton.routing import router_launch
from ..backends.triton.tiles import multiplies_in_fp8, shared_bytes
from ..formats import KINDS
from ..spec import Gemm, Routing, Shape
from .offline import Statistics, compile_for, meta_launches, statistics


@dataclass(frozen=True)
class Case:
    profile: Profile
    model: str
    shape: Shape
    routing: Routing
    tokens: int
    tiles: Tiles | None = None


@dataclass(frozen=True)
class Finding:
    target: str
    model: str
    format: str
    tokens: int
    kernel: str
    tile: Tile | None
    statistics: Statistics
    breaches: list[str] = field(default_factory=list)


def audit(cases: Iterable[Case], workers: int | None = None) -> Iterator[list[Finding]]:
    """One list for each case. Compiles run in child processes, whose Triton is ours to re-aim."""
    with compiling_pool(workers) as pool:
        yield from pool.map(audit_case, cases)


@contextlib.contextmanager
def compiling_pool(workers: int | None = None) -> Iterator[ProcessPoolExecutor]:
    workers = workers or min(16, len(os.sched_getaffinity(0)))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        # Unpickling the formats' classes imports their modules, which registers any that are not ours.
        pool = ProcessPoolExecutor(
            workers, multiprocessing.get_context("spawn"), len, (list(KINDS.values()),)
        )
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def audit_case(case: Case) -> list[Finding]:
    profile, shape, tokens = case.profile, case.shape, case.tokens
    compile_for(profile)
    tiles = case.tiles or default_tiles(shape, tokens, profile)
    logits = torch.empty(tokens, shape.experts * shape.ranks, device="meta")
    bias = logits[0] if case.routing.scoring == "sigmoid" else None
    router = router_launch(logits, case.routing, bias)

    findings = []
    for launch in (router, *meta_launches(shape, tokens, tiles, profile)):
        found = statistics(launch.compile())
        breaches = resource_breaches(found, profile)
        stage = launch.name.partition("_")[2]
        tile = getattr(tiles, stage) if stage in Tiles._fields else None
        if tile is not None:
            breaches += _gemm_breaches(found, tile, getattr(shape, stage), case)
        findings.append(
            Finding(profile.arch, case.model, shape.up_format, tokens, launch.name, tile, found, breaches)
        )
    return findings


def resource_breaches(found: Statistics, profile: Profile) -> list[str]:
    breaches = []
    if found.shared_bytes > profile.shared_bytes:
        breaches.append(f"{found.shared_bytes} bytes of shared memory, of {profile.shared_bytes}")
    if found.spills:
        breaches.append(f"{found.spills} spilled registers")
    return breaches


def _gemm_breaches(found: Statistics, tile: Tile, gemm: Gemm, case: Case) -> list[str]:
    profile, shape = case.profile, case.shape
    breaches = []
    bound = shared_bytes(tile, gemm, shape, case.tokens, profile)
    if found.shared_bytes > bound:
        breaches.append(f"{found.shared_bytes} bytes of shared memory, where the planner allows for {bound}")
    if profile.family == "nvidia":
        return breaches
    # RDNA has no fp32 matrix instruction.
    if not found.matrix_instruction and (shape.dtype != "fp32" or profile.family == "cdna"):
        breaches.append("no matrix instruction")
    in_fp8 = any(mark in found.matrix_instruction for mark in ("fp8", "f8f6f4"))
    if multiplies_in_fp8(shape, case.tokens, profile) and not in_fp8:
        breaches.append(f"{found.matrix_instruction} in place of an FP8 matrix instruction")
    # A load is no wider than the alignment of the format's blocks or rows.
    unit = gemm.format.block_bytes or int(gemm.depth * gemm.format.value_bytes)
    widest = min(128, 8 * (unit & -unit))
    if (found.weight_load_bits or 0) < widest:
        breaches.append(f"{found.weight_load_bits}-bit weight loads, where {widest} are possible")
    return breaches
