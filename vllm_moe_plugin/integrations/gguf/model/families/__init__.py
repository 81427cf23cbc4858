"""The architectures that load: for each, the transformers config that a header stands for."""

from collections.abc import Mapping
from typing import Any

from ...file import GgufFile
from ..keys import Config, Keys
from . import deepseek, gemma, plain, qwen
from .common import Family

# By llama.cpp's names for them.
FAMILIES = {
    "deepseek2": deepseek.DEEPSEEK2,
    "deepseek4": deepseek.DEEPSEEK4,
    "gemma4": gemma.GEMMA4,
    "glm4moe": plain.GLM,
    "gpt-oss": plain.GPT_OSS,
    "granitemoe": plain.GRANITE,
    "llama": plain.MIXTRAL,
    "minimax-m2": plain.MINIMAX_M2,
    "olmoe": plain.OLMOE,
    "qwen2moe": qwen.QWEN2,
    "qwen3moe": qwen.QWEN3,
    "qwen3next": qwen.QWEN3_NEXT,
    "qwen35moe": qwen.QWEN3_5,
}


def family_of(file: GgufFile) -> Family:
    """Return the family of the file's architecture, or refuse the file."""
    if file.is_dense:
        raise file.fault("is dense; pass a mixture-of-experts model")
    if file.architecture not in FAMILIES:
        raise file.fault(
            f"has the architecture {file.architecture!r}, which the plugin cannot load; "
            f"use one of {', '.join(FAMILIES)}, or the model's safetensors"
        )
    return FAMILIES[file.architecture]


def describes(other: Mapping[str, Any], file: GgufFile) -> bool:
    """Say whether a config may be this file's own model's."""
    hidden_size = file.tensor("token_embd.weight").shape[-1]
    return other.get("model_type") in family_of(file).model_types and other.get("hidden_size") == hidden_size


def config_of(file: GgufFile, other: Mapping[str, Any] = {}) -> Config:
    """Return the config of a file's model, or refuse the file. `other` fills in what the header lacks."""
    family = family_of(file)
    keys = Keys(file, other if describes(other, file) else {})
    config = family.config(keys)
    keys.refuse_the_rest()
    for layer in range(config["num_hidden_layers"]):
        if f"blk.{layer}.ffn_down_exps.weight" in file.tensors:
            file.expert_types(layer)
    return config
