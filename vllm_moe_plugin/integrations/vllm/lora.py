"""The adapters that vLLM has loaded for a layer's experts, and which of them each token uses."""

from typing import Any

import torch

from ...ops.backends.adapted import AdaptedExperts, LowRank
from ...ops.backends.prepared import Binding
from ...plan.layer import PreparedLayer
from .methods import method_of


def context_of(layer: Any) -> Any:
    """None until vLLM has wrapped the layer, and if its target modules leave the experts out."""
    kernel = method_of(layer).moe_kernel
    return kernel and getattr(kernel.fused_experts, "_lora_context", None)


class Adapters:
    def __init__(self, layer: Any, kernels: PreparedLayer) -> None:
        self.layer, self.kernels = layer, kernels
        self._experts, self._any_loaded = Binding[AdaptedExperts](), Binding[bool]()

    def of_tokens(self, count: int) -> torch.Tensor | None:
        """-1 for a token whose adapter leaves the experts alone. None if that is known to hold for all."""
        if (context := context_of(self.layer)) is None:
            return None
        enabled, meta = context.adapter_enabled, context.punica_wrapper.token_mapping_meta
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
        """Tokens with no adapter keep the fused kernels."""
        context = context_of(self.layer)
        up = list(map(LowRank, context.w13_lora_a_stacked, context.w13_lora_b_stacked))
        down = list(map(LowRank, context.w2_lora_a_stacked, context.w2_lora_b_stacked))
        tensors = [*self.kernels.source.tensors(), *(each for update in up + down for each in update)]
        adapted = self._experts.get(tensors, (), lambda: self.kernels.adapted(up, down))
        if not self.kernels.reads_in_place:
            self._experts.forget()
        plain = self.kernels.run_experts(x, weights, ids.masked_fill(adapters[:, None] >= 0, -1))
        return plain.add_(adapted(x, weights, ids, adapters))
