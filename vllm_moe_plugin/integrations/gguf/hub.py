"""The file that OWNER/REPO:TYPE stands for."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download


def download(repository: str, kind: str, ignore_patterns: Any = None, **options: Any) -> str:
    """Its first part, in any subfolder."""
    wanted = [f"*[-._]{each}{end}.gguf" for each in (kind.upper(), kind.lower()) for end in ("", "-*-of-*")]
    unwanted = [
        "*mmproj*",
        *([ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or ()),
    ]
    folder = Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=unwanted, **options))
    ending = re.compile(rf"[-._]{re.escape(kind)}(-00001-of-\d+)?\.gguf$", re.IGNORECASE)
    found = [
        each for each in folder.rglob("*.gguf") if ending.search(each.name) and "mmproj" not in each.name
    ]
    if not found:
        raise ValueError(
            f"{repository} has no GGUF file of type {kind}; give the type that a file's name ends in"
        )
    return str(min(found, key=lambda each: (len(each.name), each)))
