"""An adapter for the MoE families: every tensor is used or named, and every parameter filled."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_gguf_plugin.quantization.utils import DEQUANT_TYPES
from vllm_gguf_plugin.weights_adapter.base import GGUFLoadSpec
from vllm_gguf_plugin.weights_adapter.default import GGUFWeightsAdapter

from ....settings import logger, printable
from ...gguf.families import MODEL_TYPES, config_of
from ...gguf.file import GgufFile, opened
from ...gguf.names import Contents, contents_of
from .. import offload
from ..budget import runners_of
from .arguments import file_of
from .experts import check_experts, expert_bytes, load_experts

HEADER = "_moe_plugin_header"  # where a model keeps the config of the file that it was loaded from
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

    @property
    def packed_bytes(self) -> int:
        return sum(
            self.file.tensor(self.contents.origins[name].tensors[0]).data.nbytes for name in self.packed
        )

    def checked_layers(self, model: torch.nn.Module) -> dict[int, Any]:
        layers = {extract_layer_index(each.layer_name): each.routed_experts for each in runners_of(model)}
        for index, layer in layers.items():
            check_experts(self.file, index, self.contents.experts.get(index, set()), layer)
        return layers

    def load_experts(self, layers: dict[int, Any]) -> None:
        for index, layer in layers.items():
            load_experts(self.file, index, layer)

    def load_into(self, model: torch.nn.Module, load: Any) -> set[str]:
        layers = self.checked_layers(model)
        if offload.loading is not None:
            sizes = {layer: expert_bytes(self.file, index, layer) for index, layer in layers.items()}
            offload.loading.make_room(model, sizes, self.packed_bytes)
        unused = [
            name
            for index in self.contents.experts.keys() - layers.keys()
            for name in self.contents.experts[index]
        ]
        plain = {
            name: each
            for name, each in model.named_parameters()
            if ".routed_experts.w" not in name and _holds_floats(each)
        }
        for parameter in plain.values():
            # vLLM skips a name that it does not know, and a shard that is absent.
            parameter.data.fill_(torch.nan)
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
        self.load_experts(layers)
        vars(model)[HEADER] = config_of(self.file)
        return {name for name, _ in model.named_parameters()}

    def _tensors(self, name: str) -> list[tuple[str, torch.Tensor]]:
        origin, stem = self.contents.origins[name], name.removesuffix("weight")
        if name not in self.packed:
            return [(name, origin.restore(*map(self.file.decoded, origin.tensors)))]
        stored = self.file.tensor(origin.tensors[0])
        data = origin.restore(self.file.stored(origin.tensors[0]))
        return [(f"{stem}qweight_type", torch.tensor(stored.kind)), (f"{stem}qweight", data)]

    def _mismatch(self, what: str, names: list[str]) -> ValueError:
        return self.file.fault(
            f"does not match its model: {what}, such as {', '.join(names[:3])}; convert it again"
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


def load_weights(model: torch.nn.Module, load: Any, weights: Any) -> Any:
    loaded = weights.load_into(model, load) if isinstance(weights, Weights) else load(weights)
    # That plugin keeps some values only as a parameter's attributes, and vLLM asks every one for its storage.
    for parameter in filter(torch.nn.parameter.is_lazy, model.parameters()):
        parameter.materialize((getattr(parameter, "num_elements", 0),), dtype=torch.uint8)  # type: ignore[attr-defined]
    return loaded


def reload(model: torch.nn.Module, vllm_config: Any, path: str | None) -> None:
    """In place. vLLM's own way needs a loader that lists its tensors."""
    config = vllm_config.model_config
    file = file_of(path or config.model_weights, vllm_config.load_config)
    serving, new = vars(model)[HEADER], config_of(file)
    for name in serving.keys() | new.keys():
        if serving.get(name) != new.get(name):
            raise file.fault(
                f"has {name} = {new.get(name)}, and the model has {serving.get(name)}; restart to serve it"
            )
    adapter = MoeAdapter(config.hf_config)
    adapter.prepare_loading(str(file.path), config)
    with set_current_vllm_config(vllm_config), set_default_torch_dtype(config.dtype):
        model.load_weights(adapter.weights)  # type: ignore[operator]
        process_weights_after_loading(model, config, next(model.parameters()).device)
    config.model_weights = path or config.model_weights


class MoeAdapter(GGUFWeightsAdapter):
    @classmethod
    def matches(cls, config: Any) -> bool:
        return config.model_type in MODEL_TYPES

    def prepare_loading(self, model_path: str, model_config: Any) -> GGUFLoadSpec:
        file, config = opened(model_path), model_config.hf_config
        tied = "output.weight" not in file.tensors
        contents = contents_of(file, config)
        if contents.drafting:
            logger.info(
                "moe plugin: not loading the draft layers' tensors: %s",
                printable(", ".join(contents.drafting)),
            )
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
        plain |= fused | {"fused_qkv_a_proj", "embed_tokens"} | ({"lm_head"} if tied else set())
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
        if all(file.tensor(contents.origins[each].tensors[0]).kind in DEQUANT_TYPES for each in names)
        for name in names
    }
