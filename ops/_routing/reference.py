"""The oracle: one token at a time, in Python lists."""

import torch

from .spec import Routing
from .torch_form import score


def route_reference(
    logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = score(logits, routing.scoring)
    keys = scores if bias is None else (scores + bias.float()).nan_to_num()
    chosen = [_choose(row, routing, ranked_by=1 if bias is None else 2) for row in keys.tolist()]
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).reshape(-1, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = (weights / weights.sum(1, keepdim=True)).nan_to_num()
    return weights * routing.scale, ids.int()


def _choose(keys: list[float], routing: Routing, ranked_by: int) -> list[int]:
    size = len(keys) // routing.num_groups
    groups = [range(start, start + size) for start in range(0, len(keys), size)]

    def rank(group: range) -> float:
        best = sorted((keys[expert] for expert in group), reverse=True)[:ranked_by]
        return -torch.tensor(best).sum().item()  # summed in fp32, as the other forms do

    eligible = [expert for group in sorted(groups, key=rank)[: routing.top_groups] for expert in group]
    return sorted(eligible, key=lambda expert: (-keys[expert], expert))[: routing.top_k]
