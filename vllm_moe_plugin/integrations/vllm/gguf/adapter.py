"""An adapter for the MoE families: every tensor is used or named, and every parameter filled."""

import functools
import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.distributed import get_pp_group, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_gguf_plugin.weights_adapter.base import GGUFLoadSpec
from vllm_gguf_plugin.weights_adapter.default import GGUFWeightsAdapter

from ....ops.formats.gguf import GGML_TYPES, PLAIN_TYPES
from ....settings import logger, printable
from ...gguf.families import MODEL_TYPES, config_of
from ...gguf.file import GgufFile, opened
from ...gguf.names import Contents, Origin, contents_of, draft_contents_of
from ..loading import offload
from ..loading.budget import runners_of
from .arguments import file_of
from .experts import check_experts, expert_bytes, load_experts
from .linear import PackedLinear, places_of

HEADER = "_moe_plugin_header"  # where a model keeps the config of the file that it was loaded from
PACKED = "_moe_plugin_packed"  # where a model's config keeps the modules that may stay packed
# The matrices that may, by vLLM's module for them. The rest are decoded as they load.
PACKABLE = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z", "in_proj_qkvz"), "in_proj_qkvz"),
    **{name: name for name in ("o_proj", "q_b_proj", "down_proj", "out_proj", "lm_head")},
}
SPLIT_BY_COLUMNS = ("o_proj", "down_proj", "out_proj")


class Weights(NamedTuple):
    """In place of an iterator of tensors: checking them needs the model."""

    file: GgufFile
    contents: Contents
    is_draft: bool = False

    def packed_in(self, model: torch.nn.Module) -> dict[str, Any]:
        """The module of each tensor that stays packed. vLLM builds some that could without asking."""
        modules = {_as_in_checkpoints(name): each for name, each in model.named_modules()}
        found = {name: modules.get(_module_of(name)) for name in self.contents.origins}
        return {
            name: each
            for name, each in found.items()
            if isinstance(getattr(each, "quant_method", 0), PackedLinear)
        }

    def packed_bytes(self, model: torch.nn.Module) -> int:
        names = [each for name in self.packed_in(model) for each in self.contents.origins[name].tensors]
        return (
            sum(self.file.tensor(each).data.nbytes for each in names)
            // get_tensor_model_parallel_world_size()
        )

    def checked_layers(self, model: torch.nn.Module) -> dict[int, Any]:
        layers = {extract_layer_index(each.layer_name): each.routed_experts for each in runners_of(model)}
        if self.is_draft:  # Qwen numbers its draft's layers afresh
            layers = dict(zip(sorted(self.contents.experts), layers.values(), strict=False))
        for index, layer in layers.items():
            check_experts(self.file, index, self.contents.experts.get(index, set()), layer)
        return layers

    def load_experts(self, layers: dict[int, Any]) -> None:
        for index, layer in layers.items():
            load_experts(self.file, index, layer)

    def load_into(self, model: torch.nn.Module, load: Any) -> set[str]:
        layers, packed = self.checked_layers(model), self.packed_in(model)
        if offload.loading is not None:
            sizes = {layer: expert_bytes(self.file, index, layer) for index, layer in layers.items()}
            offload.loading.make_room(model, sizes, self.packed_bytes(model))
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
        for module in packed.values():
            module.weight.data.zero_()
        for name, origin in self.contents.origins.items():
            read = functools.partial(places_of, self.file) if name in packed else self.file.decoded
            try:
                unused += () if load([(name, origin.restore(*map(read, origin.tensors)))]) else origin.tensors
            except (ValueError, KeyError, AssertionError) as error:
                raise self._mismatch(
                    "vLLM refuses some of its tensors", [f"{origin.tensors[0]} ({error})"]
                ) from error
        if unused and get_pp_group().world_size == 1:
            raise self._mismatch(f"the model has no place for {len(unused)} of its tensors", unused)
        empty = [name for name, each in plain.items() if each.isnan().any()]
        for name, module in model.named_modules():
            if isinstance(method := getattr(module, "quant_method", None), PackedLinear):
                empty += [] if method.read(module, self.file) else [name]
        empty = [
            name
            for name in empty
            if not (self.is_draft and re.search(r"embed_tokens|[._]head\b(?!\.norm)", name))
        ]
        if empty:
            raise self._mismatch(f"it leaves {len(empty)} parameters empty", empty)
        self.load_experts(layers)
        vars(model)[HEADER] = config_of(self.file)
        return {name for name, _ in model.named_parameters()}

    def _mismatch(self, what: str, names: list[str]) -> ValueError:
        return self.file.fault(
            f"does not match its model: {what}, such as {', '.join(names[:3])}; convert it again"
        )


def _holds_floats(parameter: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(parameter) and parameter.is_floating_point()


def method_for(layer: Any, prefix: str) -> Any:
    """None for experts, and for a model that another adapter loads."""
    packed = vars(get_current_vllm_config().model_config).get(PACKED)
    if packed is None or not isinstance(layer, LinearBase | VocabParallelEmbedding):
        return None
    prefix = _as_in_checkpoints(prefix)
    if prefix.endswith(SPLIT_BY_COLUMNS) and packed.get(prefix, 0) % get_tensor_model_parallel_world_size():
        return UnquantizedLinearMethod()  # a rank would hold part of a block
    if prefix in packed:
        return PackedLinear()
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else UnquantizedEmbeddingMethod()


def load_weights(model: torch.nn.Module, load: Any, weights: Any) -> Any:
    loaded = weights.load_into(model, load) if isinstance(weights, Weights) else load(weights)
    # That plugin keeps some values only as a parameter's attributes, and vLLM asks every one for its storage.
    for parameter in filter(torch.nn.parameter.is_lazy, model.parameters()):
        parameter.materialize((getattr(parameter, "num_elements", 0),), dtype=torch.uint8)  # type: ignore[attr-defined]
    return loaded


def load_draft(vllm_config: Any, draft_config: Any) -> torch.nn.Module:
    """From the target's file. vllm-gguf-plugin's loader would build the target again."""
    target, device = vllm_config.model_config, torch.device(vllm_config.device_config.device)
    file = file_of(target.model_weights, vllm_config.load_config)
    if not (contents := draft_contents_of(file, target.hf_config)).experts:
        raise file.fault("has no MTP layers; drop --speculative-config")
    vars(target)[PACKED] = {}  # the draft's few dense matrices are decoded
    with set_default_torch_dtype(draft_config.dtype):
        with device:
            model = initialize_model(vllm_config, model_config=draft_config)
        load_weights(model, model.load_weights, Weights(file, contents, is_draft=True))
        process_weights_after_loading(model, draft_config, device)
    return model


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
        contents = contents_of(file, config)
        if contents.drafting:
            logger.info(
                "moe plugin: these tensors load only as an MTP draft: %s",
                printable(", ".join(contents.drafting)),
            )
        self.weights, vars(model_config)[PACKED] = Weights(file, contents), _packable(file, contents)
        self.load_spec = GGUFLoadSpec(list(map(str, file.parts)), [])
        return self.load_spec

    def prepare_weights(self, model_config: Any) -> Weights:
        return self.weights


def _as_in_checkpoints(module: str) -> str:
    return re.sub(r"(\d)\.attn\.", r"\1.self_attn.", module)  # gpt-oss


def _module_of(name: str) -> str:
    parent, dot, own = name.removesuffix(".weight").rpartition(".")
    return parent + dot + PACKABLE.get(own, own)


def _packable(file: GgufFile, contents: Contents) -> dict[str, int]:
    """For each module, the number of blocks in a row."""
    modules = defaultdict(list)
    for name, origin in contents.origins.items():
        if name.endswith(".weight") and name.split(".")[-2] in PACKABLE:
            modules[_module_of(name)].append(origin)

    def blocks(origin: Origin) -> int:
        first, *others = map(file.tensor, origin.tensors)
        if (
            origin.moves_columns
            or first.kind.name not in GGML_TYPES
            or any(it.kind != first.kind for it in others)
        ):
            return 0
        return first.shape[-1] // GGML_TYPES[first.kind.name].block_values

    return {
        module: count
        for module, origins in modules.items()
        if (count := min(map(blocks, origins)))
        and any(file.tensor(each.tensors[0]).kind.name not in PLAIN_TYPES for each in origins)
    }
