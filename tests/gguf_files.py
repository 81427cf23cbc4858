"""Write GGUF files with any mix of types, or with a fault. llama.cpp reads them in engines/test_gguf.py.

For files as users have them, see tests/gguf/converter.py.
"""

import json
import re

import gguf
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.families import GROUPED, LATENT, build

ARCHITECTURES = dict(
    qwen3_moe="qwen3moe",
    glm4_moe="glm4moe",
    granitemoe="granitemoe",
    mixtral="llama",
    deepseek_v3="deepseek2",
    gpt_oss="gpt-oss",
    qwen3_next="qwen3next",
    qwen2_moe="qwen2moe",
    olmoe="olmoe",
    qwen3_5_moe_text="qwen35moe",
    gemma4_text="gemma4",
    minimax_m2="minimax-m2",
    glm4_moe_lite="deepseek2",
)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64)
# Whatever a header must carry differs from transformers' default.
CHANGES = dict(
    glm4_moe=dict(attention_bias=True, use_qk_norm=True, first_k_dense_replace=1, num_hidden_layers=3),
    granitemoe=dict(
        embedding_multiplier=3.0, residual_multiplier=0.7, attention_multiplier=0.3, logits_scaling=2.0
    ),
    deepseek_v3=dict(rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    gpt_oss=dict(rope_parameters=YARN | dict(truncate=False), sliding_window=16),
    qwen3_next=dict(
        num_experts=6,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
        head_dim=32,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    ),
    gemma4_text=dict(
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=32,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=16,
        head_dim=32,
        global_head_dim=64,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30.0,
    ),
    minimax_m2=dict(
        num_local_experts=6,
        head_dim=32,
        rotary_dim=16,
        partial_rotary_factor=0.5,
        scoring_func="sigmoid",
        use_routing_bias=True,
    ),
    glm4_moe_lite=GROUPED
    | LATENT
    | dict(n_group=1, topk_group=1, first_k_dense_replace=1, num_hidden_layers=3),
)
CHANGES["qwen3_5_moe_text"] = CHANGES["qwen3_next"] | dict(
    rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], mrope_interleaved=True)
)
LATENT_FAMILIES = ("deepseek_v3", "glm4_moe_lite")
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def tiny(family, **changes):
    model = build(
        family,
        **{"num_attention_heads": 4 if family in ("mixtral", "granitemoe") else 2}
        | CHANGES.get(family, {})
        | changes,
    )
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.add_(1)
        elif "norm" in name:
            tensor.add_(torch.randn_like(tensor) / 8)
        elif re.search(r"self_attn\.(q|k)\w*_proj", name):
            tensor.mul_(2)  # so that the order of their rows decides the tokens
    return model


def gemma_metadata(config):
    layers, rope = config.per_layer_config, config.rope_parameters
    sizes = {"_swa": layers[0].head_dim, "": layers[1].head_dim}
    keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
    return {key + end: size for key in keys for end, size in sizes.items()} | {
        "attention.head_count_kv": [layers[each].num_key_value_heads for each in range(2)],
        "attention.sliding_window_pattern": [True, False],
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "expert_count": config.num_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base": rope["full_attention"]["rope_theta"],
        "rope.freq_base_swa": rope["sliding_attention"]["rope_theta"],
    }


def metadata(config, tensors):
    found = {key: config.to_dict().get(name) for key, name in KEYS.items()}
    if config.model_type == "gemma4_text":
        return {key: value for key, value in found.items() if value is not None} | gemma_metadata(config)
    count, _, width = next(each for name, each in tensors.items() if "down_exps.weight" in name).shape
    rope, head = (
        config.rope_parameters,
        found["attention.key_length"] or config.hidden_size // config.num_attention_heads,
    )
    found |= {
        "expert_count": count,
        "expert_feed_forward_length": width,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    found["rope.dimension_count"] = int(head * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] == "yarn":
        found |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if config.model_type in ("glm4_moe", *LATENT_FAMILIES):
        found |= {"expert_gating_func": 2, "expert_weights_norm": config.norm_topk_prob}
    if config.model_type == "minimax_m2":
        found["expert_gating_func"] = 2
    if "mrope_section" in rope:
        found["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if config.model_type in LATENT_FAMILIES:
        found |= {
            "rope.dimension_count": config.qk_rope_head_dim,
            "leading_dense_block_count": sum(name.endswith("ffn_up.weight") for name in tensors),
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0),
        }
    if config.model_type.startswith(("qwen3_next", "qwen3_5")):
        found["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        found["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    if config.model_type != "gpt_oss":
        found["attention.sliding_window"] = None
    return {key: value for key, value in found.items() if value is not None}


def tiled(name, tensor, config):
    """Qwen3.5's value heads: the first of every key head, then the second."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    start = 2 * keys * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
    axis, each = int("out_proj" in name), values // keys
    heads = torch.arange(start, tensor.shape[axis]).view(values, -1)
    order = [heads[key * each + place] for place in range(each) for key in range(keys)]
    return tensor.index_select(axis, torch.cat([torch.arange(start), *order]))


def converted(name, tensor, config):
    """Names that the gguf library can map, and views wherever the tensor may be quantised."""
    stem, kind = name.rpartition(".")[0], config.model_type
    own = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    if found := (own | {"layer_scalar": "layer_output_scale.weight"}).get(name.split(".", 3)[-1]):
        return {f"blk.{name.split('.')[2]}.{found}": tensor}
    if kind == "qwen3_5_moe_text" and "linear_attn" in name and "norm" not in name:
        tensor = tiled(name, tensor, config)
    if kind == "gemma4_text" and "gate_up_proj" in name:
        return {f"blk.{name.split('.')[2]}.ffn_gate_up_exps.weight": tensor}
    if ".experts." in name:
        ending = "bias" if name.endswith("_bias") else "weight"
        tensor = tensor.mT if kind == "gpt_oss" and ending == "weight" else tensor
        halves = (tensor[:, ::2], tensor[:, 1::2]) if kind == "gpt_oss" else tensor.chunk(2, 1)
        parts = dict(zip(("gate", "up"), halves, strict=True)) if "gate_up" in name else {"down": tensor}
        return {f"blk.{name.split('.')[2]}.ffn_{part}_exps.{ending}": each for part, each in parts.items()}
    if kind in ("mixtral", "granitemoe") and stem.endswith(("q_proj", "k_proj")):
        heads = config.num_attention_heads if stem.endswith("q_proj") else config.num_key_value_heads
        size = len(tensor) // heads
        order = [
            head * size + pair + half * size // 2
            for head in range(heads)
            for pair in range(size // 2)
            for half in (0, 1)
        ]
        return {name: tensor[order]}
    if stem.endswith("kv_b_proj"):
        keys, values = tensor.view(config.num_attention_heads, -1, tensor.shape[1]).split(
            [config.qk_nope_head_dim, config.v_head_dim], 1
        )
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if stem.endswith("in_proj_qkvz"):
        heads, key = config.linear_num_key_heads, config.linear_key_head_dim
        value = config.linear_num_value_heads // heads * config.linear_value_head_dim
        *qkv, z = (
            each.flatten(0, 1)
            for each in tensor.view(heads, -1, tensor.shape[1]).split([key, key, value, value], 1)
        )
        layer = f"blk.{name.split('.')[2]}"
        return {f"{layer}.attn_qkv.weight": torch.cat(qkv), f"{layer}.attn_gate.weight": z}
    if name.endswith("A_log"):
        tensor = -tensor.exp()
    elif stem.endswith(("conv1d", "shared_expert_gate")):
        tensor = tensor.squeeze()
    elif (
        kind.startswith(("qwen3_next", "qwen3_5"))
        and stem.endswith("norm")
        and not stem.endswith("linear_attn.norm")
    ):
        tensor = tensor + 1
    for old, new in (
        ("dt_bias", "dt_proj.bias"),
        ("sinks", "sinks.weight"),
        ("mlp.e_score", "block_sparse_moe.e_score"),
        ("e_score_correction_bias", "e_score_correction.bias"),
        ("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
    ):
        name = name.replace(old, new)
    return {name: tensor}


def tensors_of(model):
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    buffers = [
        each for each in model.named_buffers() if each[0].endswith(("correction_bias", "layer_scalar"))
    ]
    found = {
        each if each.startswith("blk.") else names.get_name(each, try_suffixes=[".weight", ".bias"]): part
        for name, tensor in (*model.named_parameters(), *buffers)
        for each, part in converted(name, tensor.data, config).items()
    }
    if architecture == "gemma4":
        found["rope_freqs.weight"] = torch.tensor([1.0] * 8 + [1e30] * 24)
    return found


def add_vocabulary(writer, size, tokenizer, special):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_add_bos_token(False)
    if tokenizer is None:
        letters = [bytes_to_unicode()[code] for code in range(size - 1 - len(special))]
        tokens, merges, special, end = (
            [*letters, "ab", *special],
            ["a b"],
            range(len(letters) + 1, size),
            size - 1,
        )
    else:
        tokens, special, end = (
            tokenizer.convert_ids_to_tokens(range(size)),
            tokenizer.added_tokens_decoder,
            tokenizer.eos_token_id,
        )
        merges = [
            " ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        ]
        writer.add_chat_template(tokenizer.chat_template)
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if place in special else gguf.TokenType.NORMAL for place in range(size)]
    )
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)


def save_gguf(
    model,
    path,
    types=None,
    edit=None,
    tokenizer=None,
    architecture=None,
    special=("<end>",),
    extra=None,
    **splitting,
):
    """`types` is a ggml type for each pattern of names. `model` is rounded as the file is."""
    tensors, architecture = tensors_of(model), architecture or ARCHITECTURES[model.config.model_type]
    values = metadata(model.config, tensors)
    if edit:
        edit(tensors, values)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    add[list] = writer.add_array
    for key, value in values.items():
        add[type(value)](f"{architecture}.{key}", value)
    add_vocabulary(writer, model.config.vocab_size, tokenizer, special)
    if extra:
        extra(writer)
    for name, tensor in tensors.items():
        wanted = [kind for pattern, kind in (types or {}).items() if re.search(pattern, name)]
        kind = gguf.GGMLQuantizationType[
            wanted[0] if wanted and name.endswith("weight") and tensor.dim() > 1 else "F32"
        ]
        data = gguf.quantize(tensor.float().contiguous().numpy(), kind)
        tensor.copy_(torch.tensor(gguf.dequantize(data, kind)))
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
