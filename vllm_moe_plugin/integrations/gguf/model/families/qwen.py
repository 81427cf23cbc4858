"""Qwen1.5-MoE, Qwen3-MoE, Qwen3-Next, and Qwen3.5 and 3.6."""

from ..keys import Config, Keys
from .common import Family, attention, expert_width, layer_count, shared_expert_names, sizes


def _experts(keys: Keys, renormalises: bool = True) -> Config:
    return dict(
        num_experts=keys.get("expert_count"),
        moe_intermediate_size=expert_width(keys),
        norm_topk_prob=keys.or_other("expert_weights_norm", "norm_topk_prob", renormalises),
    )


def _shared_expert(keys: Keys) -> Config:
    return dict(shared_expert_intermediate_size=keys.file.first_tensor("ffn_up_shexp.weight").shape[0])


def _layer_types(keys: Keys) -> list[str]:
    """List each layer's kind of attention.

    Newer files list the linear layers, and then each MTP layer. Older ones give only an interval.
    """
    layers = layer_count(keys)
    interval = keys.get("full_attention_interval", 0) or 4
    by_interval = [(layer + 1) % interval != 0 for layer in range(layers)]
    is_linear = keys.get("attention.recurrent_layers", by_interval, list)
    if len(is_linear) < layers or any(is_linear[layers:]):
        raise keys.refusal("attention.recurrent_layers", "which does not fit the model's layers")
    return ["linear_attention" if each else "full_attention" for each in is_linear[:layers]]


def _hybrid(keys: Keys) -> Config:
    """Return all but the sizes of a model that mixes full and linear attention."""
    linear = dict(
        layer_types=_layer_types(keys),
        linear_conv_kernel_dim=keys.get("ssm.conv_kernel"),
        linear_key_head_dim=keys.get("ssm.state_size"),
        linear_num_key_heads=keys.get("ssm.group_count"),
        linear_num_value_heads=keys.get("ssm.time_step_rank"),
        linear_value_head_dim=keys.get("ssm.inner_size") // keys.get("ssm.time_step_rank"),
    )
    return attention(keys, partly_rotary=True) | linear | _experts(keys) | _shared_expert(keys)


def _qwen2(keys: Keys) -> Config:
    base = sizes(keys, "qwen2_moe", "Qwen2MoeForCausalLM")
    return base | attention(keys) | _experts(keys, renormalises=False) | _shared_expert(keys)


def _qwen3(keys: Keys) -> Config:
    return sizes(keys, "qwen3_moe", "Qwen3MoeForCausalLM") | attention(keys) | _experts(keys)


def _qwen3_next(keys: Keys) -> Config:
    return sizes(keys, "qwen3_next", "Qwen3NextForCausalLM") | _hybrid(keys)


def _qwen3_5(keys: Keys) -> Config:
    config = sizes(keys, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM") | _hybrid(keys)
    sections = keys.get("rope.dimension_sections", kind=list)
    config["rope_parameters"].update(mrope_section=sections[:3], mrope_interleaved=True)
    return config


SHARED_EXPERT = shared_expert_names(*(f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")))
SEPARATE_PROJECTIONS = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}

QWEN2 = Family(("qwen2_moe",), _qwen2, SHARED_EXPERT)
QWEN3 = Family(("qwen3_moe",), _qwen3)
QWEN3_NEXT = Family(
    ("qwen3_next",),
    _qwen3_next,
    SHARED_EXPERT,
    draft_layers="num_nextn_predict_layers",
    separate_draft=True,
    raised_gains=True,
)
QWEN3_5 = Family(
    ("qwen3_5_moe_text",),
    _qwen3_5,
    SHARED_EXPERT | SEPARATE_PROJECTIONS,
    draft_layers="mtp_num_hidden_layers",
    separate_draft=True,
    raised_gains=True,
    tiled_heads=True,
)
