"""Routing in static-shape torch operations, for any device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...spec import RENORMALIZING_FLOOR, Routing, SharedSlots
from ..base import Choice


def score(logits: torch.Tensor, scoring: str) -> torch.Tensor:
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
    tokens, first = logits.shape[0], logits.shape[1] - shared.logits
    ids = torch.arange(first, first + shared.experts, dtype=torch.int32, device=logits.device)
    mine = torch.arange(tokens, device=logits.device)[:, None] % shared.ranks == shared.rank
    if shared.weight is None:
        return logits[:, first:].float().sigmoid(), torch.where(mine, ids, -1)
    return logits.new_full((tokens, shared.experts), shared.weight, dtype=torch.float32), torch.where(
        mine, ids, -1
    )


def fill_slots(
    choose: Callable[[torch.Tensor, torch.Tensor | None], Choice],
    shared: SharedSlots | None,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    padding: torch.Tensor | None,
) -> Choice:
    if shared is None:
        weights, ids = choose(logits, bias)
    else:
        routed = choose(logits[:, : logits.shape[1] - shared.logits], bias)
        weights, ids = (
            torch.cat(pair, 1) for pair in zip(routed, shared_choice(shared, logits), strict=True)
        )
    return weights, ids if padding is None else ids.masked_fill(padding[:, None], -1)


def _best(keys: torch.Tensor, count: int, stable: bool) -> torch.Tensor:
    if stable:
        return keys.argsort(dim=1, descending=True, stable=True)[:, :count]
    return keys.topk(count, dim=1).indices
