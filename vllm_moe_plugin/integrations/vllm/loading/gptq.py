"""GPTQ checkpoints that vLLM misreads or refuses: rules for single layers, and asymmetric weights."""

import re
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import auto_gptq, moe_wna16
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ....ops.checks import Unservable
from ....patches.scoped import NO_LINEAR_KERNEL
from ..upstream.layer import Extended
from ..upstream.methods import LeftAsLoaded
from . import stored
from .conventions import gptq_convention
from .owning import keep_derived

RULED = ("bits", "group_size", "sym")
WHOLE_ROW = 1 << 30  # a group that vLLM halves until it divides the rows


def is_asymmetric(config: dict[str, Any]) -> bool:
    return any(not each.get("sym", True) for each in (config, *(config.get("dynamic") or {}).values()))


def config_for(layer: RoutedExperts, config: dict[str, Any]) -> dict[str, Any]:
    """Apply `dynamic`'s rule for this layer to the config. A rule names either the layer or its matrices."""
    rules = [
        (re.compile(re.sub(r"^[+-]:", "", key)), rule) for key, rule in (config.get("dynamic") or {}).items()
    ]
    if not rules:
        return config
    parts = [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name]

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


def with_its_rule(layer: RoutedExperts, method: FusedMoEMethodBase) -> FusedMoEMethodBase:
    """Build GPTQ's method again: vLLM drops the rules on the way, and takes -1 for the size of a group."""
    if type(method) is not moe_wna16.MoeWNA16Method or method.quant_config.linear_quant_method != "gptq":
        return method
    config = config_for(layer, method.quant_config.full_config)
    if config["group_size"] == -1:  # one for each row
        config = config | {"group_size": WHOLE_ROW}
    return moe_wna16.MoeWNA16Method(moe_wna16.MoeWNA16Config.from_config(config), layer.moe_config)


class AsymmetricGptqConfig(auto_gptq.AutoGPTQConfig):
    """The config of GPTQ with zero points, for which vLLM has no kernel. Its types only size parameters."""

    TYPE_MAP: ClassVar = {
        (bits, symmetric): kind
        for (bits, _), kind in auto_gptq.AutoGPTQConfig.TYPE_MAP.items()
        for symmetric in (True, False)
    }

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """Choose a layer's method, in place of those that would refuse its zero points."""
        if not isinstance(layer, RoutedExperts):
            method = auto_gptq.get_linear_quant_method(self, layer, prefix, DecodedLinearMethod)
            if isinstance(method, DecodedLinearMethod) and not method.quant_config.is_sym:
                return method
        method = super().get_quant_method(layer, prefix)
        if isinstance(layer, RoutedExperts) and not isinstance(method, UnquantizedFusedMoEMethod):
            if not isinstance(layer, Extended):  # nothing would mend the loading of its zero points
                raise Unservable(
                    f"{type(layer).__name__} cannot load asymmetric GPTQ; use another checkpoint"
                )
            return moe_wna16.MoeWNA16Config.from_config(self.full_config).get_quant_method(layer, prefix)
        return method


@register_weight_loader_v2_supported_method
class DecodedLinearMethod(auto_gptq.AutoGPTQLinearMethod, LeftAsLoaded):
    """The method of an asymmetric GPTQ model's dense matrices, which are few. It decodes each as it loads."""

    owned = True

    def __init__(self, quant_config: auto_gptq.AutoGPTQConfig) -> None:
        self.quant_config = quant_config
        self.quant_type = quant_config.quant_type
        self.use_batch_invariant = False
        self.input_dtype = None
        self.kernel = None

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        with NO_LINEAR_KERNEL.applied():
            super().create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """Decode the matrix into the model's dtype."""
        config = self.quant_config
        convention = gptq_convention(
            config.full_config, config.weight_bits, config.group_size, symmetric=False
        )
        tensors = {name: getattr(layer, name).data for name in ("qweight", "scales", "qzeros")}
        values = stored.decoded(tensors, convention, layer.qweight.shape[1]).to(layer.scales.dtype)
        keep_derived(layer, "decoded", values)

    def apply(self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return torch.nn.functional.linear(x, layer.decoded, bias)
