"""Applied where the plugin acts and vllm-gguf-plugin is installed."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from .record import Group, Hook, expect_parameters

PLAIN_TYPE_IDS = {"torch.float32": 0, "torch.float16": 1, "torch.bfloat16": 30}
PATCHES = Group("Where it acts beside vllm-gguf-plugin")

Named = tuple[str, Any]


def _probe_helpers() -> None:
    from vllm_gguf_plugin import loader, plugin

    expect_parameters(plugin._is_gguf_reference, ("model",), "_is_gguf_reference")
    expect_parameters(loader.GGUFModelLoader._prepare_weights, ("self", "model_config"), "_prepare_weights")


@PATCHES.around(
    "vllm.engine.arg_utils:EngineArgs.create_model_config",
    probe=_probe_helpers,
    reason="Checks a file before the engine starts, and makes its config and its tokenizer from its header",
    remove_when="vllm-gguf-plugin reads both from the file",
)
def _config_from_header(upstream: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    from ..integrations.vllm.gguf.arguments import use_header

    use_header(self)
    return upstream(self, *args, **kwargs)


@PATCHES.around(
    "vllm_gguf_plugin.loader:get_weights_adapter",
    reason="Its default adapter cannot map most MoE families, and leaves Q and K rows permuted",
    remove_when="It has an adapter for each family; the plugin's steps aside for any that it gains",
)
def _adapt_moe_families(upstream: Hook, config: Any) -> Any:
    from ..integrations.vllm.gguf.adapter import GGUFWeightsAdapter, MoeAdapter

    found = upstream(config)
    return MoeAdapter(config) if type(found) is GGUFWeightsAdapter and MoeAdapter.matches(config) else found


@PATCHES.around(
    "vllm_gguf_plugin.loader:initialize_model",
    reason="Gives that adapter the model, so that it can shard the experts and check that nothing is skipped",
    remove_when="The adapter goes",
)
def _show_the_model(upstream: Hook, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    from ..integrations.vllm.gguf.adapter import load_weights

    model = upstream(vllm_config, *args, **kwargs)
    model.load_weights = functools.partial(load_weights, model, model.load_weights)
    return model


@PATCHES.around(
    "vllm_gguf_plugin.quantization.config:GGUFConfig.get_quant_method",
    reason="Keeps dense matrices packed under TP and on a CPU, on the plugin's kernels, and decodes the rest",
    remove_when="The adapter goes",
)
def _choose_a_matrixs_method(upstream: Hook, self: Any, layer: Any, prefix: str) -> Any:
    from ..integrations.vllm.gguf.adapter import method_for

    return method_for(layer, prefix) or upstream(self, layer, prefix)


@PATCHES.around(
    "vllm_gguf_plugin.loader:GGUFModelLoader.load_model",
    reason="Loads a file's MTP layers as the draft, where it would build the target a second time",
    remove_when="vllm-gguf-plugin loads drafts",
)
def _load_the_draft(upstream: Hook, self: Any, vllm_config: Any, model_config: Any, **rest: Any) -> Any:
    from ..integrations.vllm.gguf.adapter import PACKED, load_draft

    target = vllm_config.model_config
    if model_config is not target and PACKED in vars(target) and model_config.model == target.model:
        return load_draft(vllm_config, model_config)
    return upstream(self, vllm_config, model_config, **rest)


@PATCHES.around(
    "vllm.engine.arg_utils:get_model_path",
    reason="With `HF_HUB_OFFLINE`, it refuses OWNER/REPO:TYPE as the name of a repository",
    remove_when="vllm-gguf-plugin passes such names by",
)
def _keep_a_hub_name(upstream: Hook, model: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm_gguf_plugin.plugin import _is_gguf_reference

    return model if _is_gguf_reference(str(model)) else upstream(model, *args, **kwargs)


@PATCHES.around(
    "vllm_gguf_plugin.loader:download_gguf",
    reason="For OWNER/REPO:TYPE it finds no file in a subfolder, and may take the vision projector",
    remove_when="vllm-gguf-plugin chooses as llama.cpp does",
)
def _download_the_model(upstream: Hook, repo_id: str, quant_type: str, **options: Any) -> str:
    from ..integrations.gguf.hub import download

    return download(repo_id, quant_type, **options)


@PATCHES.around(
    "vllm_gguf_plugin.weights_adapter.default:GGUFWeightsAdapter.map_weights",
    reason="For other families, it fails on F16 experts, and decodes gate and up as one type if they differ",
    remove_when="vllm-gguf-plugin keeps a type for every expert tensor",
)
def _type_every_expert(upstream: Hook, self: Any, weights: Iterable[Named]) -> Any:
    return upstream(self, _with_one_type_for_gate_and_up(_typed(weights)))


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
