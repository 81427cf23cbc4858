"""Layers that vllm-gaudi would not load, or would route wrongly."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from ... import settings
from ...ops.backends.prepared import BACKENDS
from ...ops.backends.routers import BoundRouter
from ...ops.measure.compare import ROUTING_TOLERANCE, routing_error
from ...ops.measure.samples import Sampler
from ...plan.platform import Platform
from . import owning
from .describe import routing_of


def method_for(layer: Any, build: Callable[[], Any]) -> Any:
    if type(layer.quant_config).__name__ in ("AWQHPUConfig", "GPTQHPUConfig"):  # they know no experts
        from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config

        stated = get_current_vllm_config().model_config.hf_config.quantization_config
        return _owned(lambda: MoeWNA16Config.from_config(stated).get_quant_method(layer, layer.layer_name))
    method = owning.method_for(layer, build)
    if type(method).__name__ == "HPUCompressedTensorsWNA16MoEMethod" and settings.takes_weights():
        vllms = next(
            kind for kind in type(method).__mro__ if kind.__name__ == "CompressedTensorsWNA16MoEMethod"
        )
        return _owned(lambda: vllms(method.weight_quant, method.input_quant, method.moe, layer.layer_name))
    return method


def _owned(build: Callable[[], Any]) -> Any:
    method = owning.built_plain(build)
    return owning.left_as_loaded(method, owned=True) if "WNA16" in type(method).__name__ else method


def lend_router(runner: Any, platform: Platform) -> bool:
    """Its methods call a layer's own routing function before they dispatch. Grouped routing is right."""
    layer, router, experts = runner.routed_experts, runner.router, runner.moe_config.num_experts
    routing, _ = routing_of(router, experts)
    if routing is None or layer.use_grouped_topk or runner.moe_config.moe_parallel_config.enable_eplb:
        return False
    bound = BoundRouter(BACKENDS["hpu"], routing, None, False)

    def route(gating_output: torch.Tensor, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return bound(gating_output, getattr(router, "e_score_correction_bias", None))

    logits, bias = (
        Sampler(platform.device).logits(16, experts),
        getattr(router, "e_score_correction_bias", None),
    )
    if routing_error(*route(logits), logits, routing, bias) > ROUTING_TOLERANCE:
        return False
    layer.custom_routing_function = route
    return True
