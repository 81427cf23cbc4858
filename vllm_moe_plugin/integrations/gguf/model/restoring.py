"""Undo what llama.cpp's converter does to a tensor's values."""

import functools
from collections.abc import Callable

import torch

from .families.common import Family
from .keys import Config

Restore = Callable[..., torch.Tensor]


def restorer(stem: str, family: Family, config: Config) -> Restore:
    """Return the function from a file's tensor, or its two halves, to the checkpoint's."""
    if family.paired_rotary_rows and stem == "attn_q":
        return functools.partial(_unpaired, config["num_attention_heads"])
    if family.paired_rotary_rows and stem == "attn_k":
        return functools.partial(_unpaired, config["num_key_value_heads"])
    if family.raised_gains and stem.endswith("norm") and stem != "ssm_norm":
        return lambda gain: gain - 1
    if stem == "attn_k_b":
        return lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1)
    restore = RESHAPED.get(stem, _unchanged)
    if family.tiled_heads and stem.startswith(("ssm_", "attn_qkv", "attn_gate")) and stem != "ssm_norm":
        return lambda tensor: restore(_untiled(stem, config, tensor))
    if stem == "attn_qkv":
        return functools.partial(_by_key_head, config)
    return restore


def of_rows(rows: slice, restore: Restore) -> Restore:
    return lambda tensor: restore(tensor[rows])


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


RESHAPED: dict[str, Restore] = {
    "ffn_gate_inp_shexp": lambda row: row.reshape(1, -1),
    "ssm_conv1d": lambda taps: taps[:, None],
    "ssm_a": lambda decay: (-decay).log(),
}


def _unpaired(heads: int, rows: torch.Tensor) -> torch.Tensor:
    """Put the first row of every rotary pair in a head's first half, and the second in its second."""
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def _untiled(stem: str, config: Config, tensor: torch.Tensor) -> torch.Tensor:
    """Put the value heads back under their key heads. Queries and keys, where there are any, come first."""
    key_heads = config["linear_num_key_heads"]
    values_per_key = config["linear_num_value_heads"] // key_heads
    axis = 1 if stem == "ssm_out" else 0
    start = 2 * key_heads * config["linear_key_head_dim"] if stem in ("attn_qkv", "ssm_conv1d") else 0
    values = torch.arange(start, tensor.shape[axis]).view(values_per_key, key_heads, -1)
    order = torch.cat([torch.arange(start), values.transpose(0, 1).flatten()])
    return tensor.index_select(axis, order)


def _by_key_head(config: Config, qkv: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Put the rows back in the order of the original.

    Qwen3-Next keeps each key head's query, key, values and gates together.
    """
    key_heads = config["linear_num_key_heads"]
    key_rows = key_heads * config["linear_key_head_dim"]
    parts = [*qkv.split([key_rows, key_rows, len(gate)]), gate]
    return torch.cat([each.unflatten(0, (key_heads, -1)) for each in parts], 1).flatten(0, 1)
