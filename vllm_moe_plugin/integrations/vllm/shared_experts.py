"""Run a layer's shared experts round its routed ones, on vLLM's second stream where vLLM would use it."""

from collections.abc import Callable
from typing import Any

import torch


def can_overlap(runner: Any) -> bool:
    return getattr(runner._shared_experts, "_stream", None) is not None


def beside(shared: Any, x: torch.Tensor | None, routed: Callable[[], Any]) -> tuple[torch.Tensor, Any]:
    if torch.compiler.is_compiling() or not shared.maybe_forward_async(x):
        result = routed()
        return shared._layer(x), result
    try:
        result = routed()
    finally:
        shared.wait()
        output = shared.output  # taking it frees the slot for the next call
    return output, result


def input_width(runner: Any) -> int | None:
    """Return the shared experts' input size, or None if there are none that can run outside a step.

    A collective among them would wait for the other ranks.
    """
    if runner._shared_experts is None:
        return None
    parts = list(runner._shared_experts._layer.modules())
    if any(getattr(part, "reduce_results", False) and getattr(part, "tp_size", 1) > 1 for part in parts):
        return None
    widths = (getattr(part, "input_size", None) or getattr(part, "in_features", None) for part in parts)
    return next(filter(None, widths), None)
