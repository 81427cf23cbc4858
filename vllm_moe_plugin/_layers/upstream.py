"""Call vLLM's own router and experts outside a step, and leave no trace of it."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker import workspace

from .trial import Batch


def run(runner: Any, batch: Batch) -> torch.Tensor:
    layer = runner.routed_experts
    layer._ensure_moe_quant_config_init()
    if layer.quant_method.is_monolithic:
        return layer.forward_monolithic(x=batch.x, router_logits=batch.logits)
    weights, ids = batch.choice or runner.router.select_experts(
        hidden_states=batch.x,
        router_logits=batch.logits,
        topk_indices_dtype=layer.quant_method.topk_indices_dtype,
    )
    return layer.forward_modular(x=batch.x, topk_weights=weights, topk_ids=ids)


@contextlib.contextmanager
def undisturbed(vllm_config: Any, place: torch.device) -> Iterator[None]:
    """vLLM's kernels grow a workspace that is never freed, and would be counted as the model's weights."""
    serving = workspace._manager
    workspace._manager = workspace.WorkspaceManager(place)
    try:
        with set_forward_context(None, vllm_config):
            yield
    finally:
        workspace._manager = serving
        if place.type == "cuda":
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
