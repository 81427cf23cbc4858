"""vllm-gaudi's MoE methods, as far as the plugin meets them. `ci/gaudi` tests the real ones alike."""

import functools
import os
import sys
import types

import torch
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config

from tests.stand_ins.vllm_gaudi import VllmMixtureOfExpertsOp
from vllm_moe_plugin.ops import Routing, route
from vllm_moe_plugin.patches.scoped import NO_KERNEL

REPLACED = (
    *("UnquantizedFusedMoEMethod", "Fp8MoEMethod", "GptOssMxfp4MoEMethod"),
    *("CompressedTensorsW8A8Fp8MoEMethod", "CompressedTensorsWNA16MoEMethod"),
)


class OnGaudi:
    is_monolithic = True

    def process_weights_after_loading(self, layer):
        if hasattr(layer, "w13_weight"):
            if layer.w13_weight.dtype == torch.float8_e4m3fn:
                _prepare_fp8(layer)
            layer.moe_op = VllmMixtureOfExpertsOp(layer, layer.moe_config.ep_rank * layer.local_num_experts)

    def get_fused_moe_quant_config(self, layer):
        return None

    def apply_monolithic(self, layer, x, router_logits, **_):
        """Without groups or a function of the layer's own, every option of the router is dropped."""
        if layer.use_grouped_topk:
            groups = layer.num_expert_group, layer.topk_group
            routing = Routing(
                layer.top_k, layer.scoring_func, layer.renormalize, *groups, layer.routed_scaling_factor
            )
            weights, ids = route(router_logits, routing, layer.e_score_correction_bias, "reference")
        elif layer.custom_routing_function:
            options = dict(topk=layer.top_k, renormalize=layer.renormalize)
            weights, ids = layer.custom_routing_function(
                hidden_states=x, gating_output=router_logits, **options
            )
        else:
            weights, ids = router_logits.float().softmax(1).topk(layer.top_k)
            weights /= weights.sum(1, keepdim=True)
        if layer.activation.value == "swigluoai_uninterleave":
            return _unfused_swigluoai(layer, x, ids, weights)
        return layer.moe_op(x, ids.long(), weights.to(x.dtype))


def _unfused_swigluoai(layer, x, ids, weights):
    gate, up = torch.einsum("th,tknh->tkn", x.float(), layer.w13_weight[ids].float()).chunk(2, -1)
    gate = gate.clamp(max=layer.swiglu_limit)
    up = up.clamp(-layer.swiglu_limit, layer.swiglu_limit) + layer.swiglu_beta
    middle = gate * (layer.swiglu_alpha * gate).sigmoid() * up
    return torch.einsum("tk,tki,tkhi->th", weights, middle, layer.w2_weight[ids].float()).to(x.dtype)


def _prepare_fp8(layer):
    for prefix in ("w13", "w2"):
        name = next(
            each for each in (f"{prefix}_weight_scale_inv", f"{prefix}_weight_scale") if hasattr(layer, each)
        )
        table, scale = getattr(layer, f"{prefix}_weight"), getattr(layer, name)
        if scale.dim() == 3 and scale.shape[1] < table.shape[1] and "QUANT_CONFIG" not in os.environ:
            side = table.shape[1] // scale.shape[1]
            values = table.float() * scale.repeat_interleave(side, 1).repeat_interleave(side, 2)
            scale.data = values.abs().amax(2) / 448
            table.data = (values / scale[:, :, None]).to(table.dtype)
    if layer.w13_input_scale is not None:
        layer.w13_input_scale.data = layer.w13_input_scale.max()


def _replacing(build):
    def built(*arguments, **named):
        with NO_KERNEL.applied():
            method = build(*arguments, **named)
        if (kind := type(method)).__name__ in REPLACED:
            method.__class__ = type(
                f"HPU{kind.__name__}",
                (kind,),
                {name: each for name, each in vars(OnGaudi).items() if name[0] != "_"},
            )
        return method

    return built


@functools.cache
def _register_dense_only_schemes():
    def for_dense_layers(config, layer, prefix):
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    members = dict(get_quant_method=for_dense_layers, from_config=classmethod(lambda kind, _: kind()))
    for name in ("awq", "gptq"):
        register_quantization_config(f"{name}_hpu")(
            type(
                f"{name.upper()}HPUConfig",
                (Fp8Config,),
                dict(
                    members,
                    override_quantization_method=classmethod(
                        lambda _, stated, asked, hf_config=None, own=f"{name}_hpu": (
                            own if asked == own else None
                        )
                    ),
                ),
            )
        )


def install(monkeypatch):
    _register_dense_only_schemes()
    monkeypatch.setitem(sys.modules, "vllm_gaudi.ops", types.ModuleType("ops"))
    for config in (Fp8Config, CompressedTensorsConfig, GptOssMxfp4Config, MoeWNA16Config):
        monkeypatch.setattr(config, "get_quant_method", _replacing(config.get_quant_method))
    plain = routed_experts.UnquantizedFusedMoEMethod
    choose = routed_experts.RoutedExperts._get_quant_method

    def method_of(self, prefix, quant_config, *rest):
        method = choose(self, prefix, quant_config, *rest)
        return _replacing(lambda: method)() if type(method) is plain else method

    monkeypatch.setattr(routed_experts.RoutedExperts, "_get_quant_method", method_of)
