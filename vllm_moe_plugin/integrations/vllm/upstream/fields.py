"""Every option that vLLM 0.30 to 0.36 keeps on the parts of an MoE layer.

Each name here is honoured by `layer.py`, or does not bear on the result. Each release of vLLM brings a few
more, and a layer that has one stays with vLLM until it has been looked at and added.
"""

from collections.abc import Iterable

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONFIG = _names("""
    num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts
    activation device routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded
    intermediate_size_per_partition intermediate_size_per_partition_unpadded intermediate_pad moe_backend
    max_num_tokens elastic_ep_max_dp_size has_bias is_lora_enabled has_hash_routing require_decomposed_backend
    require_partial_expert_execution require_routing_replay_capture shared_expert_prefix skip_final_all_reduce
    defer_moe_finalize _defer_moe_finalize defer_moe_finalize_max_num_tokens swiglu_limit swiglu_alpha
    swiglu_beta activation_situ_beta activation_situ_linear_beta max_capture_size tp_shard_with_padding
    rocm_aiter_fmoe_enabled aiter_fmoe_shared_expert_enabled is_fused_shared_expert_requested
    qat_activation_key use_mxfp4_w4a4_dsv4
""")
PARALLEL_CONFIG = _names("""
    tp_size pcp_size dp_size ep_size sp_size tp_rank pcp_rank dp_rank ep_rank use_ep all2all_backend
    enable_eplb mori_ep_v2
""")
# As it stands before its method is chosen. Methods, models and platforms then add their own.
EXPERTS = _names("""
    layer_name moe_config quant_config ckpt_gate_proj_name ckpt_down_proj_name ckpt_up_proj_name
    is_fused_checkpoint_transposed expert_map_manager hidden_size global_num_experts local_num_experts
    params_dtype expert_placement_strategy rocm_aiter_fmoe_enabled top_k activation renormalize
    use_grouped_topk num_expert_group topk_group custom_routing_function scoring_func routed_scaling_factor
    swiglu_limit swiglu_alpha swiglu_beta e_score_correction_bias routing_sink apply_router_weight_on_input
    hash_indices_table _loaded_expert_biases lora_base_layer_prefix _expert_map expert_mask
    expert_global_to_physical expert_physical_to_global expert_local_to_global _fused_shared_expert_quantizer
""")
# As its constructor leaves it.
RUNNER = _names("""
    layer_name moe_config router routed_experts gate shared_expert_gate _shared_experts enable_dbo
    routed_input_transform routed_output_transform routed_scaling_factor routed_scale_mode _fse_fuse_gate
    _combined_gate_weight _vllm_entry _already_called_process_weights_after_loading
""")
_EVERY_ROUTER = _names("""
    top_k global_num_experts scoring_func renormalize eplb_state capture_fn _routing_replay_out bias_vl
    image_sentinel_lo
""")
_SCALED_AND_BIASED = _names("routed_scaling_factor e_score_correction_bias num_fused_shared_experts")
ROUTERS = {
    "FusedTopKRouter": _EVERY_ROUTER,
    "FusedTopKBiasRouter": _EVERY_ROUTER
    | _SCALED_AND_BIASED
    | _names("_hash_indices_table shared_expert_weight"),
    "GroupedTopKRouter": _EVERY_ROUTER
    | _SCALED_AND_BIASED
    | _names("num_expert_group topk_group skip_padding"),
    "AiterSharedRoutedFusedMoERouter": _EVERY_ROUTER
    | _names("num_fused_shared_experts has_shared_expert_gate"),
}
# What follows w13_ and w2_ in the name of a layer's tensor. The last five are the plugin's own.
TABLES = _names("""
    weight qweight weight_packed qweight_type weight_shape bias scales weight_scale weight_scale_inv
    weight_scale_2 weight_global_scale qzeros weight_zero_point input_scale input_scale_2 input_global_scale
    input_zero_point g_idx weight_g_idx g_idx_sort_indices row_scale fp8 fp8_scale op_scale op_zero
""")

_TORCHS_OWN = frozenset(vars(torch.nn.Module()))


def attribute_names(part: object) -> set[str]:
    """List what an object holds, whether in its slots, its dictionary, or a module's tables."""
    if not hasattr(part, "__dict__"):
        return set(part.__slots__)  # type: ignore[attr-defined]
    names = set(vars(part))
    if isinstance(part, torch.nn.Module):
        names.update(part._parameters, part._buffers, part._modules)
    return names - _TORCHS_OWN


def unknown(owner: str, names: Iterable[str], known: frozenset[str]) -> tuple[str, ...]:
    """Return those of the names that are not known, each after its owner's."""
    return tuple(f"{owner}.{name}" for name in sorted(set(names) - known))
