"""The plugin's runner and experts, in vLLM's own registry of layers that a plugin may replace."""

import importlib
import pkgutil
import sys
from collections.abc import Callable

from . import scoped
from .record import Group, Hook, MovedSeam, Patch, expect_parameters

MODULE = "vllm.model_executor.layers.fused_moe.runner.moe_runner"
EXPERTS_MODULE = "vllm.model_executor.layers.fused_moe.routed_experts"
TRANSFORMERS_MODULE = "vllm.model_executor.models.transformers.moe"
REGISTRY = "vllm.model_executor.custom_op:op_registry_oot"
ITS_INTERFACE = "Never: this is vLLM's interface for it"
INPUTS = ("hidden_states", "router_logits", "shared_experts_input", "input_ids")
# The methods of vLLM's `forward` that our runner overrides, with their parameters.
OVERRIDDEN_STEPS = {
    "_encode_layer_name": (),
    "_maybe_pad_hidden_states": ("shared_experts_input", "hidden_states"),
    "_maybe_apply_routed_scale_to_output": ("shared_output", "fused_output"),
}
OVERRIDDEN_IN_EXPERTS = {
    "_get_quant_method": (),
    "weight_loader": ("param", "loaded_weight", "weight_name", "shard_id", "expert_id"),
    "forward_modular": ("x", "topk_weights", "topk_ids"),
    "get_expert_weights": (),
}


def _vllm_forward(runner: type) -> Hook:
    """Return vLLM's own `forward`.

    vllm-gaudi installs a copy of `forward` that skips the entry, and keeps vLLM's own aside.
    """
    gaudi = sys.modules.get("vllm_gaudi.ops.hpu_fused_moe")
    return getattr(gaudi, "_orig_default_moe_runner_forward", runner.forward)  # type: ignore[attr-defined]


def _probe_runner() -> None:
    module = importlib.import_module(MODULE)
    runner = module.MoERunner
    forward = _vllm_forward(runner)
    expect_parameters(forward, ("self", *INPUTS[:2]), "MoERunner.forward")
    expect_parameters(runner._forward_impl, ("self", *INPUTS), "MoERunner._forward_impl")
    expect_parameters(module._moe_forward, (*INPUTS, "layer_name", "hidden_dim_unpadded"), "_moe_forward")
    for name, parameters in OVERRIDDEN_STEPS.items():
        expect_parameters(getattr(runner, name), ("self", *parameters), f"MoERunner.{name}")
    if missing := {"_forward_entry", *OVERRIDDEN_STEPS} - set(forward.__code__.co_names):
        raise MovedSeam(f"MoERunner.forward no longer calls {min(missing)}")
    for patch in scoped.OWN_WORKSPACE:  # or vLLM could not be heard as a witness
        patch.check()


def _probe_experts() -> None:
    experts = importlib.import_module(EXPERTS_MODULE).RoutedExperts
    for name, parameters in OVERRIDDEN_IN_EXPERTS.items():
        expect_parameters(getattr(experts, name), ("self", *parameters), f"RoutedExperts.{name}")
    if "_get_quant_method" not in experts.__init__.__code__.co_names:
        raise MovedSeam("RoutedExperts no longer calls _get_quant_method")


def _runner_subclass(base: type) -> type:
    from ..integrations.vllm.serving.runner import MoERunner, runner_class

    return runner_class(base, _vllm_forward(MoERunner))


def _experts_subclass(base: type) -> type:
    from ..integrations.vllm.loading.experts import experts_class

    return experts_class(base)


def _registration(
    module: str, name: str, reason: str, extend: Callable[[type], type], probe: Callable[[], None]
) -> Patch:
    def check() -> None:
        if name in pkgutil.resolve_name(REGISTRY):
            raise MovedSeam(f"another plugin has registered its own {name}")
        probe()
        subclass()  # which imports all that it needs of vLLM

    def subclass(_: object = None) -> type:
        return extend(pkgutil.resolve_name(f"{module}:{name}"))

    return Patch(f"{REGISTRY}.{name}", reason, ITS_INTERFACE, subclass, probe=check)


def _runner(module: str, name: str) -> Patch:
    reason = "Registers a subclass that runs the gate once, and enters the fast path with no look-up by name"
    return _registration(module, name, reason, _runner_subclass, _probe_runner)


def _experts(module: str, name: str) -> Patch:
    reason = "Registers a subclass that loads what vLLM has no kernel for, and mends and watches its loading"
    return _registration(module, name, reason, _experts_subclass, _probe_experts)


LAYERS = Group(
    "As a model is loaded, where the plugin acts",
    _runner(MODULE, "MoERunner"),
    _experts(EXPERTS_MODULE, "RoutedExperts"),
)
# These subclasses of vLLM's change only how checkpoints load.
TRANSFORMERS = Group(
    "The same, for models that vLLM runs through transformers",
    _runner(TRANSFORMERS_MODULE, "TransformersMoERunner"),
    _experts(TRANSFORMERS_MODULE, "TransformersRoutedExperts"),
)
GPT_OSS = Group(
    "The same, for gpt-oss", _experts("vllm.model_executor.models.gpt_oss", "GptOssRoutedExperts")
)
