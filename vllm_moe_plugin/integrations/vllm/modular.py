"""Our experts between vLLM's dispatch and its combine.

The layer gets a kernel of ours, round vLLM's own dispatch. For the ranges that it keeps, the method's
kernel runs inside ours, and dispatches nothing. So every rank sends the same messages.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from .lora import context_of
from .methods import method_of

Fill = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], object]


class PluginExperts(LoRAExpertsMixin, mk.FusedMoEExpertsModular):
    expects_unquantized_inputs = True
    # Only vLLM's own choice of a kernel asks these.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(
        lambda *_: True
    )
    _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)

    def __init__(self, moe_config: Any, fill: Fill) -> None:
        super().__init__(moe_config, FUSED_MOE_UNQUANTIZED_CONFIG)
        self.fill = fill

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *rest: Any) -> Any:
        return (0,), (0,), (rows, hidden)

    def apply(self, output: Any, hidden_states: Any, topk_weights: Any, topk_ids: Any, **_: Any) -> None:
        self.fill(hidden_states, topk_weights, topk_ids, output)


def install(layer: Any, fill: Fill, dispatches: bool) -> None:
    """LoRA needs the method to have a kernel even where nothing is dispatched."""
    config, method = layer.moe_config, method_of(layer)
    transport = maybe_make_prepare_finalize(config, FUSED_MOE_UNQUANTIZED_CONFIG, allow_new_interface=True)
    kernel = mk.FusedMoEKernel(transport, PluginExperts(config, fill))
    if method.moe_kernel is None or _is_ours(method.moe_kernel):
        method.moe_kernel = kernel
    no_table = torch.empty(layer.local_num_experts, 0, 0)

    def forward_modular(x: Any, topk_weights: Any, topk_ids: Any, **_: Any) -> torch.Tensor:
        if (context := context_of(layer)) and hasattr(transport, "set_lora_context"):
            transport.set_lora_context(context)  # so that each token's adapter travels with it
        return kernel.apply(
            *(x, no_table, no_table, topk_weights, topk_ids, layer.activation),
            global_num_experts=layer.global_num_experts,
            expert_map=layer._expert_map,
            apply_router_weight_on_input=False,  # the experts do, and dispatch would do it as well
        )

    if dispatches:
        layer.forward_modular = forward_modular


def _is_ours(kernel: Any) -> bool:
    return isinstance(kernel.fused_experts, PluginExperts)


@contextlib.contextmanager
def _on_this_rank(kernel: Any) -> Iterator[None]:
    transport, kernel.impl.prepare_finalize = kernel.prepare_finalize, MoEPrepareAndFinalizeNoDPEPModular()
    try:
        yield
    finally:
        kernel.impl.prepare_finalize = transport


def run_vllms_experts(layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """On these rows, with no collective. The kernel is looked up each time, since a reload may rebuild it."""
    kernel = method_of(layer).moe_kernel
    with contextlib.nullcontext() if kernel is None or _is_ours(kernel) else _on_this_rank(kernel):
        return type(layer).forward_modular(layer, x=x, topk_weights=weights, topk_ids=ids)
