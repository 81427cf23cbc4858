"""Call vLLM's own router and experts outside a step, and leave no trace of it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

from ...ops.backends.base import Tiles
from ...patches.scoped import OWN_WORKSPACE
from ...plan.record import LayerRecord
from ...plan.subject import Batch, Rival
from ...settings import logger
from . import tuned
from .methods import method_of
from .modular import run_vllms_experts


class Upstream(Rival):
    def __init__(self, runner: Any, vllm_config: Any, device: torch.device) -> None:
        self.runner, self.config, self.device = runner, vllm_config, device
        method = method_of(runner.routed_experts)
        self.name = "" if getattr(method, "owned", False) else type(method).__name__

    def run(self, batch: Batch) -> torch.Tensor:
        """Run its router and experts, with the padding that they need and our kernels skip."""
        padded = MoERunner._maybe_pad_hidden_states(self.runner, None, batch.x)[0]
        return self._run(batch._replace(x=padded))[:, : batch.x.shape[1]]

    def _run(self, batch: Batch) -> torch.Tensor:
        layer = self.runner.routed_experts
        layer._ensure_moe_quant_config_init()
        if layer.quant_method.is_monolithic:
            return layer.forward_monolithic(x=batch.x, router_logits=batch.logits)
        weights, ids = batch.choice or self.runner.router.select_experts(
            hidden_states=batch.x,
            router_logits=batch.logits,
            topk_indices_dtype=layer.quant_method.topk_indices_dtype,
        )
        return run_vllms_experts(layer, batch.x, weights, ids)

    def can_run(self, batch: Batch) -> bool:
        if batch.choice and self.runner.routed_experts.quant_method.is_monolithic:
            return True  # it routes by itself, which only a real step can show
        try:
            self.run(batch)
        except Exception:
            logger.debug("moe plugin: vLLM's kernels fail too", exc_info=True)
            return False
        return True

    def tuned_tiles(self, record: LayerRecord, tokens: int) -> Tiles | None:
        return tuned.tuned_tiles(record.shape, tokens) if current_platform.is_cuda_alike() else None

    def reserve(self, record: LayerRecord, token_counts: list[int]) -> None:
        """Grow vLLM's workspace before it is locked. The profile run is ours, so it does not."""
        layer, shape = self.runner.routed_experts, record.shape
        if layer.quant_method.is_monolithic:
            return  # such a kernel takes nothing from the workspace
        layer._ensure_moe_quant_config_init()
        for tokens in token_counts:
            x = torch.zeros(tokens, shape.hidden, dtype=self.runner.moe_config.in_dtype, device=self.device)
            x = MoERunner._maybe_pad_hidden_states(self.runner, None, x)[0]
            ids = torch.arange(shape.top_k, device=self.device).repeat(tokens, 1)
            ids = ids.to(layer.quant_method.topk_indices_dtype or torch.int32)
            run_vllms_experts(layer, x, torch.ones_like(ids, dtype=torch.float32), ids)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        # A draft's layers load in another lane, and this manager has one.
        lane = getattr(workspace, "use_workspace_lane", contextlib.nullcontext)
        with OWN_WORKSPACE.applied(), set_forward_context(None, self.config), lane(0):
            workspace.init_workspace_manager(self.device)
            yield
