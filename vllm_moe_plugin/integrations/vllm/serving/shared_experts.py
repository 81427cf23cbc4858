"""Run a layer's shared experts round its routed ones, on vLLM's second stream where vLLM would use it."""

from collections.abc import Callable

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear


def can_overlap(runner: MoERunner) -> bool:
    return runner._shared_experts is not None and runner._shared_experts._stream is not None


def beside(
    shared: SharedExperts, x: torch.Tensor | None, routed: Callable[[], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the shared experts' result, and that of `routed`."""
    if torch.compiler.is_compiling() or not shared.maybe_forward_async(x):
        result = routed()
        return shared._layer(x), result
    try:
        result = routed()
    finally:
        shared.wait()
        output = shared.output  # taking it frees the slot for the next call
    return output, result


def input_width(runner: MoERunner) -> int | None:
    """Return the shared experts' input size, or None if there are none that can run outside a step.

    A collective among them would wait for the other ranks.
    """
    if runner._shared_experts is None:
        return None
    parts = list(runner._shared_experts._layer.modules())
    if any(
        isinstance(part, RowParallelLinear) and part.reduce_results and part.tp_size > 1 for part in parts
    ):
        return None
    for part in parts:
        if isinstance(part, LinearBase):
            return part.input_size
        if isinstance(part, torch.nn.Linear):
            return part.in_features
    return None
