"""Try every form's tiles, and hill-climb from the best tiles, for each token count, saving each step."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from ...ops.backends.base import Tiles
from ...ops.backends.plan import Span
from ...ops.backends.triton import config_with
from ...ops.backends.triton.cards import Profile
from ...ops.backends.triton.tiles import offered_tiles, why_unsound
from ...ops.backends.triton.tuning import Entry, read_entries, revision, save_entry
from ...ops.measure.contest import Entrant, contest
from ...ops.spec import Shape
from ...plan.plan import with_fusion
from ...plan.subject import Batch
from ..audit.assembly import statistics
from ..audit.findings import compiling_pool, violations
from ..audit.offline import compile_for, meta_launches
from ..bench.harness import Harness, Row
from ..bench.results import Result

TOKENS = (1, 16, 2048, 64, 4, 512, 8192, 128)  # the likeliest first, in case the budget ends early
GAIN = 0.98  # a smaller win is noise
BATCH = 8

# Which of the candidates compile within the card's limits.
Screen = Callable[[int, Sequence[Tiles]], Iterator[bool]]
# The candidate's time and the default's, side by side; None if the candidate's result is wrong.
RaceWithDefault = Callable[[int, Tiles], tuple[float, float] | None]


def neighbours(tiles: Tiles) -> Iterator[Tiles]:
    """Yield the tiles that are one change away. Each GEMM changes alone, so that it finds its own best."""
    for name in ("up", "down"):
        tile = getattr(tiles, name)
        changes = [
            {"non_temporal": not tile.non_temporal},
            {"pingpong": not tile.pingpong},
            {"kpack": 3 - tile.kpack},  # swaps 1 and 2
        ]
        for size in ("BLOCK_N", "BLOCK_K", "num_warps", "BLOCK_M", "split_k"):
            changes += [{size: getattr(tile, size) * 2}, {size: getattr(tile, size) // 2}]
        if name == "up":  # its waves share the depth, so there is one for each part
            changes += [{"split_k": waves, "num_warps": waves} for waves in (2, 4, 8)] + [{"split_k": 1}]
        changes += [{"num_stages": tile.num_stages + step} for step in (1, -1)]
        changes += [{"waves_per_eu": waves} for waves in (0, 2, 4)]
        changes += [{"matrix_instr_nonkdim": side} for side in (16, 32)]
        for change in changes:
            changed_tile = replace(tile, **change)
            yield replace(tiles, **{name: changed_tile})
    yield replace(tiles, fp8_activations=not tiles.fp8_activations)


def untried(entry: Entry, profile: Profile, earlier: Tiles | None) -> list[Tiles]:
    """List the sound tiles that an entry has yet to try, the most promising first.

    `earlier` is what was best with an earlier revision of the kernels.
    """
    default, *others = offered_tiles(entry.shape, entry.tokens, profile)
    best = entry.tiles or default
    candidates = [earlier] if earlier else []
    candidates += others
    for each in others:  # the best so far, with one GEMM's tile taken from another candidate
        candidates += [replace(best, up=each.up), replace(best, down=each.down)]
    candidates += neighbours(best)
    return [
        tiles
        for tiles in dict.fromkeys(candidates)
        if tiles not in (default, *entry.tried)
        and why_unsound(tiles, entry.shape, entry.tokens, profile) is None
    ]


def tune(
    shape: Shape,
    profile: Profile,
    token_counts: Sequence[int],
    seconds: float,
    screen: Screen,
    race: RaceWithDefault,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[Entry]:
    """Search for faster tiles at each token count, until the time or the candidates run out.

    It yields each token count's entry as it stands, and again after each candidate, once it is saved.
    """
    deadline = clock() + seconds
    stored = {entry.tokens: entry for entry in read_entries(profile) if entry.shape == shape}
    # Times of other kernels say nothing of these. Their best tiles are only the first to be tried.
    earlier = {tokens: entry.tiles for tokens, entry in stored.items() if entry.revision != revision()}
    fresh = {tokens: entry for tokens, entry in stored.items() if tokens not in earlier}
    queue = [fresh.get(tokens, Entry(shape, tokens, revision=revision())) for tokens in token_counts]
    yield from queue
    while queue and clock() < deadline:
        entry = queue.pop(0)
        candidates = untried(entry, profile, earlier.get(entry.tokens))[:BATCH]
        if not candidates:
            continue
        for tiles, fits in zip(candidates, screen(entry.tokens, candidates), strict=True):
            if clock() >= deadline:
                return
            entry = _after_race(entry, tiles, race(entry.tokens, tiles) if fits else None)
            save_entry(profile, entry)
            yield entry
        queue.append(entry)


def _after_race(entry: Entry, tiles: Tiles, times: tuple[float, float] | None) -> Entry:
    """Record that these tiles were tried, and keep them if they are clearly the best so far."""
    entry = replace(entry, tried=(*entry.tried, tiles))
    # Ratios to the default survive a change of clocks between runs; times do not.
    best = entry.tuned_us / entry.default_us if entry.tuned_us and entry.default_us else 1.0
    if times is None:
        return entry
    candidate_us, default_us = times
    if candidate_us / default_us > GAIN * best:
        return entry
    return replace(entry, tiles=tiles, tuned_us=candidate_us, default_us=default_us)


@contextlib.contextmanager
def screening(shape: Shape, profile: Profile) -> Iterator[Screen]:
    """Yield a function that says which candidates compile within the card's limits.

    Child processes compile side by side, and leave the results in Triton's cache for the race.
    """
    with compiling_pool() as pool:

        def screen(tokens: int, candidates: Sequence[Tiles]) -> Iterator[bool]:
            return pool.map(functools.partial(_fits, shape, profile, tokens), candidates)

        yield screen


def _fits(shape: Shape, profile: Profile, tokens: int, tiles: Tiles) -> bool:
    compile_for(profile)
    try:
        kernels = [launch.compile() for launch in meta_launches(shape, tokens, tiles, profile)]
    except Exception:  # Triton's passes raise several unrelated types
        return False
    return not any(violations(statistics(kernel), profile) for kernel in kernels)


def racing(harness: Harness) -> RaceWithDefault:
    """Return a race between some tiles and the default ones, on whole blocks as they would serve."""
    record = harness.record
    profile = harness.platform.profile

    @functools.lru_cache(maxsize=1)
    def batches(tokens: int) -> list[Batch]:
        return harness.layer.batches(tokens, skewed=True)

    def entrant(tokens: int, tiles: Tiles) -> Entrant[Row]:
        span = Span(tokens, (config_with(tiles, record.work, "tuning"),))
        blank = Result("", record.shape.formats, tokens, "skewed", "")
        return harness.entrant(blank, with_fusion(span, record, profile).kernels[0], batches(tokens))

    @functools.lru_cache(maxsize=1)
    def default(tokens: int) -> Entrant[Row]:
        return entrant(tokens, offered_tiles(record.shape, tokens, profile)[0])

    @torch.no_grad()
    def race(tokens: int, tiles: Tiles) -> tuple[float, float] | None:
        pair = [entrant(tokens, tiles), default(tokens)]
        timings = contest(pair, harness.clock(tokens)).timings
        if len(timings) < len(pair):
            return None
        return timings[pair[0]].median_us, timings[pair[1]].median_us

    return race
