"""The plugin's runner, in vLLM's own registry of layers that a plugin may replace."""

import importlib
import sys
from typing import Any

from .record import Group, MovedSeam, Patch, expect_parameters

MODULE = "vllm.model_executor.layers.fused_moe.runner.moe_runner"
RUNNERS = {"MoERunner": MODULE, "TransformersMoERunner": "vllm.model_executor.models.transformers.moe"}
INPUTS = ("hidden_states", "router_logits", "shared_experts_input", "input_ids")
# The methods of vLLM's `forward` that our runner overrides, with their parameters.
OVERRIDDEN_STEPS = {
    "_encode_layer_name": (),
    "_maybe_pad_hidden_states": ("shared_experts_input", "hidden_states"),
    "_maybe_apply_routed_scale_to_output": ("shared_output", "fused_output"),
}


def _vllm_forward(runner: Any) -> Any:
    """vllm-gaudi installs a copy of `forward` that skips the entry, and keeps vLLM's own aside."""
    gaudi = sys.modules.get("vllm_gaudi.ops.hpu_fused_moe")
    return getattr(gaudi, "_orig_default_moe_runner_forward", runner.forward)


def _probe() -> None:
    module = importlib.import_module(MODULE)
    runner, forward = module.MoERunner, _vllm_forward(module.MoERunner)
    expect_parameters(forward, ("self", *INPUTS[:2]), "MoERunner.forward")
    expect_parameters(runner._forward_impl, ("self", *INPUTS), "MoERunner._forward_impl")
    expect_parameters(module._moe_forward, (*INPUTS, "layer_name", "hidden_dim_unpadded"), "_moe_forward")
    for name, parameters in OVERRIDDEN_STEPS.items():
        expect_parameters(getattr(runner, name), ("self", *parameters), f"MoERunner.{name}")
    if missing := {"_forward_entry", *OVERRIDDEN_STEPS} - set(forward.__code__.co_names):
        raise MovedSeam(f"MoERunner.forward no longer calls {min(missing)}")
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
