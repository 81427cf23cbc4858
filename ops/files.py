"""The versioned JSON files that the plugin keeps: tuning results and guard verdicts."""

import json
import os
from pathlib import Path
from typing import Any

MAX_BYTES = 64 << 20


class UnusableFile(ValueError):
    pass


class NewerFile(UnusableFile):
    pass


def cache_folder() -> Path:
    if named := os.environ.get("VLLM_MOE_PLUGIN_CACHE"):
        return Path(named).expanduser()
    from platformdirs import user_cache_path

    # Files that were stored before XDG_CACHE_HOME was honoured stay in use.
    usual = Path("~/.cache/vllm-moe-plugin").expanduser()
    return usual if usual.is_dir() else user_cache_path(usual.name)


def read_json(path: Path) -> Any:
    """Raises ValueError for what is not JSON, or too long or too deep to be a file of settings."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is longer than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_file(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    """The file's content, in this version or an earlier one, or None if there is no file."""
    try:
        content = read_json(path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UnusableFile(f"{path} cannot be read ({error})") from error
    if not isinstance(content, dict) or content.get("format") != kind:
        raise UnusableFile(f"{path} is not a {kind} file")
    found = content.get("version")
    if found not in range(1, version + 1):
        problem = NewerFile if isinstance(found, int) and found > version else UnusableFile
        raise problem(f"{path} has format version {found}, and this release reads up to {version}")
    return content


def decoded(kind: Any, stored: object, path: Path) -> Any:
    """What was read from `path`, as a record of that type."""
    import pydantic  # slow to import, and most processes find no file

    try:
        return pydantic.TypeAdapter(kind).validate_python(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UnusableFile(f"{path} has a damaged entry ({first['msg']}, at {first['loc']})") from error


def write_file(path: Path, kind: str, version: int, **content: Any) -> None:
    """Replace the file in one step. The caller holds its lock."""
    draft = path.with_suffix(".draft")
    with draft.open("w") as file:
        file.write(json.dumps({"format": kind, "version": version, **content}))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
