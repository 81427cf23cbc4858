"""The tuning file of one kind of card, and the lookup that serving does in it."""

import dataclasses
import functools
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...files import UnusableFile, cache_folder, read_file, write_file
from ...spec import Shape
from ..base import Tile, Tiles
from .cards import Profile
from .defaults import default_tiles
from .tiles import is_decode, why_unsound

KIND, VERSION = "vllm-moe-plugin tuning", 2  # version 1 had no splits, no vector tiles and no `total`
# In doublings, summed over the sizes. Further away, the defaults know more than a tuned entry does.
MAX_DISTANCE = 2.0

logger = logging.getLogger("vllm.moe_plugin")


@dataclass(frozen=True)
class Entry:
    """The state of the search at one point. `tiles` is None while nothing has beaten the default."""

    shape: Shape
    tokens: int
    tiles: Tiles | None = None
    tried: tuple[Tiles, ...] = ()
    default_us: float | None = None
    tuned_us: float | None = None


def tuning_path(profile: Profile) -> Path:
    return cache_folder() / "tuning" / f"{profile.key}.json"


def read_entries(profile: Profile) -> list[Entry]:
    path = tuning_path(profile)
    content = read_file(path, KIND, VERSION)
    if content is None:
        return []
    if content.get("device") != profile.key:
        raise UnusableFile(f"{path} was tuned on {content.get('device')}, and this device is {profile.key}")
    try:
        return [_entry(stored) for stored in content["entries"]]
    except (KeyError, TypeError, ValueError) as error:
        raise UnusableFile(f"{path} has a damaged entry ({error!r})") from error


def _entry(stored: dict[str, Any]) -> Entry:
    def tiles(pair: list[list[int]]) -> Tiles:
        return Tiles(*(Tile(*sizes) for sizes in pair))

    entry = Entry(**stored)
    shape = Shape(**stored["shape"])
    if not all(type(size) is int and size > 0 for size in _sizes(shape, entry.tokens)):
        raise ValueError(f"sizes {_sizes(shape, entry.tokens)} are not all positive integers")
    best = tiles(stored["tiles"]) if stored["tiles"] else None
    return dataclasses.replace(entry, shape=shape, tiles=best, tried=tuple(map(tiles, stored["tried"])))


def save_entry(profile: Profile, entry: Entry) -> None:
    path = tuning_path(profile)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        others = [
            old for old in read_entries(profile) if (old.shape, old.tokens) != (entry.shape, entry.tokens)
        ]
        entries = [dataclasses.asdict(each) for each in (*others, entry)]
        write_file(path, KIND, VERSION, device=profile.key, entries=entries)
    forget()


def forget() -> None:
    _usable_entries.cache_clear()
    tiles_for.cache_clear()


@functools.cache
def _usable_entries(profile: Profile) -> list[Entry]:
    try:
        entries = read_entries(profile)
    except UnusableFile as error:
        logger.warning(
            "moe plugin: %s; using default tiles. Move it away and run `vllm-moe tune` again.", error
        )
        return []
    faults = {place: why for place, entry in enumerate(entries) if (why := _why_impossible(entry, profile))}
    if faults:
        logger.warning(
            "moe plugin: %s has %d impossible entries (%s); using default tiles for them. Move it away "
            "and run `vllm-moe tune` again.",
            tuning_path(profile),
            len(faults),
            next(iter(faults.values())),
        )
    return [entry for place, entry in enumerate(entries) if place not in faults]


def _why_impossible(entry: Entry, profile: Profile) -> str | None:
    try:
        return entry.tiles and why_unsound(entry.tiles, entry.shape, entry.tokens, profile)
    except (KeyError, TypeError, ValueError) as error:  # an unknown format or dtype
        return repr(error)


@functools.lru_cache(maxsize=4096)
def tiles_for(shape: Shape, tokens: int, profile: Profile) -> tuple[Tiles, str]:
    """The tiles to launch, and where they came from."""

    def distance(entry: Entry) -> float:
        if _kind(entry.shape, entry.tokens) != _kind(shape, tokens):
            return math.inf
        pairs = zip(_sizes(entry.shape, entry.tokens), _sizes(shape, tokens), strict=True)
        return sum(abs(math.log2(theirs / ours)) for theirs, ours in pairs)

    nearest = min(_usable_entries(profile), key=distance, default=None)
    near = nearest is not None and distance(nearest) <= MAX_DISTANCE
    if near and nearest and nearest.tiles and why_unsound(nearest.tiles, shape, tokens, profile) is None:
        return nearest.tiles, "tuned" if nearest.shape == shape else "tuned for a nearby shape"
    return default_tiles(shape, tokens, profile), "default"


def _kind(shape: Shape, tokens: int) -> tuple[object, ...]:
    return shape.dtype, shape.up_format, shape.down_format, shape.fp8_encoding, shape.gated, is_decode(tokens)


def _sizes(shape: Shape, tokens: int) -> tuple[int, ...]:
    return shape.experts, shape.hidden, shape.width, shape.top_k, shape.ranks, tokens
