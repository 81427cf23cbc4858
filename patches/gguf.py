"""Applied where the plugin acts and vllm-gguf-plugin is installed."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .record import Patch, patch

PLAIN_TYPE_IDS = {"torch.float32": 0, "torch.float16": 1, "torch.bfloat16": 30}
PATCHES: list[Patch] = []

Named = tuple[str, Any]


@patch(
    PATCHES,
    "vllm_gguf_plugin.plugin:_get_gguf_config_source",
    ("model", "tokenizer", "hf_config_path"),
    reason="Checks a file before the engine starts, and makes a config and a tokenizer if none is beside it",
    remove_when="vllm-gguf-plugin reads both from the file",
)
def _config_from_header(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def _get_gguf_config_source(model: str, tokenizer: str | None, hf_config_path: str | None) -> str:
        from ..integrations.gguf import families, file, folder

        source = upstream(model, tokenizer, hf_config_path)
        if not Path(model).is_file() or families.is_dense(found := file.opened(model)):
            return source
        has_config = not Path(source).is_file() and (
            not Path(source).is_dir() or Path(source, "config.json").exists()
        )
        return source if has_config else str(folder.folder_for(found, with_tokenizer=source != tokenizer))

    return _get_gguf_config_source


@patch(
    PATCHES,
    "vllm_gguf_plugin.loader:get_weights_adapter",
    ("config",),
    reason="Its default adapter cannot map most MoE families, and leaves Q and K rows permuted",
    remove_when="It has an adapter for each family; the plugin's steps aside for any that it gains",
)
def _adapt_moe_families(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def get_weights_adapter(config: Any) -> Any:
        from ..integrations.vllm.gguf.adapter import GGUFWeightsAdapter, MoeAdapter

        found = upstream(config)
        return (
            MoeAdapter(config) if type(found) is GGUFWeightsAdapter and MoeAdapter.matches(config) else found
        )

    return get_weights_adapter


@patch(
    PATCHES,
    "vllm_gguf_plugin.loader:initialize_model",
    ("vllm_config",),
    reason="Gives that adapter the model, so that it can shard the experts and check that nothing is skipped",
    remove_when="The adapter goes",
)
def _show_the_model(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def initialize_model(*args: Any, **kwargs: Any) -> Any:
        from ..integrations.vllm.gguf.adapter import Weights

        model = upstream(*args, **kwargs)
        load = model.load_weights
        model.load_weights = lambda weights: (
            weights.load_into(model, load) if isinstance(weights, Weights) else load(weights)
        )
        return model

    return initialize_model


@patch(
    PATCHES,
    "vllm_gguf_plugin.quantization.config:GGUFConfig.get_quant_method",
    ("self", "layer", "prefix"),
    reason="Some models give their embedding no name, by which the adapter could ask for it decoded",
    remove_when="Every supported vLLM names OLMoE's embedding, which 0.30 does not",
)
def _name_the_embedding(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def get_quant_method(self: Any, layer: Any, prefix: str) -> Any:
        unnamed = not prefix and type(layer).__name__ == "VocabParallelEmbedding"
        return upstream(self, layer, "embed_tokens" if unnamed else prefix)

    return get_quant_method


@patch(
    PATCHES,
    "vllm_gguf_plugin.weights_adapter.default:GGUFWeightsAdapter.map_weights",
    ("self", "weights"),
    reason="For other families, it fails on F16 experts, and decodes gate and up as one type if they differ",
    remove_when="vllm-gguf-plugin keeps a type for every expert tensor",
)
def _type_every_expert(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def map_weights(self: Any, weights: Iterable[Named]) -> Any:
        return upstream(self, _with_one_type_for_gate_and_up(_typed(weights)))

    return map_weights


def _typed(weights: Iterable[Named]) -> Iterator[Named]:
    import torch

    for name, tensor in weights:
        if ".experts.0." in name and name.endswith(".weight") and tensor.dim() == 3:
            name = name.removesuffix("weight") + "qweight"
            yield f"{name}_type", torch.tensor(PLAIN_TYPE_IDS[str(tensor.dtype)])
        yield name, tensor


def _with_one_type_for_gate_and_up(weights: Iterable[Named]) -> Iterator[Named]:
    from gguf import GGMLQuantizationType

    first_seen: dict[str, str] = {}
    for name, tensor in weights:
        layer, _, part = name.partition(".experts.0.")
        if part.endswith("_type") and not part.startswith(("down_proj", "w2")):
            kind = GGMLQuantizationType(int(tensor)).name
            if first_seen.setdefault(layer, kind) != kind:
                raise ValueError(
                    f"{layer} has gate and up experts in {first_seen[layer]} and {kind}, and vLLM keeps them "
                    "in one tensor; quantise both to one type"
                )
        yield name, tensor
