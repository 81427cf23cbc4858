"""The guard's cache. Losing it costs only time, so nothing here stops start-up."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from filelock import FileLock

from .._settings import logger
from .._versions import versions
from ..ops._files import NewerFile, UnusableFile, cache_folder, read_file, write_file
from .plan import Plan

KIND, VERSION = "vllm-moe-plugin verdicts", 1
FIELDS = {"backend": (str, type(None)), "reason": str, "decode": bool, "prefill": bool, "by_choice": bool}


def verdict_path() -> Path:
    return cache_folder() / "verdicts.json"


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr((versions(), _source_digest(), facts)).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    """Installs from git share a version number."""
    package = Path(__file__).parents[1]
    sources = sorted(path for part in ("ops", "_layers") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _read() -> dict[str, dict[str, Any]]:
    content = read_file(verdict_path(), KIND, VERSION)
    stored = {} if content is None else content.get("verdicts")
    if not isinstance(stored, dict) or not all(map(_is_verdict, stored.values())):
        raise UnusableFile(f"{verdict_path()} has a damaged entry")
    return stored


def _is_verdict(stored: object) -> bool:
    if not isinstance(stored, dict) or stored.keys() != FIELDS.keys():
        return False
    return all(isinstance(stored[name], kind) for name, kind in FIELDS.items())  # type: ignore[arg-type]


def recall(key: str) -> Plan | None:
    try:
        stored = _read().get(key)
    except UnusableFile:
        return None
    return None if stored is None else Plan(**stored)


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
            stored[key] = {name: getattr(verdict, name) for name in FIELDS}
            write_file(path, KIND, VERSION, verdicts=stored)
    except (OSError, NewerFile) as error:
        logger.warning(
            "moe plugin: the verdict is not cached (%s); set VLLM_MOE_PLUGIN_CACHE to another folder", error
        )
