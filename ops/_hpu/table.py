"""The routing table in the form that the HPU op needs."""

import torch

from .._experts.spec import Experts
from .chip import in_graph


def routing_table(
    local: torch.Tensor, weights: torch.Tensor, count: int, sharded: bool, distinct: bool, first: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids for an op that holds experts `first` to `first + count - 1`, from rows of our table or -1.

    `distinct` promises what our routers give: no expert twice for a token, and -1 only for another rank's.
    """
    if distinct and not sharded:
        return local, weights
    if not in_graph():
        first = 0  # the eager op ignores its range
    elif distinct:
        return torch.where(local >= 0, local + first, 0 if first else count), weights
    # The op has no idle id, and may overwrite a repeated one. So name each expert once, and fill the
    # rest of the row with unused experts at weight zero.
    chosen = local[:, :, None] == torch.arange(count, device=local.device)
    ids = chosen.any(1).float().topk(min(count, local.shape[1])).indices
    return ids + first, torch.where(chosen, weights[:, :, None], 0.0).sum(1).gather(1, ids)


def local_table(
    experts: Experts, weights: torch.Tensor, ids: torch.Tensor, distinct: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    sharded = experts.expert_map is not None
    local = ids.long() if distinct and not sharded else experts._local(ids)
    return routing_table(local, weights, experts._down._shape[0], sharded, distinct)
