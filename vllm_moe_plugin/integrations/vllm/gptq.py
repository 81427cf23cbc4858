"""GPTQ checkpoints that vLLM misreads or refuses: rules for single layers, and asymmetric weights."""

import re
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import auto_gptq, moe_wna16

from ...ops.checks import Unservable
from ...patches.scoped import NO_LINEAR_KERNEL
from . import stored
from .methods import gptq_convention

RULED = ("bits", "group_size", "sym")


def is_asymmetric(config: dict[str, Any]) -> bool:
    return any(not each.get("sym", True) for each in (config, *(config.get("dynamic") or {}).values()))


def config_for(layer: Any, config: dict[str, Any]) -> dict[str, Any]:
    """With `dynamic`'s rule for this layer applied. A rule names either the layer or its matrices."""
    rules = [
        (re.compile(re.sub(r"^[+-]:", "", key)), rule) for key, rule in (config.get("dynamic") or {}).items()
    ]
    if not rules:
        return config
    parts = [getattr(layer, f"ckpt_{each}_proj_name", f"{each}_proj") for each in ("gate", "up", "down")]

    def ruled(name: str) -> tuple[Any, ...]:
        rule: dict[str, Any] = next(
            (rule for key, rule in rules if key.match(name) or key.match(layer.layer_name)), {}
        )
        return tuple(rule.get(key, config[key]) for key in RULED)

    names = (
        f"{layer.layer_name}.{expert}.{part}"
        for expert in range(layer.moe_config.num_logical_experts)
        for part in parts
        if part
    )
    (settings, first), *others = {ruled(name): name for name in names}.items()
    if others:
        raise Unservable(
            f"the checkpoint's `dynamic` rules give {first} and {others[0][1]} different {', '.join(RULED)}, "
            f"{settings} and {others[0][0]}; a layer has one format, so use another checkpoint"
        )
    return config | dict(zip(RULED, settings, strict=True))


def with_its_rule(layer: Any, method: Any) -> Any:
    """vLLM drops the rules on the way to this method, and takes -1 for the size of a group."""
    if type(method) is not moe_wna16.MoeWNA16Method or method.quant_config.linear_quant_method != "gptq":
        return method
    config = config_for(layer, method.quant_config.full_config)
    if config["group_size"] == -1:  # one for each row
        config = config | {"group_size": 1 << 30}
    return moe_wna16.MoeWNA16Method(moe_wna16.MoeWNA16Config.from_config(config), layer.moe_config)


class AsymmetricGptqConfig(auto_gptq.AutoGPTQConfig):
    """vLLM has no kernel for these. Its types only size the parameters."""

    TYPE_MAP: ClassVar = {
        (bits, symmetric): kind
        for (bits, _), kind in auto_gptq.AutoGPTQConfig.TYPE_MAP.items()
        for symmetric in (True, False)
    }

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            method = auto_gptq.get_linear_quant_method(self, layer, prefix, DecodedLinearMethod)
            if isinstance(method, DecodedLinearMethod) and not method.quant_config.is_sym:
                return method
        method = super().get_quant_method(layer, prefix)
        if isinstance(layer, RoutedExperts) and not isinstance(method, UnquantizedFusedMoEMethod):
            return moe_wna16.MoeWNA16Config.from_config(self.full_config).get_quant_method(layer, prefix)
        return method


@register_weight_loader_v2_supported_method
class DecodedLinearMethod(auto_gptq.AutoGPTQLinearMethod):
    """The other matrices are few, so they are decoded once."""

    def __init__(self, quant_config: Any) -> None:
        self.quant_config, self.quant_type = quant_config, quant_config.quant_type
        self.use_batch_invariant, self.input_dtype, self.kernel = False, None, None

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        with NO_LINEAR_KERNEL.applied():
            super().create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        config = self.quant_config
        convention = gptq_convention(
            config.full_config, config.weight_bits, config.group_size, symmetric=False
        )
        tensors = {name: getattr(layer, name).data for name in ("qweight", "scales", "qzeros")}
        values = stored.decoded(tensors, convention, layer.qweight.shape[1]).to(layer.scales.dtype)
        if hasattr(layer, "decoded"):  # in place after a reload, because a captured graph holds its address
            layer.decoded.copy_(values)
        else:
            layer.register_buffer("decoded", values)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.nn.functional.linear(x, layer.decoded, bias)
