"""Compile the tiles that we would launch, and hold the machine code to the card's limits."""

import contextlib
import math
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace

from ..backends.base import Tile, Tiles
from ..backends.triton.cards import Profile
from ..backends.triton.forms import FORMS
from ..backends.triton.launch import BoundGemm, Launch
from ..backends.triton.tiles import offered_tiles
from ..formats import KINDS
from ..spec import Routing, Shape
from . import offload
from .assembly import Statistics, Step, statistics, wait_breaches
from .offline import compile_for, dense_launches, meta_launches
from .traffic import read_ratios

DENSE = "dense"  # in place of a model's name: a packed matrix outside any MoE layer
HANDOVER = ("post", "collect")  # they talk to the host, so they need their fences


@dataclass(frozen=True)
class Case:
    profile: Profile
    model: str
    shape: Shape
    routing: Routing
    tokens: int
    tiles: Tiles | None = None  # or the default
    resident: float | None = None  # the share in a pool, if the experts are offloaded
    candidates: bool = False  # all that the race would try, not only the default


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
    interpreted, os.environ["TRITON_INTERPRET"] = os.environ.get("TRITON_INTERPRET", "0"), "0"
    # Unpickling the formats and forms imports their modules, which registers any that are not ours.
    registered = [*KINDS.values(), *FORMS.values()]
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), len, (registered,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        os.environ["TRITON_INTERPRET"] = interpreted


def audit_case(case: Case) -> list[Finding]:
    profile, shape, tokens = case.profile, case.shape, case.tokens
    compile_for(profile)
    offered = [case.tiles] if case.tiles else offered_tiles(shape, tokens, profile)
    launches, entries = (
        offload.meta_launches(shape, case.resident, profile.is_amd) if case.resident else ([], None)
    )
    if case.resident:  # the pool needs the ids before the schedule does
        launches += meta_launches(shape, tokens, offered[0], profile, routing=case.routing)[:1]
    if case.model == DENSE:
        launches = dense_launches(shape, tokens, profile)
    for tiles in offered[: 0 if case.model == DENSE else None if case.candidates else 1]:
        launches += meta_launches(
            shape, tokens, tiles, profile, entries, None if case.resident else case.routing
        )

    findings = {}
    for launch in launches:
        tile = launch.gemm and launch.gemm.tile
        if launch.gemm:
            found = gemm_statistics(launch, tokens)
            # The race judges a candidate that spills. Others have measured some of those to be the fastest.
            gated = found if tile in (offered[0].up, offered[0].down) else replace(found, spills=0)
            faults = breaches(gated, profile) + _gemm_breaches(found, launch.gemm)
        else:
            found = replace(statistics(compiled := launch.compile()), programs=math.prod(launch.grid))
            faults = breaches(replace(found, fences=0) if launch.name in HANDOVER else found, profile)
            if launch.name == "collect" and profile.is_amd:
                faults += wait_breaches(compiled.asm["amdgcn"])
        finding = Finding(profile.arch, case.model, shape.formats, tokens, launch.name, tile, found, faults)
        findings[repr(finding)] = finding
    return list(findings.values())


def gemm_statistics(launch: Launch, tokens: int) -> Statistics:
    assert launch.gemm is not None
    tile, problem = launch.gemm.tile, launch.gemm.problem
    depth, steps = FORMS[tile.form].depth_and_steps(tile, problem)
    # Lanes past a row's end issue instructions too, but bring no bytes.
    step = Step(tile.BLOCK_N * depth * problem.gemm.format.value_bytes / steps, steps)
    found = statistics(launch.compile(), step)
    even, skewed = read_ratios(problem.shape, tokens, tile.BLOCK_M)
    return replace(found, programs=math.prod(launch.grid), read_ratio_even=even, read_ratio_skewed=skewed)


def breaches(found: Statistics, profile: Profile) -> list[str]:
    """Only facts of the machine code. What rests on a model of the card is reported, and is no breach."""
    faults = {
        f"{found.shared_bytes} bytes of shared memory, of {profile.shared_bytes}": (
            found.shared_bytes > profile.shared_bytes
        ),
        f"{found.spills} spilled registers": found.spills,
        f"{found.fences} device-wide fences": found.fences,
    }
    return [fault for fault, present in faults.items() if present]


def _gemm_breaches(found: Statistics, gemm: BoundGemm) -> list[str]:
    form, problem = FORMS[gemm.tile.form], gemm.problem
    faults = form.breaches(found, problem) if problem.profile.is_amd else []
    if found.shared_bytes > (bound := form.shared_bytes(gemm.tile, problem)):
        faults.append(f"{found.shared_bytes} bytes of shared memory, where the planner allows for {bound}")
    return faults
