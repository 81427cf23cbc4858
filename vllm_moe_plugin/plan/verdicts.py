"""The guard's cache. Losing it costs only time, so nothing here stops start-up."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..ops.backends.base import ANY_COUNT, DECODE_TOKENS, KernelConfig
from ..ops.backends.cpu import library
from ..ops.backends.plan import Plan, Span
from ..ops.backends.triton.tuning import tiles_from_version_2
from ..ops.files import NewerFile, UnusableFile, cache_folder, read_file, validated, write_file
from ..settings import logger
from ..versions import versions

KIND = "vllm-moe-plugin verdicts"
VERSION = 3
MOST = 256  # the oldest go, since each upgrade leaves its own behind


def verdict_path() -> Path:
    return cache_folder() / "verdicts.json"


def key_of(*facts: object) -> str:
    return hashlib.sha256(
        repr((versions(), _source_digest(), library.revision(), facts)).encode()
    ).hexdigest()


@functools.cache
def _source_digest() -> str:
    """Hash the source, since installs from git share a version number."""
    package = Path(__file__).parents[1]
    sources = sorted(
        path for part in ("ops", "plan", "runners", "integrations") for path in (package / part).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _read() -> dict[str, Any]:
    """Return the stored verdicts in this version's form, not yet checked."""
    content = read_file(verdict_path(), KIND, VERSION)
    if content is None:
        return {}
    stored = content.get("verdicts")
    if content["version"] < VERSION:
        migrate: Any = _from_version_1 if content["version"] == 1 else _from_version_2
        try:
            stored = {key: migrate(**each) for key, each in content["verdicts"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UnusableFile(f"{verdict_path()} has a damaged entry") from error
    if not isinstance(stored, dict):
        raise UnusableFile(f"{verdict_path()} has a damaged entry")
    return stored


def _from_version_2(spans: list[dict[str, Any]]) -> dict[str, Any]:
    """Migrate a verdict of version 2, which stored a kernel's fields, and a tile's, by position."""

    def kernel(backend: str, form: str, tiles: Any, source: str, quant: str) -> dict[str, Any]:
        tiles = tiles and tiles_from_version_2(tiles, bool(quant))
        return dict(backend=backend, form=form, tiles=tiles, source=source, activation_quant=quant)

    return {"spans": [span | {"kernels": [kernel(*each) for each in span["kernels"]]} for span in spans]}


def _from_version_1(
    backend: str | None, reason: str, decode: bool, prefill: bool, by_choice: bool
) -> dict[str, Any]:
    """Migrate a verdict of version 1, which had two ranges and named no kernel."""
    spans = tuple(
        Span(last, (KernelConfig(backend),)) if backend and kept else Span(last, (), reason, by_choice)
        for last, kept in ((DECODE_TOKENS, decode), (ANY_COUNT, prefill))
    )
    return _stored(Plan(spans))


def _stored(verdict: Plan) -> dict[str, Any]:
    return {"spans": list(map(dataclasses.asdict, verdict.spans))}


def recall(key: str) -> Plan | None:
    try:
        return validated(Plan | None, _read().get(key), verdict_path())
    except UnusableFile:
        return None


def remember(key: str, verdict: Plan) -> None:
    """Store a verdict. If that fails, warn and go on."""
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
            stored.pop(key, None)
            stored[key] = _stored(verdict)
            write_file(path, KIND, VERSION, verdicts=dict(list(stored.items())[-MOST:]))
    except (OSError, NewerFile) as error:
        logger.warning(
            "moe plugin: the verdict is not cached (%s); set VLLM_MOE_PLUGIN_CACHE to another folder", error
        )
