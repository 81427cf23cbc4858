"""`audit --beside-vllm`: our main loops beside vLLM's at the same tiles, and the floors that they keep."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ops.backends.triton.cards import Profile
from ...ops.backends.triton.tiles import default_tiles
from ...ops.measure.samples import MODELS, in_format
from ...versions import versions
from ..output import print_json, print_table, progress
from .beside_vllm import SideBySide, VllmTile, compile_side_by_side, tuned_configs
from .findings import Case, audit_case, compiling_pool
from .offline import meta_launches

# Both of its GEMMs are deep, so that no loop is unrolled away.
LOOP_MODEL = "mixtral-8x7b"
LOOP_TOKENS = 512
SMALL_MODEL = "qwen3-30b-a3b"
SMALL_TOKENS = 16
MOST_LAUNCHES = 4
MOST_ISSUE_SHARE = {
    ("gfx950", "mxfp4"): 0.6,
    ("gfx942", "int4"): 1.0,
    ("gfx942", "mxfp4"): 1.0,
    ("gfx942", "Q4_K"): 1.0,
}
# What others run on each family of cards: BLOCK_M, BLOCK_N, BLOCK_K and warps.
PUBLISHED = {
    "cdna": {
        "bf16": [(16, 64, 128, 4), (128, 128, 64, 8), (256, 256, 64, 8)],
        "fp8": [(16, 64, 256, 4), (128, 128, 128, 8), (128, 256, 128, 8)],
        "fp8_block128": [(16, 128, 128, 8), (128, 128, 128, 8)],
    },
    "rdna": {
        "bf16": [(16, 64, 128, 4), (64, 128, 32, 4)],
        "fp8": [(16, 128, 128, 8)],
        "fp8_block128": [(16, 128, 128, 8), (32, 128, 128, 4)],
    },
}
ONLY_ON = {("gfx950", "fp8"): [(256, 256, 128, 8)]}
COMMONEST = 3  # of the tuned tiles for each card and format
TITLE = "Compile statistics, not speeds. Each cell is ours / upstream's, for one step of the main loop."
HEADER = (
    "target",
    "format",
    "kernel",
    "tile",
    "vector instructions",
    "loads",
    "occupancy",
    "issue share",
    "",
)


class Floor(NamedTuple):
    """A floor is a figure of our kernels on one card, with the limit that it must not exceed."""

    target: str
    what: str
    value: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.value <= self.limit


def run(profiles: Sequence[Profile], given: list[Case], options: argparse.Namespace) -> int:
    """Compare our loops with vLLM's, print the result, and return the exit status.

    `given` are the cases that the options name, if they name any. Those are only reported, and never fail.
    """
    for case in given:
        format = case.shape.up.format
        is_ggml = format.family == "ggml" and format.is_packed
        if format.shuffled or not (format.is_dense or format.is_fp8 or is_ggml):
            raise ValueError(
                f"vLLM has no Triton kernel for {format.name}; use a dense, FP8 or ggml --format"
            )
    jobs: list[tuple[Case, VllmTile | None]] = [(case, None) for case in given]
    jobs = jobs or list(_tuned_cases(profiles, options.all_tiles))
    with compiling_pool() as pool, progress() as bar:
        floors_by_card = pool.map(_floors, [] if given else profiles)
        cases = [case for case, _ in jobs]
        configs = [config for _, config in jobs]
        compiled = pool.map(compile_side_by_side, cases, configs)
        rows = []
        for case, gemms in zip(cases, bar.track(compiled, len(jobs), description="Compiling"), strict=True):
            rows += [(case, each) for each in gemms]
        floors = [floor for of_one_card in floors_by_card for floor in of_one_card]
    missed = sum(bool(misses(each)) for _, each in rows)
    missed += sum(not floor.holds for floor in floors)
    if options.json:
        kernels = [_as_json(case, each) for case, each in rows]
        kept = [floor._asdict() | {"holds": floor.holds} for floor in floors]
        print_json({"passed": not missed, "versions": versions(), "kernels": kernels, "floors": kept})
    else:
        _print_tables(rows, floors)
        print(f"{len(rows)} loops compared, {missed} floors missed")
    return 1 if missed and not given else 0


def _print_tables(rows: list[tuple[Case, SideBySide]], floors: list[Floor]) -> None:
    print_table(TITLE, HEADER, (_row(case, each) for case, each in rows))
    if floors:
        cells = ([*floor, "" if floor.holds else "missed"] for floor in floors)
        print_table(f"With the default tiles, for {SMALL_MODEL}.", ("target", "", "", "at most", ""), cells)


def misses(both: SideBySide) -> list[str]:
    """Name the figures in which our loop is too far behind upstream's.

    Ours may take a tenth more instructions or loads, or four more, and hold one wave less.
    """
    ours = both.ours
    theirs = both.theirs
    if ours.occupancy is None or theirs.occupancy is None or both.tile != both.our_tile:
        return []
    found = []
    for name in ("loop_vector_instructions", "loop_loads"):
        their_count = getattr(theirs, name)
        allowed = max(1.1 * their_count, their_count + 4)
        if getattr(ours, name) > allowed:
            found.append(name.replace("_", " "))
    if ours.occupancy < theirs.occupancy - 1:
        found.append("occupancy")
    return found


def _case(profile: Profile, model: str, format: str, tokens: int) -> Case:
    shape, routing = MODELS[model]
    return Case(profile, model, in_format(shape, format, profile.fp8), routing, tokens)


def _tuned_cases(profiles: Sequence[Profile], every_tile: bool) -> Iterator[tuple[Case, VllmTile | None]]:
    """Yield a case for each tile that others have published, or that vLLM has tuned, for these cards."""
    for profile in profiles:
        for format, sizes in PUBLISHED.get(profile.family, {}).items():
            own = ONLY_ON.get((profile.arch, format), [])
            configs = [_config(profile, *each) for each in (*sizes, *own)]
            tuned = tuned_configs(profile.arch, format).most_common(None if every_tile else COMMONEST)
            commonest = [json.loads(text) for text, _ in tuned]
            configs += [config for config in commonest if config not in configs]
            for config in configs:
                yield _case(profile, LOOP_MODEL, format, LOOP_TOKENS), config


def _config(profile: Profile, rows: int, columns: int, depth: int, warps: int) -> VllmTile:
    config = dict(BLOCK_SIZE_M=rows, BLOCK_SIZE_N=columns, BLOCK_SIZE_K=depth, GROUP_SIZE_M=1, SPLIT_K=1)
    config.update(num_warps=warps, num_stages=2, waves_per_eu=0)
    if profile.family == "cdna":
        kpack = 2 if profile.takes_kpack and rows * columns < 128 * 256 else 1
        config.update(matrix_instr_nonkdim=16, kpack=kpack)
    return config


def _floors(profile: Profile) -> list[Floor]:
    """Measure a card's floors: the issue share of 4-bit formats, and the launches of a small batch."""
    floors = []
    for (arch, format), limit in MOST_ISSUE_SHARE.items():
        if arch == profile.arch:
            findings = audit_case(_case(profile, SMALL_MODEL, format, SMALL_TOKENS))
            share = max(each.statistics.issue_share or 0 for each in findings)
            floors.append(Floor(arch, f"issue share of {format} at {SMALL_TOKENS} tokens", share, limit))
    launches = []
    for format in ("bf16", "fp8", "fp8_block128", "int4", "mxfp4", "Q4_K"):
        for tokens in range(1, SMALL_TOKENS + 1):
            case = _case(profile, SMALL_MODEL, format, tokens)
            tiles = default_tiles(case.shape, tokens, profile)
            launches.append(len(meta_launches(case.shape, tokens, tiles, profile, routing=case.routing)))
    what = f"launches after the gate, up to {SMALL_TOKENS} tokens"
    return [*floors, Floor(profile.arch, what, max(launches), MOST_LAUNCHES)]


def _row(case: Case, both: SideBySide) -> list[object]:
    names = ("loop_vector_instructions", "loop_loads", "occupancy", "issue_share")
    cells = (f"{getattr(both.ours, name)} / {getattr(both.theirs, name)}" for name in names)
    tile = both.tile if both.tile == both.our_tile else f"{both.our_tile} / {both.tile}"
    return [case.profile.arch, case.shape.formats, both.kernel, tile, *cells, ", ".join(misses(both))]


def _as_json(case: Case, both: SideBySide) -> dict[str, object]:
    return {
        "target": case.profile.arch,
        "model": case.model,
        "format": case.shape.formats,
        "tokens": case.tokens,
        "kernel": both.kernel,
        "tile": dataclasses.asdict(both.our_tile),
        "statistics": dataclasses.asdict(both.ours),
        "upstream": {"tile": dataclasses.asdict(both.tile), "statistics": dataclasses.asdict(both.theirs)},
        "misses": misses(both),
    }
