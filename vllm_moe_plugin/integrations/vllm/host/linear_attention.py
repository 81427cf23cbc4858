"""Qwen3-Next's gated delta rule, a token at a time. vLLM's kernels for it do not run in the interpreter."""

from typing import Any

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context

from .platform import lacks


def gated_delta_rule(
    layer: Any,
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    **_: Any,
) -> None:
    if (metadata := get_forward_context().attn_metadata) is None:
        return
    step, taps = metadata[layer.prefix], layer.conv1d.weight[:, 0].float().T
    if step.num_spec_decodes:
        raise lacks("speculation with linear attention")
    heads, keys = core_attn_out.shape[1], layer.key_dim // layer.tp_size
    decays, rates = (-layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)).exp(), b.float().sigmoid()
    edges = step.non_spec_query_start_loc.tolist()
    for request, slot in enumerate(step.non_spec_state_indices_tensor.tolist()):
        recent = layer.kv_cache[0][slot].view(-1, taps.shape[1])[: len(taps) - 1]  # a draft adds rows
        memory = layer.kv_cache[1][slot]
        if step.has_initial_state is not None and not step.has_initial_state[request]:
            recent.zero_(), memory.zero_()
        for token in range(edges[request], edges[request + 1]):
            window = torch.cat([recent, mixed_qkv[token, None]])
            recent.copy_(window[1:])
            *both, value = F.silu((window * taps).sum(0)).tensor_split([keys, 2 * keys])
            query, key = (
                F.normalize(each.view(-1, layer.head_k_dim), dim=1).repeat_interleave(
                    heads * layer.head_k_dim // keys, 0
                )
                for each in both
            )
            state = memory.view(heads, -1, layer.head_k_dim) * decays[token, :, None, None]
            surprise = value.view(heads, -1, 1) - state @ key[:, :, None]
            state += rates[token, :, None, None] * surprise * key[:, None]
            memory.copy_(state.view_as(memory))
            core_attn_out[token] = (state @ query[:, :, None])[:, :, 0] * layer.head_k_dim**-0.5
