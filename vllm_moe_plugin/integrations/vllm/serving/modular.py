"""Our experts between vLLM's dispatch and its combine.

The layer gets a kernel of ours, round vLLM's own dispatch. For the ranges that it keeps, the method's
kernel runs inside ours, and dispatches nothing. So every rank sends the same messages. They are the ones
that vLLM would send: where its kernel quantises the tokens first, so does ours, and widens them on arrival.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ....ops.checks import Unsupported
from ..upstream.methods import LeftAsLoaded, method_of
from .lora import context_of

# It takes tokens, their weights and ids, and the output to fill.
Fill = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], object]


class PluginExperts(LoRAExpertsMixin, mk.FusedMoEExpertsModular):
    """The experts' part of a modular kernel. Its `quant_config` says how the tokens travel."""

    # Only vLLM's own choice of a kernel asks these.
    _supports_current_device = staticmethod(lambda: True)
    _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = staticmethod(lambda *_: True)
    _supports_activation = staticmethod(lambda *_: True)
    _supports_parallel_config = staticmethod(lambda *_: True)

    def __init__(self, moe_config: FusedMoEConfig, fill: Fill | None) -> None:
        super().__init__(moe_config, FUSED_MOE_UNQUANTIZED_CONFIG)
        self.fill = fill

    @property
    def expects_unquantized_inputs(self) -> bool:
        return self.quant_config.quant_dtype is None

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *rest: object) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (rows, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        """Run our experts on the tokens that vLLM has dispatched to this rank."""
        assert self.fill is not None, "a kernel that only holds adapters is never run"
        x = _widened(hidden_states, a1q_scale, self.quant_config, output.dtype)
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        self.fill(x, weights, topk_ids, output)


def _widened(
    rows: torch.Tensor, scale: torch.Tensor | None, sent: FusedMoEQuantConfig, dtype: torch.dtype
) -> torch.Tensor:
    """Undo the quantisation of tokens that have travelled. A row has one scale, or one for each block."""
    if sent.quant_dtype is None or scale is None:
        return rows
    wide = rows.to(dtype)
    if sent.a1_scale is not None:
        return wide.mul_(sent.a1_scale.reshape(()))
    wide.view(len(rows), scale.shape[1], rows.shape[1] // scale.shape[1]).mul_(scale[:, :, None])
    return wide


def _sent_as(layer: RoutedExperts) -> FusedMoEQuantConfig:
    """Return how vLLM's own kernel would quantise the tokens before it sends them."""
    kernel = method_of(layer).moe_kernel
    if kernel is None or isinstance(kernel.fused_experts, PluginExperts):
        return FUSED_MOE_UNQUANTIZED_CONFIG
    experts = kernel.fused_experts
    quantises = not experts.expects_unquantized_inputs and experts.quant_config.quant_dtype is not None
    return experts.quant_config if quantises else FUSED_MOE_UNQUANTIZED_CONFIG


def check_sent_tokens(layer: RoutedExperts) -> None:
    """Raise Unsupported if vLLM sends the tokens in a form that we cannot widen."""
    sent = _sent_as(layer)
    if sent.quant_dtype is None:
        return
    has_known_scales = sent.a1_scale is not None or sent.per_act_token_quant or sent.block_shape is not None
    if not (isinstance(sent.quant_dtype, torch.dtype) and has_known_scales):
        raise Unsupported(f"vLLM sends tokens between ranks as {sent.quant_dtype}, with scales of its own")


def as_received(layer: RoutedExperts, x: torch.Tensor) -> torch.Tensor:
    """Quantise and widen tokens as dispatch does, with no collective, so that a race counts that time."""
    sent = _sent_as(layer)
    if sent.quant_dtype is None:
        return x
    rows, scale, *_ = MoEPrepareAndFinalizeNoDPEPModular().prepare(x, None, None, 0, None, False, sent)
    return _widened(rows, scale, sent, x.dtype)


def _kernel(layer: RoutedExperts, fill: Fill | None) -> mk.FusedMoEKernel:
    config = layer.moe_config
    transport = maybe_make_prepare_finalize(config, FUSED_MOE_UNQUANTIZED_CONFIG, allow_new_interface=True)
    return mk.FusedMoEKernel(transport, PluginExperts(config, fill))


def give_kernel(layer: RoutedExperts) -> None:
    """Give a kernel to a method that was left without. LoRA keeps its adapters there."""
    method = method_of(layer)
    if method.moe_kernel is None and isinstance(method_of(layer), LeftAsLoaded):
        method.moe_kernel = _kernel(layer, fill=None)


def dispatch_to(layer: RoutedExperts, fill: Fill) -> None:
    """From now on, have vLLM dispatch the layer's tokens to `fill`."""
    kernel = _kernel(layer, fill)
    if method_of(layer).moe_kernel is None:  # or vLLM's runner would dispatch them too
        method_of(layer).moe_kernel = kernel
    no_table = torch.empty(layer.local_num_experts, 0, 0)

    def dispatched(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        context = context_of(layer)
        if context is not None:
            kernel.prepare_finalize.set_lora_context(context)  # each token's adapter travels with it
        sent = _sent_as(layer)  # looked up each time, since a reload may rebuild it
        kernel.fused_experts.quant_config = sent
        return kernel.apply(
            x,
            no_table,
            no_table,
            weights,
            ids,
            layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer._expert_map,
            # Our experts weigh their inputs themselves, but a static scale is that of weighed tokens.
            apply_router_weight_on_input=layer.apply_router_weight_on_input and sent.quant_dtype is not None,
        )

    layer.dispatched = dispatched
