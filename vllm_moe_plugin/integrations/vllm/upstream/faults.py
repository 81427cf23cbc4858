"""Layers that upstream is known to compute wrongly. A test proves each case on upstream's own code.

Anywhere else, a result that differs from upstream's is taken to be ours that is wrong.
"""

from vllm.model_executor.layers.fused_moe import RoutedExperts

from .methods import method_of


def known_fault(layer: RoutedExperts) -> str:
    """Say what upstream would get wrong in this layer, or nothing."""
    return fault_in_experts(layer) or fault_in_routing(layer)


def _is_vllm_gaudis(layer: RoutedExperts) -> bool:
    return type(method_of(layer)).__name__.startswith("HPU")


def fault_in_experts(layer: RoutedExperts) -> str:
    """Say what upstream would get wrong even with the right choice of experts."""
    if not _is_vllm_gaudis(layer):
        return ""
    if layer.swiglu_limit is not None and not layer.activation.value.startswith("swigluoai"):
        return "vllm-gaudi would drop its clamp"
    if layer.apply_router_weight_on_input:
        return "vllm-gaudi would weigh its experts' outputs, and the model weighs their inputs"
    return ""


def fault_in_routing(layer: RoutedExperts) -> str:
    """Say how upstream would choose or weigh the experts wrongly."""
    if not _is_vllm_gaudis(layer) or layer.use_grouped_topk or layer.custom_routing_function is not None:
        return ""
    is_softmax = layer.scoring_func == "softmax" and layer.renormalize
    if is_softmax and layer.e_score_correction_bias is None and layer.routed_scaling_factor == 1:
        return ""
    return "vllm-gaudi would route it by a plain softmax"
