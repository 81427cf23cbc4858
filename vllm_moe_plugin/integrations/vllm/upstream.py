"""Call vLLM's own router and experts outside a step, and leave no trace of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker import workspace

from ...plan.trial import Batch
from ...settings import logger


class Upstream:
    def __init__(self, runner: Any, vllm_config: Any, place: torch.device) -> None:
        self.runner, self.config, self.place = runner, vllm_config, place
        self.name = type(runner.routed_experts.quant_method).__name__

    def run(self, batch: Batch) -> torch.Tensor:
        layer = self.runner.routed_experts
        layer._ensure_moe_quant_config_init()
        if layer.quant_method.is_monolithic:
            return layer.forward_monolithic(x=batch.x, router_logits=batch.logits)
        weights, ids = batch.choice or self.runner.router.select_experts(
            hidden_states=batch.x,
            router_logits=batch.logits,
            topk_indices_dtype=layer.quant_method.topk_indices_dtype,
        )
        return layer.forward_modular(x=batch.x, topk_weights=weights, topk_ids=ids)

    def can_run(self, batch: Batch) -> bool:
        if batch.choice and self.runner.routed_experts.quant_method.is_monolithic:
            return True  # it routes by itself, which only a real step can show
        try:
            self.run(batch)
        except Exception:
            logger.debug("moe plugin: vLLM's kernels fail too", exc_info=True)
            return False
        return True

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """vLLM's kernels grow a workspace that is never freed, and would count as the model's weights."""
        serving = workspace._manager
        workspace._manager = workspace.WorkspaceManager(self.place)
        try:
            with set_forward_context(None, self.config):
                yield
        finally:
            workspace._manager = serving
