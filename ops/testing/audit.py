"""Compile the tiles that we would launch, and hold the machine code to the card's limits."""

import contextlib
import math
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

from ..backends.base import Tile, Tiles
from ..backends.triton.cards import Profile
from ..backends.triton.defaults import default_tiles
from ..backends.triton.launch import Launch
from ..backends.triton.routing import FusedRouter
from ..backends.triton.tiles import VECTOR, form_of, vector_steps
from ..formats import KINDS
from ..spec import Routing, Shape
from . import offload
from .assembly import Statistics, statistics
from .limits import gemm_breaches, resource_breaches
from .offline import compile_for, meta_launches
from .traffic import read_ratios


@dataclass(frozen=True)
class Case:
    profile: Profile
    model: str
    shape: Shape
    routing: Routing
    tokens: int
    tiles: Tiles | None = None
    resident: float | None = None  # the share in a pool, if the experts are offloaded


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
    logits = torch.empty(tokens, shape.id_count, device="meta")
    bias = logits[0] if case.routing.scoring == "sigmoid" else None
    router = FusedRouter(case.routing).launch(logits, bias)

    pooling, places = offload.meta_launches(shape, case.resident) if case.resident else ([], None)

    findings = []
    for launch in (router, *pooling, *meta_launches(shape, tokens, tiles, profile, places)):
        stage = launch.name.partition("_")[2]
        tile = getattr(tiles, stage) if stage in Tiles._fields else None
        if tile is None:
            found = replace(statistics(launch.compile()), programs=math.prod(launch.grid))
            breaches = resource_breaches(found, profile)
            breaches += [f"{found.fences} device-wide fences"] * bool(case.resident and found.fences)
        else:
            found = gemm_statistics(launch, tiles, shape, tokens)
            breaches = gemm_breaches(found, tile, getattr(shape, stage), shape, tokens, profile)
        findings.append(
            Finding(profile.arch, case.model, shape.formats, tokens, launch.name, tile, found, breaches)
        )
    return findings


def gemm_statistics(launch: Launch, tiles: Tiles, shape: Shape, tokens: int) -> Statistics:
    second = launch.name.endswith("_down")
    tile, gemm = tiles[second], (shape.up, shape.down)[second]
    depth, steps = gemm.depth // tile.splits, math.ceil(gemm.depth / tile.splits / tile.depth)
    if form_of(tiles) == VECTOR:
        depth, steps = depth * (shape.top_k if second else 1), vector_steps(tiles, shape)[second]
    # Lanes past a row's end issue instructions too, but bring no bytes.
    found = statistics(launch.compile(), tile.columns * depth * gemm.format.value_bytes / steps, steps)
    even, skewed = read_ratios(shape, tokens, tile.rows)
    return replace(found, programs=math.prod(launch.grid), read_ratio_even=even, read_ratio_skewed=skewed)
