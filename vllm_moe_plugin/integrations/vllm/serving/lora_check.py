"""The start-up check of the LoRA path: a random adapter, cut and stored by vLLM's own code."""

import functools

import torch
from vllm.config import VllmConfig
from vllm.lora.layers.fused_moe import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ....ops.backends.adapted import LowRank
from ....plan.adapters import Adapter, Stored, adapter_fault, joined
from ....plan.trial import Trial
from ..loading.share import span_of


def has_fused_adapters(model: torch.nn.Module, vllm_config: VllmConfig) -> bool:
    """Whether vLLM will give the model's layers one update for gate and up together."""
    lora = vllm_config.lora_config
    if lora is None or not hasattr(model, "is_3d_moe_weight"):  # vLLM refuses LoRA for such a model
        return False
    return bool(model.is_3d_moe_weight) and not lora.enable_mixed_moe_lora_format


def lora_fault(runner: MoERunner, trial: Trial, fused: bool) -> str:
    """Say how the layer is wrong with an adapter that vLLM has loaded, or nothing."""
    config = runner.moe_config
    lora = runner.routed_experts.vllm_config.lora_config
    rank = vars(lora).get("max_expert_lora_rank") or lora.max_lora_rank  # only newer releases have the first
    width = config.intermediate_size
    adapter = Adapter.random(trial, config.hidden_dim_unpadded, width, rank, lora.lora_dtype)
    if lora.enable_moe_shared_loras and not fused:  # vLLM then keeps these two of the first expert alone
        adapter.shrink_up[1:] = adapter.shrink_up[0]
        adapter.expand_down[1:] = adapter.expand_down[0]
    store = functools.partial(_as_vllm_stores, runner, trial.source.experts().interleaved, fused)
    return adapter_fault(trial, adapter, span_of(runner.routed_experts, width), store)


def _as_vllm_stores(runner: MoERunner, interleaved: bool, fused: bool, adapter: Adapter) -> Stored:
    """Load the adapter into a wrapper like the one that vLLM will put round the layer, and drop that."""
    layer = runner.routed_experts
    config = layer.vllm_config
    method = layer.quant_method
    try:
        wrapper = (FusedMoE3DWithLoRA if fused else FusedMoEWithLoRA)(runner)
    finally:
        del layer.quant_method  # the wrapper's is a module, which only a module may replace
        layer.quant_method = method
    wrapper.create_lora_weights(1, config.lora_config, config.model_config.hf_config)
    shrink_up, halves, shrink_down, expand_down = adapter
    if fused:
        wrapper.set_lora(0, [shrink_up, shrink_down], [joined(halves, interleaved), expand_down])
    else:
        wrapper.set_lora(0, [shrink_up, shrink_down, shrink_up], [halves[0], expand_down, halves[-1]])
    up = list(map(LowRank, wrapper.w13_lora_a_stacked, wrapper.w13_lora_b_stacked))
    down = list(map(LowRank, wrapper.w2_lora_a_stacked, wrapper.w2_lora_b_stacked))
    return up, down
