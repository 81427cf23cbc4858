"""Gemma 4, whose sliding and full layers differ in their heads and their rotation."""

from ..keys import Config, Keys
from .common import Family, expert_width, layer_count, sizes

ROTARY_DIVISORS = "rope_freqs.weight"


def _sliding_layers(keys: Keys) -> list[bool]:
    is_sliding = keys.get("attention.sliding_window_pattern", kind=list)
    if len(is_sliding) != layer_count(keys) or all(is_sliding):
        raise keys.refusal("attention.sliding_window_pattern", "which does not fit the model's layers")
    return is_sliding


def _key_heads(keys: Keys, sliding: bool) -> int:
    heads = keys.get("attention.head_count_kv", kind=int | list)
    if isinstance(heads, int):
        return heads
    by_layer = zip(heads, _sliding_layers(keys), strict=False)
    return next((count for count, is_sliding in by_layer if is_sliding == sliding), 1)


def _rope(keys: Keys) -> Config:
    """Read the rotary embedding of each kind of layer.

    Full layers leave some pairs unturned, which the file says with a huge divisor for each.
    """
    keys.expect("rope.dimension_count", keys.get("attention.key_length"))
    keys.expect("rope.dimension_count_swa", keys.get("attention.key_length_swa"))
    is_turned = keys.file.decoded(ROTARY_DIVISORS) == 1
    return dict(
        full_attention=dict(
            rope_type="proportional",
            partial_rotary_factor=float(is_turned.double().mean()),
            rope_theta=keys.get("rope.freq_base"),
        ),
        sliding_attention=dict(rope_type="default", rope_theta=keys.get("rope.freq_base_swa", 10000.0)),
    )


def _gemma4(keys: Keys) -> Config:
    keys.expect("attention.shared_kv_layers", 0)
    keys.expect("embedding_length_per_layer_input", 0)
    keys.expect("attention.value_length_swa", keys.get("attention.key_length_swa"))
    is_sliding = _sliding_layers(keys)
    full_layer = f"blk.{is_sliding.index(False)}"
    has_values = keys.file.has(f"{full_layer}.attn_v.") or keys.file.has(f"{full_layer}.attn_qkv.")
    return sizes(keys, "gemma4_text", "Gemma4ForCausalLM") | dict(
        enable_moe_block=True,
        num_experts=keys.get("expert_count"),
        top_k_experts=keys.get("expert_used_count"),
        moe_intermediate_size=expert_width(keys),
        layer_types=["sliding_attention" if each else "full_attention" for each in is_sliding],
        sliding_window=keys.get("attention.sliding_window"),
        head_dim=keys.get("attention.key_length_swa"),
        global_head_dim=keys.get("attention.key_length"),
        num_key_value_heads=_key_heads(keys, sliding=True),
        num_global_key_value_heads=_key_heads(keys, sliding=False),
        attention_k_eq_v=not has_values,
        rope_parameters=_rope(keys),
        final_logit_softcapping=keys.get("final_logit_softcapping", 0) or None,
        hidden_size_per_layer_input=0,
    )


GEMMA4 = Family(
    ("gemma4_text",),
    _gemma4,
    {
        ROTARY_DIVISORS: "",  # the config has what it says
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm": "post_feedforward_layernorm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
    },
)
