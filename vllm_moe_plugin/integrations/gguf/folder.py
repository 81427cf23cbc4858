"""The files that vLLM wants beside a model, made from a GGUF header."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...ops.files import cache_folder
from ...settings import logger
from .families import config_of, describes
from .file import GgufFile
from .generation import sampling_defaults, special_ids
from .tokenizer import tokenizer_files, tokens_of


def folder_for(
    file: GgufFile, with_tokenizer: bool, config: Mapping[str, Any] = {}, generation: Mapping[str, Any] = {}
) -> Path:
    """`config` and `generation` are another folder's. They only add what the header lacks."""
    tokens = tokens_of(file)
    ids, lacking = special_ids(file, tokens), generation if describes(config, file) else {}
    if more := lacking.get("eos_token_id"):
        stops = [*(ids["eos_token_id"] or ()), *(more if isinstance(more, list) else [more])]
        ids["eos_token_id"] = list(dict.fromkeys(stops))
    files = {
        "config.json": json.dumps(config_of(file, config) | ids, indent=1, sort_keys=True),
        "generation_config.json": json.dumps({**lacking, **sampling_defaults(file), **ids}, indent=1),
        **(tokenizer_files(file, tokens) if with_tokenizer else {}),
    }
    # Always the same folder for one model, because its name is part of the key of vLLM's compile cache.
    types = [(name, each.kind) for name, each in file.tensors.items()]
    key = hashlib.sha256(json.dumps([files, types]).encode()).hexdigest()[:16]
    try:
        return _filled(cache_folder() / "gguf" / key, files)
    except OSError as error:
        logger.warning(
            "moe plugin: the file's config is not cached (%s); set VLLM_MOE_PLUGIN_CACHE to another folder",
            error,
        )
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(), ignore_errors=True)
    return _filled(Path(scratch), files)


def _filled(folder: Path, files: Mapping[str, str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path, draft = folder / name, folder / f"{name}.{os.getpid()}"
        if not (path.is_file() and path.read_bytes() == text.encode()):
            try:
                draft.write_bytes(text.encode())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    return folder
