"""The versioned JSON files that the plugin keeps: tuning results and guard verdicts."""

import json
import os
from pathlib import Path
from typing import Any


class UnusableFile(ValueError):
    pass


class NewerFile(UnusableFile):
    pass


def cache_folder() -> Path:
    return Path(os.environ.get("VLLM_MOE_PLUGIN_CACHE") or "~/.cache/vllm-moe-plugin").expanduser()


def read_file(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    """The file's content, in this version or an earlier one, or None if there is no file."""
    try:
        content = json.loads(path.read_bytes())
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


def write_file(path: Path, kind: str, version: int, **content: Any) -> None:
    """Replace the file in one step. The caller holds its lock."""
    draft = path.with_suffix(".draft")
    with draft.open("w") as file:
        json.dump({"format": kind, "version": version, **content}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
