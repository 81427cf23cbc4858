"""The architectures that load: for each, the transformers config that a header stands for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .file import GgufFile
from .keys import Config, Key, Keys

SCORINGS = {1: "softmax", 2: "sigmoid"}  # by expert_gating_func


class Family(NamedTuple):
    model_types: tuple[str, ...]
    config: Config  # as `Keys.filled` takes it, over COMMON
    implied: Mapping[str, Any] = {}  # keys that can have only this value
    router: str = "mlp.gate"
    shared: str = "mlp.shared_experts"
    names: Mapping[str, str] = {}  # of a layer's tensors, where they differ from names.IN_A_LAYER
    draft_layers: str = ""  # the config's key for the number of MTP layers, where vLLM can draft with them
    raised_gains: bool = False  # the converter adds 1 to the norms' weights
    tiled_heads: bool = False  # it orders linear attention's value heads by their place under a key head
    permuted: bool = False  # the converter puts each rotary pair of Q and K rows side by side


def _layers(keys: Keys) -> int:
    """Less those that only draft tokens."""
    return keys("block_count") - keys("nextn_predict_layers", 0)


def _width(keys: Keys) -> int:
    downs = [name for name in keys.file.tensors if name.endswith(".ffn_down_exps.weight")]
    return keys.file.tensor(downs[0] if downs else "blk.0.ffn_down_exps.weight").shape[-1]


def _head_size(keys: Keys) -> int:
    return keys("attention.key_length", 0) or keys("embedding_length") // keys("attention.head_count")


def _rotary_share(keys: Keys) -> float:
    return keys("rope.dimension_count") / _head_size(keys)


def _rope(keys: Keys, truncate: bool = True) -> Config:
    rope = dict(rope_type="default", rope_theta=keys("rope.freq_base", 10000.0))
    factor, original = keys("rope.scaling.factor", 0), keys("rope.scaling.original_context_length", 0)
    kind = keys("rope.scaling.type", "linear", str)  # as llama.cpp takes it
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "which the plugin cannot honour")
    if kind == "none" or not factor:
        return rope
    rope |= dict(rope_type=kind, factor=factor)
    if kind == "yarn":
        rope |= dict(
            original_max_position_embeddings=original or keys("context_length"),
            beta_fast=keys("rope.scaling.yarn_beta_fast", 32.0),
            beta_slow=keys("rope.scaling.yarn_beta_slow", 1.0),
        )
        if not keys("rope.scaling.yarn_truncate", truncate):
            rope["truncate"] = False
    return rope


def _full_and_linear_layers(keys: Keys) -> list[str]:
    every = keys("full_attention_interval", 0) or 4
    return ["linear_attention" if (layer + 1) % every else "full_attention" for layer in range(_layers(keys))]


def _is_biased(keys: Keys) -> bool:
    return keys.file.has("exp_probs_b.bias")


def _scoring(keys: Keys) -> str:
    if (scoring := keys("expert_gating_func", 0) or (2 if _is_biased(keys) else 1)) not in SCORINGS:
        raise keys.refusal("expert_gating_func", "which this family does not have")
    return SCORINGS[scoring]


def _latent_size(keys: Keys, part: str) -> int:
    return keys(f"attention.{part}_length_mla", 0) or keys(f"attention.{part}_length")


def _deepseek_rope(keys: Keys) -> Config:
    if (rope := _rope(keys))["rope_type"] != "yarn":
        return rope
    return rope | dict.fromkeys(
        ("mscale", "mscale_all_dim"), round(10 * keys("rope.scaling.yarn_log_multiplier"), 6)
    )


def _temperature(keys: Keys) -> Config | None:
    """Queries grow with the logarithm of their position, as in Mistral Large 3."""
    length, beta = keys("attention.temperature_length", 0), keys("attention.temperature_scale", 0)
    if not beta:
        return None
    return dict(
        beta=beta, original_max_position_embeddings=length or keys("rope.scaling.original_context_length")
    )


def _multimodal_rope(keys: Keys) -> Config:
    sections = keys("rope.dimension_sections", kind=list)[:3]
    return _rope(keys) | dict(mrope_section=sections, mrope_interleaved=True)


def _sliding_layers(keys: Keys) -> list[bool]:
    if len(sliding := keys("attention.sliding_window_pattern", kind=list)) != _layers(keys) or all(sliding):
        raise keys.refusal("attention.sliding_window_pattern", "which does not fit the model's layers")
    return sliding


def _key_heads(keys: Keys, sliding: bool) -> int:
    heads = keys("attention.head_count_kv", kind=int | list)
    if isinstance(heads, int):
        return heads
    return next(
        (count for count, each in zip(heads, _sliding_layers(keys), strict=False) if each == sliding), 1
    )


def _gemma_rope(keys: Keys) -> Config:
    """Full layers leave some pairs unturned, which the file says with a huge divisor for each."""
    divisors, full = keys.file.decoded("rope_freqs.weight"), keys("attention.key_length")
    if keys("rope.dimension_count", full) != full:
        raise keys.refusal("rope.dimension_count", "which the plugin cannot honour")
    turned = dict(rope_type="proportional", partial_rotary_factor=float((divisors == 1).double().mean()))
    return dict(
        full_attention=dict(turned, rope_theta=keys("rope.freq_base")),
        sliding_attention=dict(rope_type="default", rope_theta=keys("rope.freq_base_swa", 10000.0)),
    )


COMMON: Config = dict(
    dtype="bfloat16",
    vocab_size=lambda keys: keys.file.tensor("token_embd.weight").shape[0],
    hidden_size=Key("embedding_length"),
    intermediate_size=lambda keys: keys("feed_forward_length", 0) or _width(keys),
    num_hidden_layers=_layers,
    max_position_embeddings=Key("context_length"),
    num_attention_heads=Key("attention.head_count"),
    num_key_value_heads=lambda keys: keys("attention.head_count_kv", 0) or keys("attention.head_count"),
    head_dim=_head_size,
    attention_bias=lambda keys: keys.file.has("attn_q.bias"),
    rms_norm_eps=Key("attention.layer_norm_rms_epsilon"),
    rope_parameters=_rope,
    num_experts_per_tok=Key("expert_used_count"),
    tie_word_embeddings=lambda keys: "output.weight" not in keys.file.tensors,
    pad_token_id=None,
)
MIXTRAL: Config = dict(num_local_experts=Key("expert_count"), intermediate_size=_width)
QWEN: Config = dict(
    num_experts=Key("expert_count"),
    moe_intermediate_size=_width,
    norm_topk_prob=Key("expert_weights_norm", True),
)
QWEN_SHARED: Config = QWEN | dict(
    shared_expert_intermediate_size=lambda keys: keys.file.tensor("blk.0.ffn_up_shexp.weight").shape[0]
)
QWEN_NEXT: Config = QWEN_SHARED | dict(
    layer_types=_full_and_linear_layers,
    linear_conv_kernel_dim=Key("ssm.conv_kernel"),
    linear_key_head_dim=Key("ssm.state_size"),
    linear_num_key_heads=Key("ssm.group_count"),
    linear_num_value_heads=Key("ssm.time_step_rank"),
    linear_value_head_dim=lambda keys: keys("ssm.inner_size") // keys("ssm.time_step_rank"),
    partial_rotary_factor=_rotary_share,
)
GROUPED: Config = dict(
    n_routed_experts=Key("expert_count"),
    moe_intermediate_size=_width,
    n_shared_experts=Key("expert_shared_count"),
    first_k_dense_replace=Key("leading_dense_block_count", 0),
    routed_scaling_factor=Key("expert_weights_scale", 1.0),
    norm_topk_prob=Key("expert_weights_norm", False),
    n_group=Key("expert_group_count", 1),
    topk_group=Key("expert_group_used_count", 1),
)
DEEPSEEK: Config = GROUPED | dict(
    model_type=lambda keys: "deepseek_v3" if _is_biased(keys) else "deepseek_v2",
    topk_method=lambda keys: "noaux_tc" if _is_biased(keys) else "group_limited_greedy",
    scoring_func=_scoring,
    num_key_value_heads=Key("attention.head_count"),
    q_lora_rank=lambda keys: keys("attention.q_lora_rank", 0) or None,
    kv_lora_rank=Key("attention.kv_lora_rank"),
    head_dim=Key("rope.dimension_count"),
    qk_rope_head_dim=Key("rope.dimension_count"),
    qk_nope_head_dim=lambda keys: _latent_size(keys, "key") - keys("rope.dimension_count"),
    v_head_dim=lambda keys: _latent_size(keys, "value"),
    rope_parameters=_deepseek_rope,
    llama_4_scaling=_temperature,
)
GEMMA: Config = dict(
    enable_moe_block=True,
    num_experts=Key("expert_count"),
    top_k_experts=Key("expert_used_count"),
    moe_intermediate_size=_width,
    layer_types=lambda keys: [f"{'sliding' if each else 'full'}_attention" for each in _sliding_layers(keys)],
    sliding_window=Key("attention.sliding_window"),
    head_dim=Key("attention.key_length_swa"),
    global_head_dim=Key("attention.key_length"),
    num_key_value_heads=lambda keys: _key_heads(keys, sliding=True),
    num_global_key_value_heads=lambda keys: _key_heads(keys, sliding=False),
    attention_k_eq_v=lambda keys: (
        f"blk.{_sliding_layers(keys).index(False)}.attn_v.weight" not in keys.file.tensors
    ),
    rope_parameters=_gemma_rope,
    final_logit_softcapping=lambda keys: keys("final_logit_softcapping", 0) or None,
    hidden_size_per_layer_input=0,
)
GEMMA_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{end}": f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
QWEN_3_5_NAMES = {
    name: f"linear_attn.in_proj_{part}"
    for name, part in dict(attn_qkv="qkv", attn_gate="z", ssm_beta="b", ssm_alpha="a").items()
}

FAMILIES = {
    "deepseek2": Family(("deepseek_v3", "deepseek_v2"), DEEPSEEK, draft_layers="num_nextn_predict_layers"),
    "gemma4": Family(
        ("gemma4_text",),
        GEMMA,
        implied={"attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0},
        router="router.proj",
        names=GEMMA_NAMES,
    ),
    "glm4moe": Family(
        ("glm4_moe",),
        GROUPED
        | dict(
            use_qk_norm=lambda keys: keys.file.has("attn_q_norm.weight"), partial_rotary_factor=_rotary_share
        ),
        implied={"expert_gating_func": 2},
        draft_layers="num_nextn_predict_layers",
    ),
    "gpt-oss": Family(
        ("gpt_oss",),
        MIXTRAL
        | dict(
            sliding_window=Key("attention.sliding_window"),
            rope_parameters=lambda keys: _rope(keys, truncate=False),
        ),
        router="mlp.router",
    ),
    "granitemoe": Family(
        ("granitemoe",),
        MIXTRAL
        | dict(
            embedding_multiplier=Key("embedding_scale", 1.0),
            residual_multiplier=Key("residual_scale", 1.0),
            attention_multiplier=lambda keys: keys("attention.scale", 0) or _head_size(keys) ** -0.5,
            logits_scaling=Key("logit_scale"),
        ),
        router="block_sparse_moe.router.layer",
        permuted=True,
    ),
    "llama": Family(("mixtral",), MIXTRAL, router="block_sparse_moe.gate", permuted=True),
    "olmoe": Family(("olmoe",), dict(num_experts=Key("expert_count"), intermediate_size=_width)),
    "qwen2moe": Family(
        ("qwen2_moe",),
        QWEN_SHARED | dict(norm_topk_prob=Key("expert_weights_norm", False)),
        shared="mlp.shared_expert",
    ),
    "qwen3moe": Family(("qwen3_moe",), QWEN),
    "qwen3next": Family(("qwen3_next",), QWEN_NEXT, shared="mlp.shared_expert", raised_gains=True),
    "qwen35moe": Family(
        ("qwen3_5_moe_text",),
        QWEN_NEXT | dict(rope_parameters=_multimodal_rope),
        shared="mlp.shared_expert",
        names=QWEN_3_5_NAMES,
        raised_gains=True,
        tiled_heads=True,
        draft_layers="mtp_num_hidden_layers",
    ),
    "minimax-m2": Family(
        ("minimax_m2",),
        MIXTRAL
        | dict(
            rotary_dim=Key("rope.dimension_count"),
            partial_rotary_factor=_rotary_share,
            scoring_func="sigmoid",
            use_routing_bias=True,
        ),
        implied={"expert_gating_func": 2},
        router="block_sparse_moe.gate",
        names={"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"},
    ),
}
MODEL_TYPES = {name for family in FAMILIES.values() for name in family.model_types}


def family_of(file: GgufFile) -> Family:
    if file.is_dense:
        raise file.fault("is dense; pass a mixture-of-experts model")
    if file.architecture not in FAMILIES:
        raise file.fault(
            f"has the architecture {file.architecture!r}, which the plugin cannot load; "
            f"use one of {', '.join(FAMILIES)}, or the model's safetensors"
        )
    return FAMILIES[file.architecture]


def describes(other: Mapping[str, Any], file: GgufFile) -> bool:
    """Whether a config may be this file's own model's."""
    sizes = file.tensor("token_embd.weight").shape
    return other.get("model_type") in family_of(file).model_types and other.get("hidden_size") == sizes[-1]


def config_of(file: GgufFile, other: Mapping[str, Any] = {}) -> Config:
    """`other` is another config, which only fills in what the header lacks."""
    family, keys = family_of(file), Keys(file, other if describes(other, file) else {})
    config = keys.filled({"model_type": family.model_types[0]} | COMMON | family.config)
    if family.draft_layers:
        config[family.draft_layers] = keys("nextn_predict_layers", 0) * file.has(".nextn.eh_proj.weight")
    keys("feed_forward_length", 0)  # where every layer has experts, it is of none
    whole = {
        "rope.freq_base_swa": config["rope_parameters"].get("rope_theta"),
        **dict.fromkeys(
            ("rope.dimension_count", "rope.dimension_count_swa", "attention.value_length_swa"),
            config["head_dim"],
        ),
    }
    keys.refuse_the_unread(whole | dict(family.implied))
    for layer in range(config["num_hidden_layers"]):
        if f"blk.{layer}.ffn_down_exps.weight" in file.tensors:
            file.expert_types(layer)
    return config | {name: config[name] or 1 for name in config.keys() & {"n_group", "topk_group"}}
