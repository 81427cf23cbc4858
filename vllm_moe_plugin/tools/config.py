"""Find what a MODEL argument names, and quickly refuse what vLLM could not read."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..ops.files import MAX_BYTES

Config = dict[str, Any]  # as JSON has it

CONFIG = "config.json"
MISTRALS_CONFIG = "params.json"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
URL = re.compile(r"\w+://.+")  # vLLM reads object stores, such as s3://
NAMES = "a hub name, a model's folder, its config.json, a .gguf file, or OWNER/REPO:TYPE"


def located(model: str) -> str:
    """Return a name for the model that means the same in any folder. Raises ValueError."""
    path = Path(model).expanduser()
    if URL.fullmatch(model):
        return model
    if _is_gguf(model):
        return _located_gguf(model)
    if not path.exists():
        if REPOSITORY.fullmatch(model) and path.suffix != ".json":
            return model
        raise ValueError(f"{path} does not exist; pass {NAMES}")
    if path.is_file():
        _check_config(path)
    elif (path / CONFIG).exists() or not (path / MISTRALS_CONFIG).exists():
        _check_config(path / CONFIG)
    return absolute(model)


def absolute(name: str) -> str:
    """Make a path, or FOLDER:TYPE, absolute. Any other name stays as it is."""
    path = os.path.expanduser(name)
    is_here = os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])
    return str(Path(path).absolute()) if is_here else name


def is_lone_config(model: str) -> bool:
    """Say whether a name is of a config file that vLLM would not find in its folder."""
    path = Path(model)
    return path.is_file() and path.name != CONFIG and not _is_gguf(model)


def read_config(model: str) -> Config:
    """Return a model's config.json. It is empty for a model that has none."""
    from transformers import PretrainedConfig  # slow to import, so only the child process calls this

    return {} if _is_gguf(model) or URL.fullmatch(model) else PretrainedConfig.get_config_dict(model)[0]


def _is_gguf(model: str) -> bool:
    """Say whether only the GGUF loader could take a name. This needs no extra, as the loader does."""
    path = Path(model).expanduser()
    if path.is_dir():
        return not (path / CONFIG).exists() and any([*path.glob("*.gguf"), *path.glob("*/*.gguf")])
    if path.is_file() and path.suffix != ".gguf":
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return path.suffix == ".gguf" or ":" in path.name


def _located_gguf(model: str) -> str:
    from ..integrations.gguf.file import opened
    from ..integrations.gguf.model.families import family_of

    file = opened(model)
    if file.architecture != "clip":  # the loader has better words for a projector
        family_of(file)  # vLLM would download a file of any other family, for vllm-gguf-plugin
    return str(file.path)


def _check_config(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {CONFIG} and no GGUF file; pass {NAMES}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is longer than the limit of {MAX_BYTES >> 20} MiB; pass its config.json")
    try:
        config = json.loads(path.read_text("utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} cannot be read ({str(error)[:200]}); check that it is a JSON object in UTF-8"
        ) from error
    if not (isinstance(config, dict) and "model_type" in config):
        raise ValueError(f"{path} has no config with a model_type; pass the model's config.json")
