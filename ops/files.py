"""The files that the plugin keeps: their folder, how they are replaced, and their versioned JSON."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 64 << 20


class UnusableFile(ValueError):
    """A stored file is damaged, or is not of the kind that was expected."""


class NewerFile(UnusableFile):
    """A stored file was written by a later release, in a version that this one cannot read."""


def cache_folder() -> Path:
    """Return the folder in which the plugin keeps its files. It may not exist yet."""
    named = os.environ.get("VLLM_MOE_PLUGIN_CACHE")
    if named:
        return Path(named).expanduser()
    from platformdirs import user_cache_path

    # Files that were stored before XDG_CACHE_HOME was honoured stay in use.
    usual = Path("~/.cache/vllm-moe-plugin").expanduser()
    return usual if usual.is_dir() else user_cache_path(usual.name)


def read_json(path: Path) -> Any:
    """Read a JSON file. Raises ValueError if it is not JSON, or is too long or too deeply nested."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is longer than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_file(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    """Read a versioned file, of this version or an earlier one. Return None if there is no file.

    Raises UnusableFile.
    """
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
        is_newer = isinstance(found, int) and found > version
        problem = NewerFile if is_newer else UnusableFile
        raise problem(f"{path} has format version {found}, and this release reads up to {version}")
    return content


def validated(kind: Any, stored: object, path: Path) -> Any:
    """Convert what was read from `path` to the type `kind`. Raises UnusableFile."""
    import pydantic  # slow to import, and most processes find no file

    try:
        return pydantic.TypeAdapter(kind).validate_python(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UnusableFile(f"{path} has a damaged entry ({first['msg']}, at {first['loc']})") from error


def write_file(path: Path, kind: str, version: int, **content: object) -> None:
    """Replace a versioned file. The caller holds its lock."""
    write_whole(path, json.dumps({"format": kind, "version": version, **content}))


def write_whole(path: Path, text: str) -> None:
    """Replace a text file in one step."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder at, which then takes `path`'s place in one step.

    So a reader never finds half of it, even after a crash.
    """
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        draft.replace(path)
