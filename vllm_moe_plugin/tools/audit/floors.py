"""`audit --beside-vllm`: our main loops beside vLLM's at the same tiles, and the floors that they keep."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...ops.backends.triton.cards import Profile
from ...ops.backends.triton.tiles import default_tiles
from ...ops.measure.samples import MODELS, in_format
from ...versions import versions
from ..output import print_json, print_table, progress
from .beside_vllm import Config, SideBySide, compile_side_by_side, tuned_configs
from .findings import Case, audit_case, compiling_pool
from .offline import meta_launches

# Both of its GEMMs are deep, so that no loop is unrolled away.
LOOP_MODEL, LOOP_TOKENS = "mixtral-8x7b", 512
SMALL_MODEL, SMALL_TOKENS, MOST_LAUNCHES = "qwen3-30b-a3b", 16, 4
MOST_ISSUE_SHARE = {
    ("gfx950", "mxfp4"): 0.6,
    **{("gfx942", format): 1.0 for format in ("int4", "mxfp4", "Q4_K")},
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


class Floor(NamedTuple):
    target: str
    what: str
    value: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.value <= self.limit


def run(profiles: Sequence[Profile], given: list[Case], options: argparse.Namespace) -> int:
    """`given` are the cases that the options name, if they name any."""
    for case in given:
        format = case.shape.up.format
        if format.shuffled or not (
            format.is_dense or format.is_fp8 or (format.family == "ggml" and format.is_packed)
        ):
            raise ValueError(
                f"vLLM has no Triton kernel for {format.name}; use a dense, FP8 or ggml --format"
            )
    jobs: list[tuple[Case, Config | None]] = [(case, None) for case in given]
    jobs = jobs or list(_tuned_cases(profiles, options.all_tiles))
    with compiling_pool() as pool, progress() as bar:
        floors = pool.map(_floors, [] if given else profiles)
        compiled = bar.track(
            pool.map(compile_side_by_side, *zip(*jobs, strict=True)), len(jobs), description="Compiling"
        )
        rows = [(case, each) for (case, _), both in zip(jobs, compiled, strict=True) for each in both]
        others = [floor for each in floors for floor in each]
    missed = sum(bool(misses(each)) for _, each in rows) + sum(not floor.holds for floor in others)
    if options.json:
        kernels = [_as_json(case, each) for case, each in rows]
        kept = [floor._asdict() | {"holds": floor.holds} for floor in others]
        print_json({"passed": not missed, "versions": versions(), "kernels": kernels, "floors": kept})
    else:
        header = (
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
        title = (
            "Compile statistics, not speeds. Each cell is ours / upstream's, for one step of the main loop."
        )
        print_table(title, header, (_row(case, each) for case, each in rows))
        if others:
            cells = ([*floor, "" if floor.holds else "missed"] for floor in others)
            print_table(
                f"With the default tiles, for {SMALL_MODEL}.", ("target", "", "", "at most", ""), cells
            )
        print(f"{len(rows)} loops compared, {missed} floors missed")
    return int(bool(missed) and not given)


def misses(both: SideBySide) -> list[str]:
    """Ours may take a tenth more, or four more, and hold one wave less."""
    ours, theirs = both.ours, both.theirs
    if ours.occupancy is None or theirs.occupancy is None or both.tile != both.our_tile:
        return []
    found = [
        name.replace("_", " ")
        for name in ("loop_vector_instructions", "loop_loads")
        if getattr(ours, name) > max(1.1 * getattr(theirs, name), getattr(theirs, name) + 4)
    ]
    return [*found, "occupancy"] if ours.occupancy < theirs.occupancy - 1 else found


def _case(profile: Profile, model: str, format: str, tokens: int) -> Case:
    shape, routing = MODELS[model]
    return Case(profile, model, in_format(shape, format, profile.fp8), routing, tokens)


def _tuned_cases(profiles: Sequence[Profile], every_tile: bool) -> Iterator[tuple[Case, Config | None]]:
    for profile in profiles:
        for format, sizes in PUBLISHED.get(profile.family, {}).items():
            own = ONLY_ON.get((profile.arch, format), [])
            configs = [_config(profile, *each) for each in (*sizes, *own)]
            tuned = tuned_configs(profile.arch, format).most_common(None if every_tile else COMMONEST)
            configs += [config for text, _ in tuned if (config := json.loads(text)) not in configs]
            yield from ((_case(profile, LOOP_MODEL, format, LOOP_TOKENS), config) for config in configs)


def _config(profile: Profile, rows: int, columns: int, depth: int, warps: int) -> Config:
    config = dict(BLOCK_SIZE_M=rows, BLOCK_SIZE_N=columns, BLOCK_SIZE_K=depth, GROUP_SIZE_M=1, SPLIT_K=1)
    config.update(num_warps=warps, num_stages=2, waves_per_eu=0)
    if profile.family == "cdna":
        config.update(
            matrix_instr_nonkdim=16, kpack=2 if profile.takes_kpack and rows * columns < 128 * 256 else 1
        )
    return config


def _floors(profile: Profile) -> list[Floor]:
    floors, launches = [], []
    for (arch, format), limit in MOST_ISSUE_SHARE.items():
        if arch == profile.arch:
            findings = audit_case(_case(profile, SMALL_MODEL, format, SMALL_TOKENS))
            share = max(each.statistics.issue_share or 0 for each in findings)
            floors.append(Floor(arch, f"issue share of {format} at {SMALL_TOKENS} tokens", share, limit))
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


def _as_json(case: Case, both: SideBySide) -> dict[str, Any]:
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
