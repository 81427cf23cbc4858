"""Read a model's config as people save it."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..ops.files import read_json

if TYPE_CHECKING:
    from ..integrations.gguf.file import GgufFile

EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
QUOTED = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|true|false", re.IGNORECASE | re.ASCII)
TEXT_KEYS = re.compile("version|name|path|revision|pattern|ignore|exclude|modules|targets")
INHERITED = ("architectures", "model_type", "quantization_config", "dtype", "torch_dtype", "expert_dtype")


def read_config(model: str, text_only: bool = True) -> dict[str, Any]:
    """The text model's config, with the expert count under every usual name."""
    if file := gguf_file(model):
        from ..integrations.gguf.families import config_of

        return config_of(file)
    path = _config_path(model)
    try:
        config = _with_numbers(read_json(path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}); pass the model's config.json") from error
    if text_only and isinstance(config, dict) and isinstance(text := config.get("text_config"), dict):
        # The outer architecture is a multimodal wrapper, unless the text model has no type of its own.
        outer = {key: config[key] for key in INHERITED[2 if "model_type" in text else 0 :] if key in config}
        config = outer | {key: value for key, value in text.items() if value is not None or key not in outer}
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ValueError(f"{path} has no model_type; pass the model's config.json")
    counts = [config[name] for name in EXPERT_COUNTS if config.get(name) is not None]
    if counts and not all(count == counts[0] for count in counts):
        return config
    return config | dict.fromkeys(EXPERT_COUNTS if counts else (), next(iter(counts), None))


def _with_numbers(value: Any, key: str = "") -> Any:
    """Numbers and truth values that an editor has put in quotes. Names stay text."""
    if isinstance(value, dict):
        return value if "label" in key else {name: _with_numbers(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_numbers(each, key) for each in value]
    if isinstance(value, str) and QUOTED.fullmatch(value.strip()) and not TEXT_KEYS.search(key):
        return json.loads(value.lower())
    return value


def gguf_file(model: str) -> "GgufFile | None":
    if not (path := Path(model).expanduser()).is_file():
        return None
    with path.open("rb") as file:
        if path.suffix != ".gguf" and file.read(4) != b"GGUF":
            return None
    from ..integrations.gguf.file import opened

    return opened(path)


def _config_path(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif (
        not path.exists()
        and model.count("/") == 1
        and model[0] not in "./~"
        and path.suffix not in (".json", ".gguf")
    ):
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(model, "config.json"))
        except Exception as error:
            raise ValueError(
                f"{model} is no local path, and its config.json cannot be downloaded "
                f"({type(error).__name__}: {str(error)[:160]}); check the name, or pass a folder"
            ) from error
    if not path.is_file():
        raise ValueError(
            f"{path} does not exist; pass a hub name, a model's folder, its config.json or a .gguf file"
        )
    return path


def check_heads(config: dict[str, Any], ranks: int) -> None:
    """vLLM splits the attention between the same ranks as the experts."""
    heads, shared = config.get("num_attention_heads"), config.get("num_key_value_heads")
    if isinstance(heads, int) and heads % ranks:
        raise ValueError(f"vLLM cannot split {heads} attention heads between {ranks} ranks; use a divisor")
    if isinstance(shared, int) and shared > 0 and shared % ranks and ranks % shared:
        raise ValueError(
            f"vLLM cannot split {shared} key-value heads between {ranks} ranks; use a divisor or a multiple"
        )
