"""Fill a model from a file. Every tensor is used or named, and every parameter is filled."""

import re
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from ...vllm.loading import offload
from ...vllm.loading.budget import runners_of
from ..model.layout import Layout, Origin
from .experts import check_experts, expert_bytes, load_experts
from .linear import PackedLinear, row_addresses
from .quantisation import packable_module

# A draft's embedding and output matrix, which vLLM replaces with its target's.
THE_TARGETS = re.compile(r"embed_tokens|[._]head\b(?!\.norm)")
HASH_TABLE = "ffn_gate_tid2eid.weight"  # the experts of each token id, in DeepSeek V4's first layers


class Weights:
    """A file's tensors, ready to be loaded into a model or into its draft."""

    def __init__(self, layout: Layout, is_draft: bool = False) -> None:
        self.layout = layout
        self.file = layout.file
        self.is_draft = is_draft

    def without_values(self) -> "Weights":
        """Return weights whose experts load as shapes alone, so that a model can be sized from a header."""
        weights = Weights(self.layout, self.is_draft)
        weights.file = self.file.without_values()
        return weights

    def load_into(self, model: torch.nn.Module) -> None:
        """Fill the model. Raises ValueError if a tensor has no place, or a parameter stays empty."""
        layers = self.checked_layers(model)
        if offload.loading is not None:
            offload.loading.make_room(model, self.expert_bytes(model), self.packed_bytes(model))
        self._mark_unwritten(model)
        unused = self._load_all_but_experts(model)
        for index in self.layout.experts.keys() - layers.keys():
            unused += self.layout.experts[index]
        if unused and get_pp_group().world_size == 1:  # else other stages take them
            raise self._mismatch(f"the model has no place for {len(unused)} of its tensors", unused)
        empty = [name for name, each in self._decoded_parameters(model).items() if _is_unwritten(each)]
        for name, module in self._packed_modules(model).items():
            if not module.quant_method.read(module, self.file):
                empty.append(name)
        if empty:
            raise self._mismatch(f"it leaves {len(empty)} parameters empty", empty)
        self.load_experts(layers)

    def checked_layers(self, model: torch.nn.Module) -> dict[int, RoutedExperts]:
        """Return the model's MoE layers by their numbers in the file, once their tensors are seen to fit."""
        layers = {extract_layer_index(each.layer_name): each.routed_experts for each in runners_of(model)}
        if self.is_draft:  # Qwen numbers its draft's layers afresh
            layers = dict(zip(sorted(self.layout.experts), layers.values(), strict=False))
        for index, layer in layers.items():
            check_experts(self.file, index, self.layout.experts.get(index, set()), layer)
        return layers

    def load_experts(self, layers: dict[int, RoutedExperts]) -> None:
        for index, layer in layers.items():
            load_experts(self.file, index, layer)

    def expert_bytes(self, model: torch.nn.Module) -> dict[RoutedExperts, int]:
        """Return a rank's share of each layer's experts."""
        layers = self.checked_layers(model)
        return {layer: expert_bytes(self.file, index, layer) for index, layer in layers.items()}

    def packed_bytes(self, model: torch.nn.Module) -> int:
        """Return a rank's share of the dense matrices that stay packed."""
        total = sum(self.file.tensor(name).nbytes for name in self._packed_tensors(model))
        return total // get_tensor_model_parallel_world_size()

    def outline(self, model: torch.nn.Module) -> dict[str, Any]:
        """Return all that another file must share with this one to be loaded in its place."""
        experts = {name for names in self.layout.experts.values() for name in names}
        others = {name for origin in self.layout.origins.values() for name in origin.tensors}
        held_as_stored = experts | self._packed_tensors(model)
        outline = dict(self.layout.config)
        for name in sorted(experts | others):
            tensor = self.file.tensor(name)
            outline[name] = (tensor.kind.name, *tensor.shape) if name in held_as_stored else tensor.shape
        return outline

    def _is_own(self, name: str) -> bool:
        return not (self.is_draft and THE_TARGETS.search(name))

    def _packed_modules(self, model: torch.nn.Module) -> dict[str, Any]:
        return {
            name: module
            for name, module in model.named_modules()
            if isinstance(getattr(module, "quant_method", None), PackedLinear) and self._is_own(name)
        }

    def _packed_origins(self, model: torch.nn.Module) -> dict[str, Origin]:
        """Find the file's tensors that stay packed.

        The model decides, because vLLM builds some modules that could be packed without asking.
        """
        modules = {each.quant_method.module_key for each in self._packed_modules(model).values()}
        return {name: each for name, each in self.layout.origins.items() if packable_module(name) in modules}

    def _packed_tensors(self, model: torch.nn.Module) -> set[str]:
        return {name for origin in self._packed_origins(model).values() for name in origin.tensors}

    def _decoded_parameters(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {
            name: parameter
            for name, parameter in model.named_parameters()
            if ".routed_experts.w" not in name
            and (parameter.is_floating_point() or name.endswith(".tid2eid"))
            and self._is_own(name)
        }

    def _mark_unwritten(self, model: torch.nn.Module) -> None:
        """Mark every parameter, so that one which nothing writes is found.

        vLLM skips a name that it does not know, and a shard that is absent, so only marks can tell.
        """
        for parameter in self._decoded_parameters(model).values():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else -1)
        for module in self._packed_modules(model).values():
            module.weight.data.zero_()

    def _load_all_but_experts(self, model: Any) -> list[str]:
        """Give vLLM's own loader one tensor at a time, and return those that it passes over."""
        packed = self._packed_origins(model)
        unused: list[str] = []
        for name, origin in self.layout.origins.items():
            if name in packed:
                parts = [row_addresses(self.file, each) for each in origin.tensors]
            else:
                parts = [self._values(each) for each in origin.tensors]
            try:
                loaded = model.load_weights([(name, origin.restore(*parts))])
            except (ValueError, KeyError, AssertionError) as error:
                refused = f"{origin.tensors[0]} ({error})"
                raise self._mismatch("vLLM refuses some of its tensors", [refused]) from error
            if not loaded:
                unused += origin.tensors
        return unused

    def _values(self, name: str) -> torch.Tensor:
        values = self.file.decoded(name)
        if name.endswith(HASH_TABLE):  # vLLM's kernel reads the scores by these, unchecked
            experts = self.file.option("expert_count")
            if values.min() < 0 or values.max() >= experts:
                raise self.file.fault(f"has {name} with ids outside its {experts} experts; download it again")
        return values

    def _mismatch(self, what: str, names: list[str]) -> ValueError:
        return self.file.fault(
            f"does not match its model: {what}, such as {', '.join(names[:3])}; convert it again"
        )


def _is_unwritten(parameter: torch.Tensor) -> bool:
    marks = parameter.isnan() if parameter.is_floating_point() else parameter < 0
    return bool(marks.any())
