"""Try the other form, and hill-climb from the best tiles, one token count after another, saving each step."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from triton import OutOfResources

from ..backends.base import Tile, Tiles
from ..backends.triton.cards import Profile
from ..backends.triton.defaults import default_tiles, other_tiles
from ..backends.triton.launches import BoundExperts
from ..backends.triton.tiles import kernel_with, why_unsound
from ..backends.triton.tuning import Entry, read_entries, save_entry
from ..front import route
from ..spec import Shape
from .assembly import statistics
from .audit import compiling_pool
from .bench import Workload
from .compare import row_error, spread_rows
from .limits import resource_breaches
from .offline import compile_for, meta_launches
from .timing import time_side_by_side

TOKENS = (1, 16, 2048, 64, 4, 512, 8192, 128)  # the likeliest first, in case the budget ends early
GAIN = 0.98  # a smaller win is noise
BATCH = 8

# Which of the candidates compile within the card's limits.
Screen = Callable[[int, Sequence[Tiles]], Iterator[bool]]
# The candidate's time and the default's, side by side; None if the candidate's result is wrong.
Race = Callable[[int, Tiles], tuple[float, float] | None]


def neighbours(tiles: Tiles) -> Iterator[Tiles]:
    for size in ("columns", "depth", "warps", "rows", "stages", "splits"):
        for name in Tiles._fields:
            tile: Tile = getattr(tiles, name)
            now = getattr(tile, size)
            for value in (now + 1, now - 1) if size == "stages" else (now * 2, now // 2):
                yield tiles._replace(**{name: tile._replace(**{size: value})})


def untried(entry: Entry, profile: Profile) -> list[Tiles]:
    default = default_tiles(entry.shape, entry.tokens, profile)
    return [
        tiles
        for tiles in dict.fromkeys(
            [*other_tiles(entry.shape, entry.tokens, profile), *neighbours(entry.tiles or default)]
        )
        if tiles not in (default, *entry.tried)
        and why_unsound(tiles, entry.shape, entry.tokens, profile) is None
    ]


def tune(
    shape: Shape,
    profile: Profile,
    token_counts: Sequence[int],
    seconds: float,
    screen: Screen,
    race: Race,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[Entry]:
    """Yields each token count's entry as it stands, and again after each candidate, once it is saved."""
    deadline = clock() + seconds
    stored = {entry.tokens: entry for entry in read_entries(profile) if entry.shape == shape}
    queue = [stored.get(tokens, Entry(shape, tokens)) for tokens in token_counts]
    yield from queue
    while queue and clock() < deadline:
        entry = queue.pop(0)
        candidates = untried(entry, profile)[:BATCH]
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
    entry = replace(entry, tried=(*entry.tried, tiles))
    # Ratios to the default survive a change of clocks between runs; times do not.
    best = entry.tuned_us / entry.default_us if entry.tuned_us and entry.default_us else 1.0
    if times is None or times[0] / times[1] > GAIN * best:
        return entry
    return replace(entry, tiles=tiles, tuned_us=times[0], default_us=times[1])


@contextlib.contextmanager
def screening(shape: Shape, profile: Profile) -> Iterator[Screen]:
    """Child processes compile side by side, and leave the results in Triton's cache for the race."""
    with compiling_pool() as pool:
        yield lambda tokens, candidates: pool.map(
            functools.partial(_fits, shape, profile, tokens), candidates
        )


def _fits(shape: Shape, profile: Profile, tokens: int, tiles: Tiles) -> bool:
    compile_for(profile)
    try:
        kernels = [launch.compile() for launch in meta_launches(shape, tokens, tiles, profile)]
    except Exception:  # Triton's passes raise several unrelated types
        return False
    return not any(resource_breaches(statistics(kernel), profile) for kernel in kernels)


def racing(work: Workload, profile: Profile) -> Race:
    @functools.lru_cache(maxsize=1)
    def inputs(tokens: int) -> tuple[list[tuple[torch.Tensor, ...]], torch.Tensor]:
        batches = work.batches(tokens, skewed=True)
        routed = [(x, *route(logits, work.routing, work.bias, "torch")) for x, logits in batches]
        return list(routed), work.expected(*batches[0])

    def calls(tokens: int, tiles: Tiles) -> list[Callable[[], torch.Tensor]]:
        kernel = kernel_with(tiles, work.shape, tokens, profile)
        return [
            functools.partial(BoundExperts(experts, work.shape, profile, kernel), *batch)
            for experts, batch in zip(work.copies, inputs(tokens)[0], strict=False)
        ]

    def race(tokens: int, tiles: Tiles) -> tuple[float, float] | None:
        candidate, default = calls(tokens, tiles), calls(tokens, default_tiles(work.shape, tokens, profile))
        error = math.inf
        with contextlib.suppress(OutOfResources):
            error = row_error(spread_rows(candidate[0]()), inputs(tokens)[1])
        if error > work.tolerance():
            return None
        ours, theirs = time_side_by_side([candidate, default], work.device)
        return ours.median_us, theirs.median_us

    return race
