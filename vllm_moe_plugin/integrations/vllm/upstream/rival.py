"""Call vLLM's own router and experts outside a step, and leave no trace of it."""

import contextlib
from collections.abc import Iterator

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

from ....ops.backends.base import Choice, Tiles
from ....patches.scoped import OWN_WORKSPACE
from ....plan.record import LayerRecord
from ....plan.subject import Batch, Rival
from ....settings import logger
from . import tuned
from .faults import known_fault
from .methods import LeftAsLoaded, activation_rounding, is_owned, method_of


class Upstream(Rival):
    """vLLM's way to run one layer."""

    def __init__(self, runner: MoERunner, vllm_config: VllmConfig, device: torch.device) -> None:
        self.runner = runner
        self.layer = runner.routed_experts
        self.config = vllm_config
        self.device = device
        self.name = "" if is_owned(self.layer) else type(method_of(self.layer)).__name__
        self.known_fault = known_fault(self.layer)

    def rounding(self) -> str:
        method = method_of(self.layer)
        return "" if isinstance(method, LeftAsLoaded) else activation_rounding(method)

    def run(self, batch: Batch) -> torch.Tensor:
        """Run its router and experts, with the padding that they need and our kernels skip."""
        padded = self._padded(batch.x)
        self.layer._ensure_moe_quant_config_init()
        if self.layer.quant_method.is_monolithic:
            out = self.layer.forward_monolithic(x=padded, router_logits=batch.logits)
        else:
            out = run_vllms_experts(self.layer, padded, *(batch.choice or self._route(padded, batch.logits)))
        return out[:, : batch.x.shape[1]]

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        return MoERunner._maybe_pad_hidden_states(self.runner, None, x)[0]

    def _route(self, x: torch.Tensor, logits: torch.Tensor) -> Choice:
        dtype = self.layer.quant_method.topk_indices_dtype
        return self.runner.router.select_experts(
            hidden_states=x, router_logits=logits, topk_indices_dtype=dtype
        )

    def as_it_routes(self, batch: Batch) -> Batch:
        if batch.choice and self.layer.quant_method.is_monolithic:
            return batch._replace(choice=self._route(batch.x, batch.logits))
        return batch

    def can_run(self, batch: Batch) -> bool:
        """Whether vLLM's kernels run this batch without an error."""
        if batch.choice and self.layer.quant_method.is_monolithic:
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
        layer = self.layer
        if layer.quant_method.is_monolithic:
            return  # such a kernel takes nothing from the workspace
        layer._ensure_moe_quant_config_init()
        for tokens in token_counts:
            x = torch.zeros(tokens, record.shape.hidden, dtype=layer.moe_config.in_dtype, device=self.device)
            ids = torch.arange(record.shape.top_k, device=self.device).repeat(tokens, 1)
            ids = ids.to(layer.quant_method.topk_indices_dtype or torch.int32)
            run_vllms_experts(layer, self._padded(x), torch.ones_like(ids, dtype=torch.float32), ids)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        # In newer releases a draft's layers load in another lane, and this manager has one.
        lane = vars(workspace).get("use_workspace_lane", contextlib.nullcontext)
        with OWN_WORKSPACE.applied(), set_forward_context(None, self.config), lane(0):
            workspace.init_workspace_manager(self.device)
            yield


def run_vllms_experts(
    layer: RoutedExperts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Run vLLM's experts on these rows, with no collective."""
    kernel = method_of(layer).moe_kernel  # looked up each time, since a reload may rebuild it
    if kernel is None:
        return layer.vllm_forward_modular(x, weights, ids)
    transport = kernel.prepare_finalize
    kernel.impl.prepare_finalize = MoEPrepareAndFinalizeNoDPEPModular()
    try:
        return layer.vllm_forward_modular(x, weights, ids)
    finally:
        kernel.impl.prepare_finalize = transport
