"""The files that vLLM wants beside a model, made from a GGUF header."""

import atexit
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....ops.files import cache_folder, write_whole
from ....settings import logger
from ..file import GgufFile
from .generation import sampling_defaults, special_ids
from .keys import Config
from .tokenizer import tokenizer_files, tokens_of


def folder_for(file: GgufFile, config: Config, generation: Mapping[str, Any], with_tokenizer: bool) -> Path:
    """Return a folder with the model's config, its generation config and its tokenizer.

    `generation` is another generation config of the same model. It only adds what the header lacks.
    """
    tokens = tokens_of(file)
    ids = special_ids(file, tokens)
    if more_stops := generation.get("eos_token_id"):
        more_stops = more_stops if isinstance(more_stops, list) else [more_stops]
        ids["eos_token_id"] = list(dict.fromkeys([*(ids["eos_token_id"] or ()), *more_stops]))
    files = {
        "config.json": json.dumps(config | ids, indent=1, sort_keys=True),
        "generation_config.json": json.dumps({**generation, **sampling_defaults(file), **ids}, indent=1),
    }
    if with_tokenizer:
        files |= tokenizer_files(file, tokens)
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
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return _filled(Path(scratch), files)


def _filled(folder: Path, files: Mapping[str, str]) -> Path:
    """Write those of the files that the folder lacks, or has with other text."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path = folder / name
        if not (path.is_file() and path.read_bytes() == text.encode()):
            write_whole(path, text)
    return folder
