"""Build a model only to learn its size: a draft, which vLLM loads after the pool is made, or a target."""

from typing import Protocol, runtime_checkable

import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import ModelConfig, VllmConfig, replace
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from .budget import Sized


@runtime_checkable
class MakesWeights(Protocol):
    """A loader that makes some of a model's weights itself, so that the built model does not show them."""

    def unbuilt_bytes(self, model: torch.nn.Module, model_config: ModelConfig) -> int: ...


def draft_config_of(config: VllmConfig) -> ModelConfig | None:
    """Return the config of the draft model, if there is one. Drafting by n-grams has no weights."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is speculation.target_model_config:
        return None
    return speculation.draft_model_config


def build_draft(config: VllmConfig, device: torch.device) -> Sized:
    """Build the draft as vLLM's worker will, with no weights read, and leave no trace of it in the config."""
    draft_config = config.speculative_config.draft_model_config
    known = KnownLayers(config)
    prefix = ""
    if config.speculative_config.method == "draft_model":  # a whole model, which reads only its own config
        config = replace(config, model_config=draft_config, quant_config=None)
        prefix = "draft_model"
    try:
        with set_default_torch_dtype(draft_config.dtype), device:
            draft = initialize_model(config, prefix=prefix, model_config=draft_config)
    finally:
        known.forget_later_ones()
    release_hooks(draft)
    loader = get_model_loader(config.speculative_config.draft_load_config or config.load_config)
    return Sized(draft, loader.unbuilt_bytes(draft, draft_config) if isinstance(loader, MakesWeights) else 0)


class KnownLayers:
    """The layers that a config knows by name now. vLLM refuses to build one whose name it has seen."""

    def __init__(self, config: VllmConfig) -> None:
        self._compilation = config.compilation_config
        self._layers = dict(self._compilation.static_forward_context)
        self._moe_names = list(self._compilation.static_all_moe_layers)

    def forget_later_ones(self) -> None:
        self._compilation.static_forward_context.clear()
        self._compilation.static_forward_context.update(self._layers)
        self._compilation.static_all_moe_layers[:] = self._moe_names


def release_hooks(model: torch.nn.Module) -> None:
    """Remove the compiler's hooks from a model that will not serve, or they would keep it alive."""
    for module in model.modules():
        if isinstance(module, TorchCompileWithNoGuardsWrapper):
            module.cleanup()
