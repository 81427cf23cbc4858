"""These route tokens in torch operations of static shapes, on any device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...spec import RENORMALIZING_FLOOR, Routing, SharedSlots
from ..base import Choice


def score(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    """Turn logits into fp32 scores. The NaN of a padding row becomes 0."""
    logits = logits.float()
    if scoring == "softmax":
        scores = logits.softmax(-1)
    elif scoring == "sigmoid":
        scores = logits.sigmoid()
    else:
        scores = F.softplus(logits).sqrt()
    return scores.nan_to_num()


def route_torch(
    routing: Routing, logits: torch.Tensor, bias: torch.Tensor | None, stable: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each token's weights and ids, `[tokens, top_k]`. If `stable`, the lower id wins a tie.

    The bias changes which experts are chosen, and not their weights.
    """
    scores = score(logits, routing.scoring)
    keys = scores if bias is None else (scores + bias.float()).nan_to_num()
    if routing.top_groups < routing.num_groups:
        groups = keys.unflatten(1, (routing.num_groups, -1))
        by_best_two = bias is not None and groups.shape[2] > 1
        ranks = groups.topk(2).values.sum(2) if by_best_two else groups.amax(2)
        best = _best(ranks, routing.top_groups, stable)
        kept = (best[:, :, None] == torch.arange(routing.num_groups, device=keys.device)).any(1)
        keys = torch.where(kept[:, :, None], groups, -torch.inf).flatten(1)
    ids = _best(keys, routing.top_k, stable)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + RENORMALIZING_FLOOR)
    return weights * routing.scale, ids.int()


def shared_choice(shared: SharedSlots, logits: torch.Tensor) -> Choice:
    """Give the weights and ids of the shared experts' slots. Tokens that are another rank's get id -1."""
    tokens = logits.shape[0]
    first = logits.shape[1] - shared.logits
    ids = torch.arange(first, first + shared.experts, dtype=torch.int32, device=logits.device)
    is_mine = torch.arange(tokens, device=logits.device)[:, None] % shared.ranks == shared.rank
    if shared.weight is None:
        weights = logits[:, first:].float().sigmoid()
    else:
        weights = logits.new_full((tokens, shared.experts), shared.weight, dtype=torch.float32)
    return weights, torch.where(is_mine, ids, -1)


def fill_slots(
    choose: Callable[[torch.Tensor, torch.Tensor | None], Choice],
    shared: SharedSlots | None,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    padding: torch.Tensor | None,
) -> Choice:
    """Choose the routed experts, append the shared experts' slots, and give padding rows id -1."""
    if shared is None:
        weights, ids = choose(logits, bias)
    else:
        routed_weights, routed_ids = choose(logits[:, : logits.shape[1] - shared.logits], bias)
        shared_weights, shared_ids = shared_choice(shared, logits)
        weights = torch.cat([routed_weights, shared_weights], 1)
        ids = torch.cat([routed_ids, shared_ids], 1)
    if padding is not None:
        ids = ids.masked_fill(padding[:, None], -1)
    return weights, ids


def _best(keys: torch.Tensor, count: int, stable: bool) -> torch.Tensor:
    """Give the places of each row's `count` greatest keys."""
    if stable:
        return keys.argsort(dim=1, descending=True, stable=True)[:, :count]
    return keys.topk(count, dim=1).indices
