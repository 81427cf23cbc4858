"""Applied where the plugin acts and the `gguf` extra is installed. The loader itself is registered."""

import importlib
from typing import TYPE_CHECKING, Any

from .record import Group, Hook

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

PATCHES = Group("Where it acts, with the `gguf` extra")
ENGINE_ARGS = "vllm.engine.arg_utils:EngineArgs"
NAMES_A_LOADER = "vLLM lets a plugin choose the loader and the config for a model's name"


def _probe_the_loader() -> None:
    """Import the loader, which fails if vLLM or vllm-gguf-plugin has moved what it needs."""
    importlib.import_module("vllm_moe_plugin.integrations.gguf.loader.arguments")


@PATCHES.around(
    f"{ENGINE_ARGS}.create_model_config",
    probe=_probe_the_loader,
    reason="Checks a GGUF header, chooses the plugin's loader, and makes the config and the tokenizer",
    remove_when=NAMES_A_LOADER,
)
def _config_from_header(upstream: Hook, self: "EngineArgs", *args: Any, **kwargs: Any) -> "ModelConfig":
    from ..integrations.gguf.loader.arguments import use_header

    use_header(self)
    return upstream(self, *args, **kwargs)


@PATCHES.around(
    f"{ENGINE_ARGS}.create_engine_config",
    reason="The same, before vLLM looks for a speculator under that name; and gives a draft its file",
    remove_when=NAMES_A_LOADER,
)
def _engine_from_header(upstream: Hook, self: "EngineArgs", *args: Any, **kwargs: Any) -> "VllmConfig":
    from ..integrations.gguf.loader.arguments import point_the_draft, use_header

    use_header(self)
    config = upstream(self, *args, **kwargs)
    point_the_draft(config)
    return config


@PATCHES.around(
    "vllm.engine.arg_utils:get_model_path",
    reason="With `HF_HUB_OFFLINE`, it refuses OWNER/REPO:TYPE as the name of a repository",
    remove_when=NAMES_A_LOADER,
)
def _keep_a_hub_name(upstream: Hook, model: str, *args: Any, **kwargs: Any) -> str:
    from ..integrations.gguf.file import is_gguf_name

    return model if is_gguf_name(str(model)) else upstream(model, *args, **kwargs)


@PATCHES.around(
    "vllm_gguf_plugin.loader:process_weights_after_loading",
    reason="For the dense files that it keeps, that plugin leaves parameters with no storage, and vLLM fails",
    remove_when="vllm-gguf-plugin loads on vLLM 0.36",
)
def _give_every_parameter_storage(
    upstream: Hook, model: "torch.nn.Module", *args: Any, **kwargs: Any
) -> None:
    import torch

    for parameter in model.parameters():
        if isinstance(parameter, torch.nn.UninitializedParameter):  # its values are in its attributes
            parameter.materialize((getattr(parameter, "num_elements", 0),), dtype=torch.uint8)
    return upstream(model, *args, **kwargs)
