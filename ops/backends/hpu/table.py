"""The routing table in the form that the HPU op needs."""

import torch

from .chip import in_graph


def routing_table(
    local: torch.Tensor, weights: torch.Tensor, count: int, sharded: bool, distinct: bool, first: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return ids and weights for an op that holds experts `first` to `first + count - 1`.

    `local` holds rows of our tables, or -1. `distinct` promises what our routers give: no expert twice for a
    token, and -1 only for another rank's.
    """
    if distinct and not sharded:
        return local, weights
    if not in_graph():
        first = 0  # the eager op ignores its range
    elif distinct:
        out_of_range = count if first == 0 else 0  # in a graph, the op skips such an id
        return torch.where(local >= 0, local + first, out_of_range), weights
    # The op has no idle id, and may overwrite a repeated one. So name each expert once, and fill the
    # rest of the row with unused experts at weight zero.
    chosen = local[:, :, None] == torch.arange(count, device=local.device)  # [tokens, k, experts]
    ids = chosen.any(1).float().topk(min(count, local.shape[1])).indices
    weight_of_expert = torch.where(chosen, weights[:, :, None], 0.0).sum(1)
    return ids + first, weight_of_expert.gather(1, ids)
