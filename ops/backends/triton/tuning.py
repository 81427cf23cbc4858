"""The tuning file of one kind of card, and the lookup that serving does in it."""

import dataclasses
import functools
import hashlib
import logging
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...files import UnusableFile, cache_folder, read_file, validated, write_file
from ...spec import Shape
from ..base import DECODE_TOKENS, Tile, Tiles
from .cards import Profile
from .problem import can_multiply_in_fp8
from .tiles import why_unsound

KIND = "vllm-moe-plugin tuning"
VERSION = 3
# How far a layer may be from a tuned one and still take its tiles, in doublings summed over the sizes.
# Further away, the defaults know more than a tuned entry does.
MAX_DISTANCE = 2.0

logger = logging.getLogger("vllm.moe_plugin")


@dataclass(frozen=True)
class Entry:
    """An entry is the state of the search for one shape and token count.

    `tiles` is None while nothing has beaten the default.
    """

    shape: Shape
    tokens: int
    tiles: Tiles | None = None
    tried: tuple[Tiles, ...] = ()
    default_us: float | None = None
    tuned_us: float | None = None
    revision: str = ""  # of the kernels that were timed

    def __post_init__(self) -> None:
        if min(_sizes(self.shape, self.tokens)) < 1:
            raise ValueError(f"sizes {_sizes(self.shape, self.tokens)} are not all positive")


@functools.cache
def revision() -> str:
    """Return a label that changes with the kernels' source, and with their compiler."""
    here = Path(__file__).parent
    folders = (here, here.parents[1] / "formats")
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    triton_version = getattr(sys.modules.get("triton"), "__version__", "absent")
    return f"{digest}, Triton {triton_version}"


def tuning_path(profile: Profile) -> Path:
    return cache_folder() / "tuning" / f"{profile.key}.json"


def read_entries(profile: Profile) -> list[Entry]:
    """Read a card's tuning file, of any released version. Raises UnusableFile."""
    path = tuning_path(profile)
    content = read_file(path, KIND, VERSION)
    if content is None:
        return []
    if content.get("device") != profile.key:
        raise UnusableFile(f"{path} was tuned on {content.get('device')}, and this device is {profile.key}")
    entries = content.get("entries")
    if content["version"] < 3:
        try:
            entries = [_from_version_2(stored, profile) for stored in content["entries"]]
        except (KeyError, TypeError, ValueError) as error:
            raise UnusableFile(f"{path} has a damaged entry ({error!r})") from error
    return validated(list[Entry], entries, path)


def tiles_from_version_2(pair: list[list[int]], fp8_activations: bool) -> dict[str, object]:
    """Convert a pair of tiles, as versions 1 and 2 stored them, to today's stored form."""
    up, down = map(_tile_from_version_2, pair)
    return dataclasses.asdict(Tiles(up, down, fp8_activations))


def _tile_from_version_2(sizes: list[int]) -> Tile:
    """Read five sizes and then, from version 2, the split. A tile of one row meant the vector form."""
    form = "vector" if sizes[0] == 1 else "grouped"
    return Tile(form, *sizes)  # type: ignore[arg-type]


def _from_version_2(stored: dict[str, Any], profile: Profile) -> dict[str, object]:
    """Convert an old entry. Those releases rounded activations to FP8 at prefill, wherever they could."""
    in_fp8 = stored["tokens"] > DECODE_TOKENS and can_multiply_in_fp8(Shape(**stored["shape"]), profile)
    tiles = stored["tiles"]
    if tiles:
        tiles = tiles_from_version_2(tiles, in_fp8)
    tried = [tiles_from_version_2(pair, in_fp8) for pair in stored["tried"]]
    return stored | {"tiles": tiles, "tried": tried}


def save_entry(profile: Profile, entry: Entry) -> None:
    """Add an entry to the card's file, in place of any for the same shape and token count."""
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
    """Drop what this process has read, so that the next lookup reads the file again."""
    _usable_entries.cache_clear()
    tuned_for.cache_clear()


@functools.cache
def _usable_entries(profile: Profile) -> list[Entry]:
    """Read a card's entries, and warn once of any that cannot be used."""
    try:
        entries = read_entries(profile)
    except UnusableFile as error:
        logger.warning(
            "moe plugin: %s; using default tiles. Move it away and run `vllm-moe tune` again.", error
        )
        return []
    usable = []
    faults = []
    for entry in entries:
        why = _why_impossible(entry, profile)
        if why:
            faults.append(why)
        else:
            usable.append(entry)
    if faults:
        logger.warning(
            "moe plugin: %s has %d impossible entries (%s); using default tiles for them. Move it away "
            "and run `vllm-moe tune` again.",
            tuning_path(profile),
            len(faults),
            faults[0],
        )
    return usable


def _why_impossible(entry: Entry, profile: Profile) -> str | None:
    try:
        return why_unsound(entry.tiles, entry.shape, entry.tokens, profile) if entry.tiles else None
    except (KeyError, TypeError, ValueError) as error:  # an unknown format or dtype
        return repr(error)


@functools.lru_cache(maxsize=4096)
def tuned_for(shape: Shape, tokens: int, profile: Profile) -> Entry | None:
    """Return the nearest entry, if it is near enough and has tiles that suit this layer."""

    def distance(entry: Entry) -> float:
        if _kind(entry.shape, entry.tokens) != _kind(shape, tokens):
            return math.inf
        pairs = zip(_sizes(entry.shape, entry.tokens), _sizes(shape, tokens), strict=True)
        return sum(abs(math.log2(theirs / ours)) for theirs, ours in pairs)

    nearest = min(_usable_entries(profile), key=distance, default=None)
    if nearest is None or nearest.tiles is None or distance(nearest) > MAX_DISTANCE:
        return None
    return None if why_unsound(nearest.tiles, shape, tokens, profile) else nearest


def _kind(shape: Shape, tokens: int) -> tuple[object, ...]:
    """Return what two layers must share before their distance counts."""
    formats = shape.dtype, shape.up_format, shape.down_format, shape.fp8_encoding
    return *formats, shape.gated, tokens <= DECODE_TOKENS


def _sizes(shape: Shape, tokens: int) -> tuple[int, ...]:
    return shape.experts, shape.hidden, shape.width, shape.top_k, shape.ranks, tokens
