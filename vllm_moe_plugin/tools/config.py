"""Find what a MODEL argument names, and refuse what vLLM could not read."""

from pathlib import Path
from typing import Any

from ..ops.files import MAX_BYTES


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def located(model: str) -> str:
    """An absolute path, or a hub name."""
    path = Path(model).expanduser()
    if is_gguf(path):
        from ..integrations.gguf.file import opened

        return str(opened(path).path)
    if not path.exists() and (
        model.count("/") != 1 or model[0] in "./~" or path.suffix in (".json", ".gguf")
    ):
        raise ValueError(
            f"{path} does not exist; pass a hub name, a model's folder, its config.json or a .gguf file"
        )
    source = str(path.absolute()) if path.exists() else model
    if "model_type" not in _config_of(source):
        raise ValueError(f"{model} has no config with a model_type; pass the model's config.json")
    return source


def _config_of(source: str) -> dict[str, Any]:
    from transformers import PretrainedConfig

    path = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is longer than the limit of {MAX_BYTES >> 20} MiB; pass its config.json")
    try:
        return PretrainedConfig.get_config_dict(source)[0]
    except (OSError, TypeError, RecursionError) as error:
        raise ValueError(
            f"the config of {source} cannot be read ({str(error.__context__ or error)[:200]}); "
            "check the name, and that it is a JSON object in UTF-8"
        ) from error
