"""Choose each module's method: which dense matrices stay packed, and which are decoded as they load."""

import re
from collections import defaultdict
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm_gguf_plugin.quantization.fused_moe import GGUFMoEMethod

from ....ops.formats.gguf import GGML_TYPES, PLAIN_TYPES
from ...vllm.loading.offload import GGUF_FORMAT
from ..model.layout import Layout, Origin
from .linear import PackedLinear

NAME = GGUF_FORMAT
# From the end of a matrix's name in the checkpoint to that of vLLM's module, for those that may stay packed.
# vLLM reads the `weight` of some others directly.
PACKABLE = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z", "in_proj_qkvz"), "in_proj_qkvz"),
    **{name: name for name in ("o_proj", "q_b_proj", "down_proj", "out_proj", "lm_head")},
    # DeepSeek V4
    **dict.fromkeys(("attn.wq_a", "attn.wkv"), "attn.fused_wqa_wkv"),
    **dict.fromkeys(("shared_experts.w1", "shared_experts.w3"), "shared_experts.gate_up_proj"),
    **{name: name for name in ("attn.wq_b", "attn.wo_b")},
    "shared_experts.w2": "shared_experts.down_proj",
}


def module_key(module: str) -> str:
    """Return one spelling for a module's name. vLLM calls gpt-oss's `self_attn` `attn`."""
    return re.sub(r"(\d)\.self_attn\.", r"\1.attn.", module)


def packable_module(tensor: str) -> str | None:
    """Return the key of the module that would hold a checkpoint's tensor packed."""
    for ending, module in PACKABLE.items():
        if f".{tensor}".endswith(f".{ending}.weight"):
            return module_key(tensor.removesuffix(f"{ending}.weight") + module)
    return None


def packed_modules(layout: Layout) -> dict[str, int]:
    """Return the modules whose matrices stay packed, each with the number of blocks in a row."""
    origins = defaultdict(list)
    for name, origin in layout.origins.items():
        if module := packable_module(name):
            origins[module].append(origin)
    packed = {}
    for module, parts in origins.items():
        blocks = min(_blocks_in_a_row(layout, part) for part in parts)
        types = {layout.file.tensor(part.tensors[0]).kind.name for part in parts}
        if blocks and not types.issubset(PLAIN_TYPES):
            packed[module] = blocks
    return packed


def _blocks_in_a_row(layout: Layout, origin: Origin) -> int:
    """Return 0 for a matrix that must be decoded."""
    first, *others = map(layout.file.tensor, origin.tensors)
    is_of_one_type = all(other.kind == first.kind for other in others)
    if origin.moves_columns or not is_of_one_type or first.kind.name not in GGML_TYPES:
        return 0
    return first.shape[-1] // GGML_TYPES[first.kind.name].block_values


class GgufConfig(QuantizationConfig):
    """The quantisation config of a GGUF model.

    vLLM builds it from `quantization_config` in the config that is made from the header.
    """

    def __init__(self, packed: dict[str, int] | None = None) -> None:
        super().__init__()
        self.packed = packed or {}

    @staticmethod
    def entry_for(layout: Layout) -> dict[str, Any]:
        return dict(quant_method=NAME, packed=packed_modules(layout))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GgufConfig":
        return cls(config["packed"])

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 60  # as for vllm-gguf-plugin's kernels

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Choose a layer's method: packed for experts and most matrices, and plain for the rest."""
        if isinstance(layer, RoutedExperts):
            return GGUFMoEMethod(self, layer.moe_config)
        if not isinstance(layer, LinearBase | VocabParallelEmbedding):
            return None
        if self._stays_packed(layer, prefix):
            return PackedLinear(module_key(prefix))
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else UnquantizedEmbeddingMethod()

    def _stays_packed(self, layer: torch.nn.Module, prefix: str) -> bool:
        blocks = self.packed.get(module_key(prefix), 0)
        # Ranks that split the columns must each get whole blocks.
        ranks = get_tensor_model_parallel_world_size() if isinstance(layer, RowParallelLinear) else 1
        return blocks > 0 and blocks % ranks == 0
