"""The routing table in the form that the HPU op needs."""

import torch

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
