"""The plugin's runner, in vLLM's own registry of layers that a plugin may replace."""

import importlib
import sys
from typing import Any

from .record import Group, MovedSeam, Patch, expect_parameters

MODULE = "vllm.model_executor.layers.fused_moe.runner.moe_runner"
RUNNERS = {"MoERunner": MODULE, "TransformersMoERunner": "vllm.model_executor.models.transformers.moe"}
INPUTS = ("hidden_states", "router_logits", "shared_experts_input", "input_ids")


def _vllm_forward(runner: Any) -> Any:
    """vllm-gaudi installs a copy of `forward` that skips the entry, and keeps vLLM's own aside."""
    gaudi = sys.modules.get("vllm_gaudi.ops.hpu_fused_moe")
    return getattr(gaudi, "_orig_default_moe_runner_forward", runner.forward)


def _probe() -> None:
    module = importlib.import_module(MODULE)
    runner, forward = module.MoERunner, _vllm_forward(module.MoERunner)
    expect_parameters(forward, ("self", *INPUTS[:2]), "MoERunner.forward")
    expect_parameters(runner._forward_impl, ("self", *INPUTS), "MoERunner._forward_impl")
    expect_parameters(runner._encode_layer_name, ("self",), "MoERunner._encode_layer_name")
    expect_parameters(module._moe_forward, (*INPUTS, "layer_name", "hidden_dim_unpadded"), "_moe_forward")
    if not {"_forward_entry", "_encode_layer_name"} <= set(forward.__code__.co_names):
        raise MovedSeam("MoERunner.forward no longer calls _forward_entry with an encoded name")
    if taken := RUNNERS.keys() & importlib.import_module("vllm.model_executor.custom_op").op_registry_oot:
        raise MovedSeam(f"another plugin has registered its own {min(taken)}")


def _subclass(name: str) -> Any:
    from ..integrations.vllm.runner import MoERunner, subclass_of

    base = getattr(importlib.import_module(RUNNERS[name]), name)
    return subclass_of(base, _vllm_forward(MoERunner))


PATCHES = Group(
    "As a model is loaded, where the plugin acts",
    *(
        Patch(
            f"vllm.model_executor.custom_op:op_registry_oot.{name}",
            "Registers a subclass that runs the gate once, and enters the fast path with no look-up by name",
            "Never: this is vLLM's interface for it",
            lambda _, name=name: _subclass(name),  # type: ignore[misc]
            probe=_probe,
        )
        for name in RUNNERS
    ),
)
