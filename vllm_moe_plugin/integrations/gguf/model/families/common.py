"""What the families share: the record of one, and the parts of a config that every header has."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..keys import Config, Keys

# The values of expert_gating_func.
SOFTMAX = 1
SIGMOID = 2
SQRT_SOFTPLUS = 4


class Family(NamedTuple):
    """One of llama.cpp's architectures."""

    model_types: tuple[str, ...]  # that a config of the same model may have
    config: Callable[[Keys], Config]
    # The checkpoint's names for tensors, where they differ from layout.IN_A_LAYER and layout.OUTSIDE_LAYERS.
    names: Mapping[str, str] = {}
    draft_layers: str = ""  # the config's key for the number of MTP layers, where vLLM can draft with them
    separate_draft: bool = False  # the checkpoint keeps its MTP layers under `mtp.`, and numbers them from 0
    # What the converter does to the tensors:
    raised_gains: bool = False  # it adds 1 to the norms' weights
    tiled_heads: bool = False  # it orders linear attention's value heads by their place under a key head
    paired_rotary_rows: bool = False  # it puts each rotary pair of Q and K rows side by side


def shared_expert_names(gate: str, up: str, down: str) -> dict[str, str]:
    return {"ffn_gate_shexp": gate, "ffn_up_shexp": up, "ffn_down_shexp": down}


def layer_count(keys: Keys) -> int:
    """Return the number of layers, less those that only draft tokens."""
    blocks = keys.get("block_count")
    drafting = keys.get("nextn_predict_layers", 0)
    # antirez's DeepSeek V4 files state an MTP layer that they neither hold nor count among their blocks.
    ends_in_a_usual_layer = keys.file.has(f"blk.{blocks - 1}.") and not keys.file.has(".nextn.")
    return blocks if ends_in_a_usual_layer else blocks - drafting


def expert_width(keys: Keys) -> int:
    return keys.file.first_tensor("ffn_down_exps.weight").shape[-1]


def head_size(keys: Keys) -> int:
    stated = keys.get("attention.key_length", 0)
    return stated or keys.get("embedding_length") // keys.get("attention.head_count")


def rotary_share(keys: Keys) -> float:
    return keys.get("rope.dimension_count") / head_size(keys)


def rope(keys: Keys, truncates: bool = True) -> Config:
    """Return `rope_parameters`. `truncates` is the family's way with the ends of YaRN's ramp."""
    parameters = dict(rope_type="default", rope_theta=keys.get("rope.freq_base", 10000.0))
    keys.expect("rope.freq_base_swa", parameters["rope_theta"])
    factor = keys.get("rope.scaling.factor", 0)
    original_length = keys.get("rope.scaling.original_context_length", 0)
    kind = keys.get("rope.scaling.type", "linear", str)  # as llama.cpp takes it
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type")
    if kind == "none" or not factor:
        return parameters
    parameters.update(rope_type=kind, factor=factor)
    if kind == "yarn":
        parameters.update(
            original_max_position_embeddings=original_length or keys.get("context_length"),
            beta_fast=keys.get("rope.scaling.yarn_beta_fast", 32.0),
            beta_slow=keys.get("rope.scaling.yarn_beta_slow", 1.0),
        )
        if not keys.get("rope.scaling.yarn_truncate", truncates):
            parameters["truncate"] = False
    return parameters


def sizes(keys: Keys, model_type: str, model_class: str) -> Config:
    """Return what every family's config has."""
    file = keys.file
    return dict(
        model_type=model_type,
        architectures=[model_class],
        dtype="bfloat16",
        vocab_size=file.tensor("token_embd.weight").shape[0],
        hidden_size=keys.get("embedding_length"),
        intermediate_size=keys.get("feed_forward_length", 0) or expert_width(keys),
        num_hidden_layers=layer_count(keys),
        max_position_embeddings=keys.get("context_length"),
        num_attention_heads=keys.get("attention.head_count"),
        rms_norm_eps=keys.get("attention.layer_norm_rms_epsilon"),
        num_experts_per_tok=keys.get("expert_used_count"),
        tie_word_embeddings="output.weight" not in file.tensors,
        attention_bias=file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        pad_token_id=None,
    )


def attention(keys: Keys, partly_rotary: bool = False) -> Config:
    """Return the config of grouped-query attention that is alike in every layer."""
    config = dict(
        num_key_value_heads=keys.get("attention.head_count_kv", 0) or keys.get("attention.head_count"),
        head_dim=head_size(keys),
        rope_parameters=rope(keys),
    )
    for key in ("rope.dimension_count_swa", "attention.value_length_swa"):
        keys.expect(key, head_size(keys))
    if partly_rotary:
        config["partial_rotary_factor"] = rotary_share(keys)
    else:
        keys.expect("rope.dimension_count", head_size(keys))
    return config


def grouped_experts(keys: Keys) -> Config:
    """Return the config of an MoE block as DeepSeek and GLM have it."""
    return dict(
        n_routed_experts=keys.get("expert_count"),
        moe_intermediate_size=expert_width(keys),
        n_shared_experts=keys.get("expert_shared_count"),
        first_k_dense_replace=keys.or_other("leading_dense_block_count", "first_k_dense_replace", 0),
        routed_scaling_factor=keys.or_other("expert_weights_scale", "routed_scaling_factor", 1.0),
        norm_topk_prob=keys.or_other("expert_weights_norm", "norm_topk_prob", False),
        n_group=keys.or_other("expert_group_count", "n_group", 1) or 1,
        topk_group=keys.or_other("expert_group_used_count", "topk_group", 1) or 1,
    )
