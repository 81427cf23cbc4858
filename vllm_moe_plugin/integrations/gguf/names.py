"""Each tensor's name in the original checkpoint, and how to undo what the converter did to it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .families import Family, family_of
from .file import GgufFile

OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in ("q", "k")},
    **{f"attn_{each}_norm": f"self_attn.{each}_layernorm" for each in ("q_a", "kv_a")},
    "attn_output": "self_attn.o_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_k_b": "self_attn.kv_b_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_shexp": f"{{0.shared}}.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp": "{0.router}",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "attn_qkv": "linear_attn.in_proj_qkvz",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
# What a draft layer has beside a layer's usual tensors: as DeepSeek and GLM name them, and as Qwen does.
IN_A_DRAFT = {
    "eh_proj": ("eh_proj", "fc"),
    "enorm": ("enorm", "pre_fc_norm_embedding"),
    "hnorm": ("hnorm", "pre_fc_norm_hidden"),
    "shared_head_norm": ("shared_head.norm", "norm"),
}
PARTNERS = {"attn_k_b": "attn_v_b", "attn_qkv": "attn_gate"}  # two tensors that were one
EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.(weight|bias)")


class Origin(NamedTuple):
    tensors: tuple[str, ...]
    restore: Callable[..., torch.Tensor] = lambda tensor: tensor
    moves_columns: bool = False  # else it can restore packed rows too


class Contents(NamedTuple):
    origins: dict[str, Origin]  # by the checkpoint's name, for all but the routed experts
    experts: dict[int, set[str]]  # by layer
    drafting: list[str]  # tensors of layers that only draft tokens


def draft_contents_of(file: GgufFile, config: Any) -> Contents:
    """`config` is the target's, whose embedding and output matrix the draft shares."""
    first, is_qwen = config.num_hidden_layers, family_of(file).raised_gains
    own = contents_of(file, config).drafting
    found = contents_of(file, config, [name for name in own if ".nextn." not in name])
    origins = {
        re.sub(r"^model\.layers\.(\d+)", lambda at: f"mtp.layers.{int(at[1]) - first}", name)
        if is_qwen
        else name: origin
        for name, origin in found.origins.items()
    }
    for name in own:
        if (stem := name.split(".")[-2]) in IN_A_DRAFT:
            where = "mtp" if is_qwen else f"model.layers.{name.split('.')[1]}"
            restore = _restorer("draft_norm" if "norm" in stem else stem, family_of(file), config)
            origins[f"{where}.{IN_A_DRAFT[stem][is_qwen]}.weight"] = Origin((name,), restore)
    return found._replace(origins=origins)


def contents_of(file: GgufFile, config: Any, only: list[str] | None = None) -> Contents:
    """Every tensor, or each of `only`, is in the result or in the error."""
    family, found = family_of(file), Contents({}, {}, [])
    unknown: list[str] = []
    in_a_layer, partners = IN_A_LAYER | dict(family.names), PARTNERS.keys() - family.names.keys()
    for name in file.tensors if only is None else only:
        inside = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        layer, rest = (int(inside[1]), inside[2]) if inside else (-1, name)
        stem, _, ending = rest.partition(".")
        if layer >= config.num_hidden_layers and only is None:
            (found.drafting if file.option("nextn_predict_layers") else unknown).append(name)
        elif not inside and stem in OUTSIDE_LAYERS:
            found.origins[f"{OUTSIDE_LAYERS[stem]}.{ending}"] = Origin(
                (name,), _restorer(stem, family, config)
            )
        elif inside and EXPERTS.fullmatch(rest):
            found.experts.setdefault(layer, set()).add(name)
        elif inside and (rest in in_a_layer or stem in in_a_layer):
            original = in_a_layer.get(rest) or f"{in_a_layer[stem].format(family)}.{ending}"
            names = (name, name.replace(stem, PARTNERS[stem])) if stem in partners else (name,)
            found.origins[f"model.layers.{layer}.{original}"] = Origin(
                names, _restorer(stem, family, config), family.tiled_heads and stem == "ssm_out"
            )
        elif (name, config.model_type) == ("rope_freqs.weight", "gemma4_text"):
            pass  # the config has what it says
        else:
            unknown.append(name)
    used = {name for origin in found.origins.values() for name in origin.tensors}
    if unknown := [name for name in unknown if name not in used]:
        raise file.fault(
            f"has {len(unknown)} tensors that {config.model_type} has no place for, such as "
            f"{', '.join(unknown[:3])}; convert the model again with a current llama.cpp"
        )
    return found


def _restorer(stem: str, family: Family, config: Any) -> Callable[..., torch.Tensor]:
    if family.permuted and stem in ("attn_q", "attn_k"):
        heads = config.num_attention_heads if stem == "attn_q" else config.num_key_value_heads
        # Whole rows move, so this holds for packed ones too.
        return lambda rows: rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    if family.raised_gains and stem.endswith("_norm") and stem != "ssm_norm":
        return lambda gain: gain - 1
    restorers: dict[str, Callable[..., torch.Tensor]] = {
        "attn_k_b": lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1),
        "attn_qkv": lambda qkv, z: _by_key_head(qkv, z, config),
        "ffn_gate_inp_shexp": lambda row: row.reshape(1, -1),
        "ssm_conv1d": lambda taps: taps[:, None],
        "ssm_a": lambda decay: (-decay).log(),
    }
    restore = restorers.get(stem) if stem not in family.names else None
    restore = restore or (lambda tensor: tensor)
    if family.tiled_heads and stem.startswith(("ssm_", "attn_qkv", "attn_gate")) and stem != "ssm_norm":
        return lambda tensor: restore(_untiled(stem, tensor, config))
    return restore


def _untiled(stem: str, tensor: torch.Tensor, config: Any) -> torch.Tensor:
    """The value heads back under their key heads. Queries and keys, where there are any, come first."""
    heads, axis = config.linear_num_key_heads, int(stem == "ssm_out")
    start = 2 * heads * config.linear_key_head_dim if stem in ("attn_qkv", "ssm_conv1d") else 0
    values = torch.arange(start, tensor.shape[axis]).view(config.linear_num_value_heads // heads, heads, -1)
    return tensor.index_select(axis, torch.cat([torch.arange(start), values.transpose(0, 1).flatten()]))


def _by_key_head(qkv: torch.Tensor, z: torch.Tensor, config: Any) -> torch.Tensor:
    heads = config.linear_num_key_heads
    keys = heads * config.linear_key_head_dim
    parts = *qkv.split([keys, keys, len(z)]), z
    return torch.cat([each.unflatten(0, (heads, -1)) for each in parts], 1).flatten(0, 1)
