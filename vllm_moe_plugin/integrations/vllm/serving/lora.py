"""The adapters that vLLM has loaded for a layer's experts, and which of them each token uses."""

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext

from ....ops.backends.adapted import AdaptedExperts, LowRank
from ....ops.backends.prepared import Binding
from ....plan.layer import PreparedLayer


def context_of(layer: RoutedExperts) -> MoELoRAContext | None:
    """Return where vLLM keeps the layer's adapters. There is none until it has wrapped the layer."""
    if not layer.moe_config.is_lora_enabled:
        return None
    # The wrapper keeps the kernel that it found, even after a reload has given the method another.
    return layer.quant_method.moe_kernel.fused_experts._lora_context


class Adapters:
    """A layer's LoRA adapters, for batches in which some tokens have one."""

    def __init__(self, layer: RoutedExperts, kernels: PreparedLayer) -> None:
        self.layer = layer
        self.kernels = kernels
        self._experts = Binding[AdaptedExperts]()
        self._any_loaded = Binding[bool]()
        context_of(layer)  # if vLLM has moved it, fail now and not at the first adapter

    def of_tokens(self, count: int) -> torch.Tensor | None:
        """Return each token's adapter, or -1 if it leaves the experts alone. None means that all do."""
        context = context_of(self.layer)
        if context is None:
            return None
        enabled = context.adapter_enabled
        meta = context.punica_wrapper.token_mapping_meta
        adapters = context.local_token_lora_mapping  # if they came with the other ranks' tokens
        if adapters is None:
            if meta.no_lora_flag_cpu.item():
                return None
            adapters = meta.token_lora_mapping
        # A graph outlives the adapters that it was captured with. Elsewhere, read once for each change.
        captured = enabled.is_cuda and torch.cuda.is_current_stream_capturing()
        if not (captured or enabled.is_inference() or self._is_any_loaded(enabled)):
            return None
        adapters = adapters[:count].long()
        return adapters.masked_fill(enabled[adapters] == 0, -1)

    def _is_any_loaded(self, enabled: torch.Tensor) -> bool:
        return self._any_loaded.get([enabled], enabled._version, lambda: bool(enabled.any()))

    def run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, adapters: torch.Tensor
    ) -> torch.Tensor:
        """Run the experts. Tokens with no adapter keep the fused kernels."""
        context = context_of(self.layer)
        assert context is not None
        up = list(map(LowRank, context.w13_lora_a_stacked, context.w13_lora_b_stacked))
        down = list(map(LowRank, context.w2_lora_a_stacked, context.w2_lora_b_stacked))
        tensors = [*self.kernels.source.tensors(), *(each for update in up + down for each in update)]
        adapted = self._experts.get(tensors, (), lambda: self.kernels.adapted(up, down))
        if not self.kernels.reads_in_place:
            self._experts.forget()
        plain = self.kernels.run_experts(x, weights, ids.masked_fill(adapters[:, None] >= 0, -1))
        return plain.add_(adapted(x, weights, ids, adapters))
