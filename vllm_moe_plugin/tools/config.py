"""Read a model's config as people save it, and say how its experts are stored."""

from pathlib import Path
from typing import Any, NamedTuple

from ..ops.checks import Unsupported
from ..ops.files import read_json
from ..ops.formats.fp8 import BLOCK_SIZES, fp8_name

EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
INHERITED = ("architectures", "model_type", "quantization_config", "dtype", "torch_dtype", "expert_dtype")


class Quantisation(NamedTuple):
    format: str
    static_scales: bool


def read_config(model: str) -> dict[str, Any]:
    """The text model's config, with the expert count under every usual name."""
    path = _config_path(model)
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            raise ValueError(
                f"{path} is a GGUF file; pass its model's config.json, with its type as --format"
            )
    try:
        config = read_json(path)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); pass the model's config.json") from error
    if isinstance(config, dict) and isinstance(text := config.get("text_config"), dict):
        # The outer architecture is a multimodal wrapper, unless the text model has no type of its own.
        outer = {key: config[key] for key in INHERITED[2 if "model_type" in text else 0 :] if key in config}
        config = outer | {key: value for key, value in text.items() if value is not None or key not in outer}
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ValueError(f"{path} has no model_type; pass the model's config.json")
    counts = [config[name] for name in EXPERT_COUNTS if config.get(name) is not None]
    if counts and not all(count == counts[0] for count in counts):
        return config
    return config | dict.fromkeys(EXPERT_COUNTS if counts else (), next(iter(counts), None))


def _config_path(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and model.count("/") == 1 and model[0] not in "./~" and path.suffix != ".json":
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(model, "config.json"))
        except Exception as error:
            raise ValueError(
                f"{model} is no local path, and its config.json cannot be downloaded "
                f"({type(error).__name__}); check the name, or pass a folder"
            ) from error
    if not path.is_file():
        raise ValueError(f"{path} does not exist; pass a hub name, a model's folder or its config.json")
    return path


def quantisation_of(config: dict[str, Any]) -> Quantisation | None:
    """Raises Unsupported."""
    scheme = config.get("quantization_config")
    for name in ("expert_dtype", "store_dtype"):  # these overrule the scheme, for the experts alone
        stored = config.get(name) or (scheme.get(name) if isinstance(scheme, dict) else None)
        if scheme and stored not in (None, "fp8"):
            raise Unsupported(f"the plugin has no decoder for experts whose {name} is {stored}")
    if not scheme:
        return None
    try:
        method = scheme["quant_method"]
        if method == "fp8":
            return _fp8(scheme.get("weight_block_size"), scheme.get("activation_scheme") == "static")
        groups = list(scheme["config_groups"].values()) if method == "compressed-tensors" else []
        if groups and all(
            _is_fp8(each["weights"]) and _is_fp8(each.get("input_activations")) for each in groups
        ):
            return _fp8(
                groups[0]["weights"].get("block_structure"), not groups[0]["input_activations"].get("dynamic")
            )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"quantization_config is damaged ({error!r}); fetch the config again") from error
    raise Unsupported(f"the plugin has no decoder for these {method} weights")


def _is_fp8(values: dict[str, Any] | None) -> bool:
    return values is not None and (values.get("type"), values.get("num_bits")) == ("float", 8)


def _fp8(block: list[int] | None, static: bool) -> Quantisation:
    if block is not None and not (isinstance(block, list) and [type(side) for side in block] == [int, int]):
        raise ValueError(
            f"the FP8 block (weight_block_size) is {block}; expected two sizes, such as [128, 128]"
        )
    if block and not set(block) <= set(BLOCK_SIZES):
        raise Unsupported(f"its FP8 blocks are {block}, and the plugin reads sides of {BLOCK_SIZES}")
    return Quantisation(fp8_name(block[1] if block else 0), static)


def check_heads(config: dict[str, Any], ranks: int) -> None:
    """vLLM splits the attention between the same ranks as the experts."""
    heads, shared = config.get("num_attention_heads"), config.get("num_key_value_heads")
    if isinstance(heads, int) and heads % ranks:
        raise ValueError(f"vLLM cannot split {heads} attention heads between {ranks} ranks; use a divisor")
    if isinstance(shared, int) and shared > 0 and shared % ranks and ranks % shared:
        raise ValueError(
            f"vLLM cannot split {shared} key-value heads between {ranks} ranks; use a divisor or a multiple"
        )
