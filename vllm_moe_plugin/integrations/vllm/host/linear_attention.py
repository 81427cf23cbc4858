"""This is Qwen3-Next's gated delta rule, a token at a time. The interpreter cannot run vLLM's kernels."""

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from .platform import lacks


def gated_delta_rule(
    self: QwenGatedDeltaNetAttention,
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    **_: object,
) -> None:
    """Fill `core_attn_out`, `[tokens, heads, size]`, and move each request's state past its new tokens.

    The names are vLLM's. For each token and head, `a` sets how much of the state decays, and `b` how much of
    the new value is learnt.
    """
    metadata = get_forward_context().attn_metadata
    if metadata is None:
        return
    batch = metadata[self.prefix]
    if batch.num_spec_decodes:
        raise lacks("speculation with linear attention")
    taps = self.conv1d.weight[:, 0].float().T  # [tokens in the convolution, channels]
    heads = core_attn_out.shape[1]
    key_width = self.key_dim // self.tp_size
    decays = (-self.A_log.exp() * F.softplus(a.float() + self.dt_bias)).exp()
    rates = b.float().sigmoid()
    starts = batch.non_spec_query_start_loc.tolist()
    for request, slot in enumerate(batch.non_spec_state_indices_tensor.tolist()):
        recent = self.kv_cache[0][slot].view(-1, taps.shape[1])[: len(taps) - 1]  # a draft adds rows
        stored_state = self.kv_cache[1][slot]
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            recent.zero_()
            stored_state.zero_()
        for token in range(starts[request], starts[request + 1]):
            window = torch.cat([recent, mixed_qkv[token, None]])
            recent.copy_(window[1:])
            convolved = F.silu((window * taps).sum(0))
            query, key, value = convolved.tensor_split([key_width, 2 * key_width])
            query = _unit_heads(query, self.head_k_dim, heads)
            key = _unit_heads(key, self.head_k_dim, heads)
            state = stored_state.view(heads, -1, self.head_k_dim) * decays[token, :, None, None]
            error = value.view(heads, -1, 1) - state @ key[:, :, None]
            state += rates[token, :, None, None] * error * key[:, None]
            stored_state.copy_(state.view_as(stored_state))
            core_attn_out[token] = (state @ query[:, :, None])[:, :, 0] * self.head_k_dim**-0.5


def _unit_heads(values: torch.Tensor, size: int, heads: int) -> torch.Tensor:
    """Split values into heads of length 1, and repeat those until there are `heads`."""
    own = F.normalize(values.view(-1, size), dim=1)
    return own.repeat_interleave(heads // len(own), 0)
