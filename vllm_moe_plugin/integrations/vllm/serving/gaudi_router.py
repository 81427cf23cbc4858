"""Route a layer that is left to vllm-gaudi, whose methods would drop its router's options."""

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ....ops.backends.base import Choice
from ....ops.backends.prepared import BACKENDS
from ....ops.backends.routers import BoundRouter
from ....ops.checks import Unsupported
from ....ops.measure.compare import ROUTING_TOLERANCE, routing_error
from ....ops.measure.samples import Sampler
from ....plan.platform import Platform
from ..upstream.describe import routing_of
from ..upstream.layer import options_of_router

CHECKED_TOKENS = 16


def install_router(runner: MoERunner, platform: Platform) -> bool:
    """Make our router the layer's own routing function, which those methods do call.

    Returns whether it did. They route by groups rightly themselves.
    """
    layer = runner.routed_experts
    router = runner.router
    if layer.use_grouped_topk or runner.moe_config.moe_parallel_config.enable_eplb:
        return False
    try:
        options = options_of_router(router)
        routing, _ = routing_of(router, runner.moe_config.num_experts)
    except Unsupported:
        return False
    if routing is None or options is None:
        return False
    bound = BoundRouter(BACKENDS["hpu"], routing, None, False)

    def bias() -> torch.Tensor | None:
        return router.e_score_correction_bias if options.takes_bias else None

    def route(gating_output: torch.Tensor, **_: object) -> Choice:
        return bound(gating_output, bias())

    logits = Sampler(platform.device).logits(CHECKED_TOKENS, runner.moe_config.num_experts)
    if routing_error(*route(logits), logits, routing, bias()) > ROUTING_TOLERANCE:
        return False
    layer.custom_routing_function = route
    return True
