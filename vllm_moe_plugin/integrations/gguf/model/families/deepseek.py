"""DeepSeek V2 to V4. Kimi K2, Mistral Large 3 and GLM-4.7-Flash have V3's architecture."""

from ..keys import Config, Keys
from .common import (
    SIGMOID,
    SOFTMAX,
    SQRT_SOFTPLUS,
    Family,
    expert_width,
    grouped_experts,
    layer_count,
    rope,
    shared_expert_names,
    sizes,
)

SCORINGS = {SOFTMAX: "softmax", SIGMOID: "sigmoid"}
COMPRESS_RATIOS = {0, 4, 128}  # V4's sliding, sparse and heavily compressed layers


def _scoring(keys: Keys, has_bias: bool) -> str:
    function = keys.get("expert_gating_func", 0) or (SIGMOID if has_bias else SOFTMAX)
    if function not in SCORINGS:
        raise keys.refusal("expert_gating_func", "which this family does not have")
    return SCORINGS[function]


def _latent_size(keys: Keys, part: str) -> int:
    return keys.get(f"attention.{part}_length_mla", 0) or keys.get(f"attention.{part}_length")


def _temperature(keys: Keys) -> Config | None:
    """Read the attention's temperature.

    Queries grow with the logarithm of their position. Only Mistral Large 3 has this.
    """
    length = keys.get("attention.temperature_length", 0)
    beta = keys.get("attention.temperature_scale", 0)
    if not beta:
        return None
    length = length or keys.get("rope.scaling.original_context_length")
    return dict(beta=beta, original_max_position_embeddings=length)


def _scaled_rope(keys: Keys) -> Config:
    parameters = rope(keys)
    if parameters["rope_type"] != "yarn":
        return parameters
    strength = round(10 * keys.get("rope.scaling.yarn_log_multiplier"), 6)
    if _temperature(keys):
        # The temperature takes the place of YaRN's gain on the scores. The original says so with
        # `apply_scale: false`, which the converter drops.
        return parameters | dict(mscale=0.0, mscale_all_dim=0.0, attention_factor=1.0)
    return parameters | dict(mscale=strength, mscale_all_dim=strength)


def _deepseek2(keys: Keys) -> Config:
    has_bias = keys.file.has("exp_probs_b.bias")
    if has_bias:
        # vLLM gives tool calls the ids that Kimi was trained on only under Kimi's own type.
        is_kimi = keys.file.values.get("tokenizer.ggml.pre") == "kimi-k2"
        base = sizes(keys, "kimi_k2" if is_kimi else "deepseek_v3", "DeepseekV3ForCausalLM")
    else:
        base = sizes(keys, "deepseek_v2", "DeepseekV2ForCausalLM")
    rotary_size = keys.get("rope.dimension_count")
    own = dict(
        topk_method="noaux_tc" if has_bias else "group_limited_greedy",
        scoring_func=_scoring(keys, has_bias),
        num_key_value_heads=keys.get("attention.head_count"),
        q_lora_rank=keys.get("attention.q_lora_rank", 0) or None,
        kv_lora_rank=keys.get("attention.kv_lora_rank"),
        head_dim=rotary_size,
        qk_rope_head_dim=rotary_size,
        qk_nope_head_dim=_latent_size(keys, "key") - rotary_size,
        v_head_dim=_latent_size(keys, "value"),
        rope_parameters=_scaled_rope(keys),
        llama_4_scaling=_temperature(keys),
    )
    return base | grouped_experts(keys) | own


def _clamp(keys: Keys) -> float:
    """Return the one limit that vLLM applies to every expert. Some files omit the shared expert's."""
    routed = keys.get("swiglu_clamp_exp", kind=list)
    shared = keys.get("swiglu_clamp_shexp", routed, list)
    for key, limits in (("swiglu_clamp_exp", routed), ("swiglu_clamp_shexp", shared)):
        if not limits or set(limits) != set(routed[:1]) or limits[0] <= 0:
            raise keys.refusal(key, "and vLLM has one positive limit for all experts")
    return routed[0]


def _compress_ratios(keys: Keys) -> list[int]:
    layers = layer_count(keys)
    ratios = keys.get("attention.compress_ratios", kind=list)[:layers]  # the rest are MTP layers'
    if len(ratios) < layers or not COMPRESS_RATIOS.issuperset(ratios):
        raise keys.refusal("attention.compress_ratios", "and each layer needs 0, 4 or 128")
    return ratios


def _deepseek4(keys: Keys) -> Config:
    keys.expect("expert_gating_func", SQRT_SOFTPLUS)
    keys.expect("embedding_length_out", keys.get("hyper_connection.count") * keys.get("embedding_length"))
    rope_parameters = rope(keys)
    attention = dict(
        num_key_value_heads=keys.get("attention.head_count_kv"),
        head_dim=keys.get("attention.key_length"),
        qk_rope_head_dim=keys.get("rope.dimension_count"),
        q_lora_rank=keys.get("attention.q_lora_rank"),
        o_lora_rank=keys.get("attention.output_lora_rank"),
        o_groups=keys.get("attention.output_group_count"),
        sliding_window=keys.get("attention.sliding_window"),
        compress_ratios=_compress_ratios(keys),
        index_n_heads=keys.get("attention.indexer.head_count"),
        index_head_dim=keys.get("attention.indexer.key_length"),
        index_topk=keys.get("attention.indexer.top_k"),
        rope_theta=rope_parameters["rope_theta"],
        compress_rope_theta=keys.get("attention.compress_rope_freq_base"),
        rope_parameters=rope_parameters,  # its scaling is of the compressed layers alone
    )
    experts = dict(
        n_routed_experts=keys.get("expert_count"),
        moe_intermediate_size=expert_width(keys),
        n_shared_experts=keys.get("expert_shared_count"),
        routed_scaling_factor=keys.get("expert_weights_scale"),
        norm_topk_prob=keys.get("expert_weights_norm"),
        scoring_func="sqrtsoftplus",
        topk_method="noaux_tc",  # or vLLM builds no selection bias
        num_hash_layers=keys.get("hash_layer_count", 0),
        hidden_act="silu",
        swiglu_limit=_clamp(keys),
    )
    residuals = dict(
        hc_mult=keys.get("hyper_connection.count"),
        hc_sinkhorn_iters=keys.get("hyper_connection.sinkhorn_iterations"),
        hc_eps=keys.get("hyper_connection.epsilon"),
    )
    config = sizes(keys, "deepseek_v4", "DeepseekV4ForCausalLM") | attention | experts | residuals
    del config["intermediate_size"]  # in this family, another name for the experts' width
    return config


def _compressor_names(in_the_file: str, module: str) -> dict[str, str]:
    return {
        f"{in_the_file}_kv": f"{module}.wkv",
        f"{in_the_file}_gate": f"{module}.wgate",
        f"{in_the_file}_norm": f"{module}.norm",
        f"{in_the_file}_ape.weight": f"{module}.ape",
    }


HYPER_CONNECTION = ("fn", "base", "scale")
V4_NAMES = {
    "output": "head",
    **{f"output_hc_{part}.weight": f"hc_head_{part}" for part in HYPER_CONNECTION},
    **{f"hc_attn_{part}.weight": f"hc_attn_{part}" for part in HYPER_CONNECTION},
    **{f"hc_ffn_{part}.weight": f"hc_ffn_{part}" for part in HYPER_CONNECTION},
    "attn_norm": "attn_norm",
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    "attn_sinks.weight": "attn.attn_sink",
    **_compressor_names("attn_compressor", "attn.compressor"),
    **_compressor_names("indexer_compressor", "attn.indexer.compressor"),
    "indexer.attn_q_b": "attn.indexer.wq_b",
    "indexer.proj": "attn.indexer.weights_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "ffn.gate",
    "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
    "exp_probs_b.bias": "ffn.gate.bias",
    "exp_probs_b_vl.bias": "",  # it routes only the tokens of images
    **shared_expert_names("ffn.shared_experts.w1", "ffn.shared_experts.w3", "ffn.shared_experts.w2"),
}

DEEPSEEK2 = Family(("deepseek_v3", "deepseek_v2"), _deepseek2, draft_layers="num_nextn_predict_layers")
DEEPSEEK4 = Family(("deepseek_v4",), _deepseek4, V4_NAMES)
