"""An adapter for the MoE families: every tensor is used or named, and every parameter filled."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm_gguf_plugin.quantization.utils import DEQUANT_TYPES
from vllm_gguf_plugin.weights_adapter.base import GGUFLoadSpec
from vllm_gguf_plugin.weights_adapter.default import GGUFWeightsAdapter

from ....settings import logger
from ...gguf.families import MODEL_TYPES, family_of
from ...gguf.file import GgufFile, opened
from ...gguf.names import Contents, contents_of
from .. import offload
from .experts import check_experts, expert_bytes, load_experts

# The matrices that may stay packed, by vLLM's module for them. The rest are decoded as they load.
PACKABLE = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **{name: name for name in ("o_proj", "q_b_proj", "down_proj", "out_proj", "lm_head")},
}


def has_packed_kernels() -> bool:
    """Those of vllm-gguf-plugin need a GPU, and under TP its fused layers take the wrong rows."""
    return current_platform.is_cuda_alike() and get_tensor_model_parallel_world_size() == 1


class Weights(NamedTuple):
    """In place of an iterator of tensors: checking them needs the model."""

    file: GgufFile
    contents: Contents
    packed: set[str]

    def load_into(self, model: torch.nn.Module, load: Any) -> set[str]:
        layers = {
            extract_layer_index(each.layer_name): each
            for each in model.modules()
            if isinstance(each, RoutedExperts)
        }
        for place, layer in layers.items():
            check_experts(self.file, place, self.contents.experts.get(place, set()), layer)
        if offload.loading is not None:
            sizes = {layer: expert_bytes(self.file, place, layer) for place, layer in layers.items()}
            packed = sum(
                self.file.tensor(self.contents.origins[name].tensors[0]).n_bytes for name in self.packed
            )
            offload.loading.make_room(model, sizes, packed)
        unused = [
            name
            for place in self.contents.experts.keys() - layers.keys()
            for name in self.contents.experts[place]
        ]
        plain = {
            name: each
            for name, each in model.named_parameters()
            if ".routed_experts.w" not in name and _holds_floats(each)
        }
        for parameter in plain.values():
            parameter.data.fill_(
                torch.nan
            )  # vLLM skips a name that it does not know, and a shard that is absent
        for name, origin in self.contents.origins.items():
            try:
                unused += () if load(self._tensors(name)) else origin.tensors
            except (ValueError, KeyError, AssertionError) as error:
                raise self._mismatch(
                    "vLLM refuses some of its tensors", [f"{origin.tensors[0]} ({error})"]
                ) from error
        if unused and get_pp_group().world_size == 1:
            raise self._mismatch(f"the model has no place for {len(unused)} of its tensors", unused)
        if empty := [name for name, each in plain.items() if each.isnan().any()] + _unfilled_packed(model):
            raise self._mismatch(f"it leaves {len(empty)} parameters empty", empty)
        for place, layer in layers.items():
            load_experts(self.file, place, layer)
        return {name for name, _ in model.named_parameters()}

    def _tensors(self, name: str) -> list[tuple[str, torch.Tensor]]:
        origin, stem = self.contents.origins[name], name.removesuffix("weight")
        if name not in self.packed:
            return [(name, origin.restore(*map(self.file.decoded, origin.tensors)))]
        stored = self.file.tensor(origin.tensors[0])
        data = origin.restore(torch.tensor(stored.data))
        return [(f"{stem}qweight_type", torch.tensor(stored.tensor_type)), (f"{stem}qweight", data)]

    def _mismatch(self, what: str, names: list[str]) -> ValueError:
        return ValueError(
            f"{self.file.path} does not match the config: {what}, such as {', '.join(names[:3])}; "
            "pass this model's own config, or convert it again"
        )


def _holds_floats(parameter: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(parameter) and parameter.is_floating_point()


def _unfilled_packed(model: torch.nn.Module) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if hasattr(module, "qweight")
        and torch.nn.parameter.is_lazy(module.qweight)
        and len(vars(module.qweight)["data_container"]) < getattr(module.qweight_type, "num_elements", 1)
    ]


class MoeAdapter(GGUFWeightsAdapter):
    @classmethod
    def matches(cls, config: Any) -> bool:
        return config.model_type in MODEL_TYPES

    def prepare_loading(self, model_path: str, model_config: Any) -> GGUFLoadSpec:
        file, config = opened(model_path), model_config.hf_config
        if config.model_type not in family_of(file).model_types:
            raise ValueError(
                f"{file.path} is {file.architecture}, and the config in {model_config.model} is "
                f"{config.model_type}; pass its own, or move the file to a folder with no config.json"
            )
        tied = "output.weight" not in file.tensors
        config.update({"vocab_size": file.shape_of("token_embd.weight")[0], "tie_word_embeddings": tied})
        vars(config).pop("quantization_config", None)  # the original model's, by which some choose a loader
        contents = contents_of(file, config)
        if contents.drafting:
            logger.info("moe plugin: not loading the draft layers' tensors: %s", ", ".join(contents.drafting))
        self.weights = Weights(file, contents, _packed(file, contents, config))
        decoded = contents.origins.keys() - self.weights.packed
        plain = {name.removesuffix(".weight") for name in decoded if name.endswith(".weight")}
        # That plugin asks for some fused modules by their own name, and for others by all of their parts'.
        fused = {_module_of(name) for name in plain}
        plain |= {
            name.removesuffix(whole) + part
            for name in fused
            for part, whole in PACKABLE.items()
            if name.endswith(whole)
        }
        plain |= fused | {"fused_qkv_a_proj", "embed_tokens", *["lm_head"] * tied}
        self.load_spec = GGUFLoadSpec(list(map(str, file.parts)), sorted(plain))
        return self.load_spec

    def prepare_weights(self, model_config: Any) -> Weights:
        return self.weights


def _module_of(name: str) -> str:
    parent, dot, own = name.removesuffix(".weight").rpartition(".")
    return parent + dot + PACKABLE.get(own, own)


def _packed(file: GgufFile, contents: Contents, config: Any) -> set[str]:
    modules = defaultdict(list)
    for name in contents.origins:
        if name.endswith(".weight") and name.split(".")[-2] in PACKABLE:
            modules[_module_of(name)].append(name)
    if config.model_type in ("gpt_oss", "qwen3_next"):
        modules.pop("lm_head", None)  # vLLM builds it unquantised
    return {
        name
        for names in (modules.values() if has_packed_kernels() else ())
        if all(file.tensor(contents.origins[each].tensors[0]).tensor_type in DEQUANT_TYPES for each in names)
        for name in names
    }
