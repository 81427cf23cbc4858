"""The architectures that load, and the transformers config that a file's header stands for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .file import GgufFile

Config = dict[str, Any]


class Family(NamedTuple):
    model_types: tuple[str, ...]
    own_config: Callable[[GgufFile], Config]
    router: str = "mlp.gate"
    shared: str = "mlp.shared_experts"
    permuted: bool = False  # the converter puts each rotary pair of Q and K rows side by side


def _experts(file: GgufFile) -> Config:
    return dict(num_experts=file.needed("expert_count"), moe_intermediate_size=_width(file))


def _width(file: GgufFile) -> int:
    downs = [name for name in file.tensors if name.endswith(".ffn_down_exps.weight")]
    return file.shape_of(downs[0] if downs else "blk.0.ffn_down_exps.weight")[2]


def _has(file: GgufFile, ending: str) -> bool:
    return any(name.endswith(ending) for name in file.tensors)


def _qwen2(file: GgufFile) -> Config:
    shared = file.shape_of("blk.0.ffn_up_shexp.weight")[0]
    return _experts(file) | dict(norm_topk_prob=False, shared_expert_intermediate_size=shared)


def _qwen3_next(file: GgufFile) -> Config:
    value_heads, every = file.needed("ssm.time_step_rank"), file.option("full_attention_interval", 4)
    kinds = ["linear_attention"] * (every - 1) + ["full_attention"]
    return _qwen2(file) | dict(
        norm_topk_prob=True,
        layer_types=[kinds[layer % every] for layer in range(layer_count(file))],
        linear_conv_kernel_dim=file.needed("ssm.conv_kernel"),
        linear_key_head_dim=file.needed("ssm.state_size"),
        linear_num_key_heads=file.needed("ssm.group_count"),
        linear_num_value_heads=value_heads,
        linear_value_head_dim=file.needed("ssm.inner_size") // value_heads,
        partial_rotary_factor=_rotary_share(file),
    )


def _rotary_share(file: GgufFile) -> float:
    return file.needed("rope.dimension_count") / _head_size(file)


def _head_size(file: GgufFile) -> int:
    usual = file.needed("embedding_length") // file.needed("attention.head_count")
    return file.option("attention.key_length", usual)


def _mixtral(file: GgufFile) -> Config:
    return dict(num_local_experts=file.needed("expert_count"), intermediate_size=_width(file))


def _granite(file: GgufFile) -> Config:
    return _mixtral(file) | dict(
        embedding_multiplier=file.option("embedding_scale", 1.0),
        residual_multiplier=file.option("residual_scale", 1.0),
        attention_multiplier=file.option("attention.scale", _head_size(file) ** -0.5),
        logits_scaling=file.needed("logit_scale"),
    )


def _gpt_oss(file: GgufFile) -> Config:
    rope = _rope(file) | (dict(truncate=False) if file.option("rope.scaling.type") == "yarn" else {})
    return _mixtral(file) | dict(sliding_window=file.needed("attention.sliding_window"), rope_parameters=rope)


def _grouped(file: GgufFile) -> Config:
    return dict(
        n_routed_experts=file.needed("expert_count"),
        moe_intermediate_size=_width(file),
        n_shared_experts=file.needed("expert_shared_count"),
        first_k_dense_replace=file.option("leading_dense_block_count", 0),
        routed_scaling_factor=file.option("expert_weights_scale", 1.0),
        norm_topk_prob=file.option("expert_weights_norm", False),
        n_group=file.option("expert_group_count") or 1,
        topk_group=file.option("expert_group_used_count") or 1,
    )


def _glm(file: GgufFile) -> Config:
    return _grouped(file) | dict(
        use_qk_norm=_has(file, "attn_q_norm.weight"), partial_rotary_factor=_rotary_share(file)
    )


def _deepseek(file: GgufFile) -> Config:
    rotary, rope, biased = file.needed("rope.dimension_count"), _rope(file), _has(file, "exp_probs_b.bias")
    if rope["rope_type"] == "yarn":
        rope |= dict.fromkeys(
            ("mscale", "mscale_all_dim"), 10 * file.needed("rope.scaling.yarn_log_multiplier")
        )
    key, value = (
        file.option(f"attention.{each}_length_mla") or file.needed(f"attention.{each}_length")
        for each in ("key", "value")
    )
    return _grouped(file) | dict(
        model_type="deepseek_v3" if biased else "deepseek_v2",
        topk_method="noaux_tc" if biased else "group_limited_greedy",
        scoring_func="sigmoid" if file.option("expert_gating_func", 1 + biased) == 2 else "softmax",
        num_key_value_heads=file.needed("attention.head_count"),
        q_lora_rank=file.option("attention.q_lora_rank") or None,
        kv_lora_rank=file.needed("attention.kv_lora_rank"),
        head_dim=rotary,
        qk_rope_head_dim=rotary,
        qk_nope_head_dim=key - rotary,
        v_head_dim=value,
        rope_parameters=rope,
    )


FAMILIES = {
    "deepseek2": Family(("deepseek_v3", "deepseek_v2"), _deepseek),
    "glm4moe": Family(("glm4_moe",), _glm),
    "gpt-oss": Family(("gpt_oss",), _gpt_oss, "mlp.router"),
    "granitemoe": Family(("granitemoe",), _granite, "block_sparse_moe.router.layer", permuted=True),
    "llama": Family(("mixtral",), _mixtral, "block_sparse_moe.gate", permuted=True),
    "olmoe": Family(
        ("olmoe",), lambda file: dict(num_experts=file.needed("expert_count"), intermediate_size=_width(file))
    ),
    "qwen2moe": Family(("qwen2_moe",), _qwen2, shared="mlp.shared_expert"),
    "qwen3moe": Family(("qwen3_moe",), lambda file: _experts(file) | dict(norm_topk_prob=True)),
    "qwen3next": Family(("qwen3_next",), _qwen3_next, shared="mlp.shared_expert"),
}
MODEL_TYPES = {name for family in FAMILIES.values() for name in family.model_types}


def is_dense(file: GgufFile) -> bool:
    return not (file.option("expert_count") or _has(file, "_exps.weight"))


def family_of(file: GgufFile) -> Family:
    if is_dense(file):
        raise ValueError(f"{file.path} is dense; pass a mixture-of-experts model")
    if file.architecture not in FAMILIES:
        raise ValueError(
            f"{file.path} has the architecture {file.architecture!r}, which the plugin cannot load; "
            f"use one of {', '.join(FAMILIES)}, or the model's safetensors"
        )
    for layer in range(layer_count(file)):
        if f"blk.{layer}.ffn_down_exps.weight" in file.tensors:
            file.expert_types(layer)
    return FAMILIES[file.architecture]


def layer_count(file: GgufFile) -> int:
    """Less those that only draft tokens."""
    return file.needed("block_count") - file.option("nextn_predict_layers", 0)


def _rope(file: GgufFile) -> Config:
    rope = dict(rope_type="default", rope_theta=file.option("rope.freq_base", 10000.0))
    if (kind := file.option("rope.scaling.type", "none")) == "none":
        return rope
    rope |= dict(rope_type=kind, factor=file.needed("rope.scaling.factor"))
    if kind == "yarn":
        rope |= dict(
            original_max_position_embeddings=file.needed("rope.scaling.original_context_length"),
            beta_fast=file.option("rope.scaling.yarn_beta_fast", 32.0),
            beta_slow=file.option("rope.scaling.yarn_beta_slow", 1.0),
        )
    return rope


def config_of(file: GgufFile) -> Config:
    family, heads = family_of(file), file.needed("attention.head_count")
    ends = [file.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    common = dict(
        model_type=family.model_types[0],
        dtype="bfloat16",
        vocab_size=file.shape_of("token_embd.weight")[0],
        hidden_size=file.needed("embedding_length"),
        intermediate_size=file.option("feed_forward_length") or _width(file),
        num_hidden_layers=layer_count(file),
        max_position_embeddings=file.needed("context_length"),
        num_attention_heads=heads,
        num_key_value_heads=file.option("attention.head_count_kv", heads),
        head_dim=_head_size(file),
        attention_bias=_has(file, "attn_q.bias"),
        rms_norm_eps=file.needed("attention.layer_norm_rms_epsilon"),
        rope_parameters=_rope(file),
        num_experts_per_tok=file.needed("expert_used_count"),
        tie_word_embeddings="output.weight" not in file.tensors,
        bos_token_id=file.get("tokenizer.ggml.bos_token_id"),
        eos_token_id=[each for each in ends if each is not None] or None,
        pad_token_id=None,
    )
    return common | family.own_config(file)
