"""Compile the tiles that we would launch, and hold the machine code to the card's limits."""

import contextlib
import math
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace

from ...ops.backends.base import Tile, Tiles
from ...ops.backends.triton.cards import Profile
from ...ops.backends.triton.forms import FORMS
from ...ops.backends.triton.launch import Launch
from ...ops.backends.triton.tiles import can_fuse, offered_tiles
from ...ops.block import BlockShape
from ...ops.formats import KINDS
from ...ops.measure import offload
from ...ops.spec import Routing, Shape
from .assembly import KernelStatistics, LoopStep, statistics, wait_violations
from .offline import block_launches, compile_for, dense_launches, meta_launches
from .traffic import read_ratios

DENSE = "dense"  # in place of a model's name: a packed matrix outside any MoE layer
# These hand their results to the host or to another program, so they need their fences.
FENCED = ("post", "collect", "gate_and_route")


@dataclass(frozen=True)
class Case:
    """A case is one layer to compile, for one card and one token count."""

    profile: Profile
    model: str
    shape: Shape
    routing: Routing
    tokens: int
    tiles: Tiles | None = None  # or the default
    resident: float | None = None  # the share in a pool, if the experts are offloaded
    candidates: bool = False  # all that the race would try, not only the default
    block: BlockShape | None = None  # if its fused kernels are to be compiled too


@dataclass(frozen=True)
class Finding:
    """A finding holds one compiled kernel's statistics, and the limits that it breaches."""

    target: str
    model: str
    format: str
    tokens: int
    kernel: str
    tile: Tile | None
    statistics: KernelStatistics
    violations: list[str] = field(default_factory=list)


def audit(cases: Iterable[Case], workers: int | None = None) -> Iterator[list[Finding]]:
    """Yield the findings of each case. Compiles run in child processes, whose Triton is ours to re-aim."""
    with compiling_pool(workers) as pool:
        yield from pool.map(audit_case, cases)


@contextlib.contextmanager
def compiling_pool(workers: int | None = None) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool of child processes in which Triton compiles, with its interpreter off."""
    workers = workers or min(16, len(os.sched_getaffinity(0)))
    interpreted = os.environ.get("TRITON_INTERPRET", "0")
    os.environ["TRITON_INTERPRET"] = "0"
    # Unpickling the formats and forms imports their modules, which registers any that are not ours.
    # They travel as the argument of an initializer, `len`, that does nothing with them.
    registered = [*KINDS.values(), *FORMS.values()]
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), len, (registered,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        os.environ["TRITON_INTERPRET"] = interpreted


def audit_case(case: Case) -> list[Finding]:
    """Compile a case's launches, and return what each one's machine code shows."""
    compile_for(case.profile)
    offered = [case.tiles] if case.tiles else offered_tiles(case.shape, case.tokens, case.profile)
    findings = {}
    for launch in _launches(case, offered if case.candidates else offered[:1]):
        tile = launch.gemm.tile if launch.gemm else None
        is_default = tile in (offered[0].up, offered[0].down)
        found, faults = _inspect(launch, case, is_default)
        finding = Finding(
            case.profile.arch, case.model, case.shape.formats, case.tokens, launch.name, tile, found, faults
        )
        findings[repr(finding)] = finding  # candidates share launches, and each is reported once
    return list(findings.values())


def _launches(case: Case, candidates: list[Tiles]) -> list[Launch]:
    """List every launch that a case makes with each of these tiles."""
    shape = case.shape
    profile = case.profile
    if case.model == DENSE:
        return dense_launches(shape, case.tokens, profile)
    if case.resident:
        launches, entries = offload.pool_launches(shape, case.resident)
        # The pool needs the ids before the schedule does, so the router has a launch of its own.
        launches += meta_launches(shape, case.tokens, candidates[0], profile, routing=case.routing)[:1]
        for tiles in candidates:
            launches += meta_launches(shape, case.tokens, tiles, profile, entries)
        return launches
    launches = []
    for tiles in candidates:
        if case.block and can_fuse(tiles, shape, case.block, case.tokens, profile):
            launches += block_launches(shape, case.routing, case.block, case.tokens, tiles, profile)
        launches += meta_launches(shape, case.tokens, tiles, profile, routing=case.routing)
    return launches


def _inspect(launch: Launch, case: Case, is_default: bool) -> tuple[KernelStatistics, list[str]]:
    """Return a launch's statistics and its breaches."""
    if launch.gemm:
        found = gemm_statistics(launch, case.tokens)
        # The race judges a candidate that spills. Others have measured some of those to be the fastest.
        gated = found if is_default else replace(found, spills=0)
        return found, violations(gated, case.profile) + _gemm_violations(found, launch)
    compiled = launch.compile()
    found = replace(statistics(compiled), programs=math.prod(launch.grid))
    gated = replace(found, fences=0) if launch.name in FENCED else found
    faults = violations(gated, case.profile)
    if launch.name == "collect" and case.profile.is_amd:
        faults += wait_violations(compiled.asm["amdgcn"])
    return found, faults


def gemm_statistics(launch: Launch, tokens: int) -> KernelStatistics:
    """Compile a GEMM's launch, and return its statistics with those of its main loop and its reads."""
    assert launch.gemm is not None
    tile = launch.gemm.tile
    problem = launch.gemm.problem
    depth, steps = FORMS[tile.form].depth_and_steps(tile, problem)
    # Lanes past a row's end issue instructions too, but bring no bytes.
    step = LoopStep(tile.BLOCK_N * depth * problem.gemm.format.value_bytes / steps, steps)
    # With a shared expert there are two loops over weights, and the assembly does not tell whose each is.
    found = statistics(launch.compile(), None if launch.shared else step)
    even, skewed = read_ratios(problem.shape, tokens, tile.BLOCK_M)
    return replace(found, programs=math.prod(launch.grid), read_ratio_even=even, read_ratio_skewed=skewed)


def violations(found: KernelStatistics, profile: Profile) -> list[str]:
    """List the card's limits that a kernel breaches.

    Only facts of the machine code count. What rests on a model of the card is reported, and is no breach.
    """
    faults = []
    if found.shared_bytes > profile.shared_bytes:
        faults.append(f"{found.shared_bytes} bytes of shared memory, of {profile.shared_bytes}")
    if found.spills:
        faults.append(f"{found.spills} spilled registers")
    if found.fences:
        faults.append(f"{found.fences} device-wide fences")
    return faults


def _gemm_violations(found: KernelStatistics, launch: Launch) -> list[str]:
    """List a GEMM's breaches of its form's own rules, and of the planner's bound on shared memory."""
    gemms = [gemm for gemm in (launch.gemm, launch.shared) if gemm is not None]
    form = FORMS[gemms[0].tile.form]
    problem = gemms[0].problem
    faults = form.violations(found, problem) if problem.profile.is_amd else []
    bound = max(form.shared_bytes(gemm.tile, gemm.problem) for gemm in gemms)
    if found.shared_bytes > bound:
        faults.append(f"{found.shared_bytes} bytes of shared memory, where the planner allows for {bound}")
    return faults
