"""The guard's cache. Losing it costs only time, so nothing here stops start-up."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..ops.backends.base import ANY_COUNT, DECODE_TOKENS, Kernel, Tile, Tiles
from ..ops.files import NewerFile, UnusableFile, cache_folder, read_file, write_file
from ..settings import logger
from ..versions import versions
from .plan import Plan, Span

KIND, VERSION = "vllm-moe-plugin verdicts", 2


def verdict_path() -> Path:
    return cache_folder() / "verdicts.json"


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr((versions(), _source_digest(), facts)).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    """Installs from git share a version number."""
    package = Path(__file__).parents[1]
    sources = sorted(
        path for part in ("ops", "plan", "runners", "integrations") for path in (package / part).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _read() -> dict[str, Plan]:
    content = read_file(verdict_path(), KIND, VERSION)
    if content is None:
        return {}
    read = _from_version_1 if content["version"] == 1 else _plan
    try:
        return {key: read(**stored) for key, stored in content["verdicts"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnusableFile(f"{verdict_path()} has a damaged entry") from error


def _plan(spans: list[dict[str, Any]]) -> Plan:
    def kernel(backend: str, form: str, tiles: list[list[int]] | None, *rest: str) -> Kernel:
        return Kernel(backend, form, tiles and Tiles(*(Tile(*sizes) for sizes in tiles)), *rest)  # type: ignore[arg-type]

    def span(kernels: list[Any], our_us: list[float], **rest: Any) -> Span:
        return Span(kernels=tuple(kernel(*each) for each in kernels), our_us=tuple(our_us), **rest)

    return Plan(tuple(span(**each) for each in spans))


def _from_version_1(backend: str | None, reason: str, decode: bool, prefill: bool, by_choice: bool) -> Plan:
    """It had two ranges, and named no kernel."""
    return Plan(
        tuple(
            Span(last, (Kernel(backend),)) if backend and kept else Span(last, (), reason, by_choice)
            for last, kept in ((DECODE_TOKENS, decode), (ANY_COUNT, prefill))
        )
    )


def recall(key: str) -> Plan | None:
    try:
        return _read().get(key)
    except UnusableFile:
        return None


def remember(key: str, verdict: Plan) -> None:
    path = verdict_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=10):
            try:
                stored = _read()
            except NewerFile:
                raise
            except UnusableFile as error:
                logger.warning("moe plugin: %s; rebuilding it", error)
                stored = {}
            stored[key] = verdict
            write_file(
                path, KIND, VERSION, verdicts={key: dataclasses.asdict(plan) for key, plan in stored.items()}
            )
    except (OSError, NewerFile) as error:
        logger.warning(
            "moe plugin: the verdict is not cached (%s); set VLLM_MOE_PLUGIN_CACHE to another folder", error
        )
