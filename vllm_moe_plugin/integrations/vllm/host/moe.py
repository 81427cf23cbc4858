"""These stand in for vLLM's compiled routers, in the layers that are left to it. The names are vLLM's."""

import functools

import torch

from ....ops import Routing, route
from ....ops.backends.torch.router import score
from .platform import lacks


def _choose(
    weights: torch.Tensor,
    ids: torch.Tensor,
    logits: torch.Tensor,
    routing: Routing,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
) -> None:
    """Fill `weights` and `ids` with each token's choices. Padding chooses no expert."""
    chosen_weights, chosen_ids = route(logits, routing, bias, "torch")
    weights.copy_(chosen_weights)
    ids.copy_(chosen_ids)
    if is_padding is not None:
        ids.masked_fill_(is_padding[:, None], -1)


def _topk(
    scoring: str,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    routing = Routing(topk_ids.shape[1], scoring, renormalize, scale=routed_scaling_factor)
    _choose(topk_weights, topk_ids, gating_output, routing, e_score_correction_bias, is_padding)


topk_softmax = functools.partial(_topk, "softmax")
topk_sigmoid = functools.partial(_topk, "sigmoid")


def topk_hash_softplus_sqrt(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: torch.Tensor | None = None,
    input_tokens: torch.Tensor | None = None,
    hash_indices_table: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
    bias_vl: torch.Tensor | None = None,
    image_sentinel_lo: int = 0,
) -> None:
    """Route as DeepSeek V4 does. With a hash table, a token's id names its experts, and logits weigh them."""
    if bias_vl is not None:
        raise lacks("selection bias for image tokens")
    routing = Routing(topk_indices.shape[1], "sqrtsoftplus", renormalize, scale=routed_scaling_factor)
    _choose(topk_weights, topk_indices, gating_output, routing, e_score_correction_bias, is_padding)
    if hash_indices_table is not None:
        ids = hash_indices_table[input_tokens].long()
        shares = score(gating_output, "sqrtsoftplus").gather(1, ids)
        if renormalize:
            shares = shares / shares.sum(1, keepdim=True)
        topk_weights[:] = shares * routed_scaling_factor
        topk_indices[:] = torch.where(topk_indices < 0, -1, ids)
