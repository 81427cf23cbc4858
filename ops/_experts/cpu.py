"""The `torch` backend on a CPU, where reading the ids costs nothing: visit only the chosen experts."""

import torch

from .._formats.base import Weight
from .activation import activate
from .spec import Experts


def run_on_cpu(x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    local, order = experts._local(ids).flatten().sort(stable=True)
    idle = int((local < 0).sum())
    chosen, counts = (t.tolist() for t in local[idle:].unique_consecutive(return_counts=True))
    order = order[idle:]
    tokens = order // ids.shape[1]
    shares = weights.flatten()[order, None].float()

    up, down, activation = experts._up, experts._down, experts._activation
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    # One expert from start to finish keeps its rows in cache.
    for expert, token, share in zip(chosen, tokens.split(counts), shares.split(counts), strict=True):
        rows = x.index_select(0, token)
        if experts.weight_on_input:
            rows = (rows * share).to(x.dtype)
        rows = activate(_project(rows, up, experts.gate_up_bias, expert), activation)
        rows = _project(rows, down, experts.down_bias, expert)
        out.index_add_(0, token, rows.float() if experts.weight_on_input else rows * share)
    return out.to(x.dtype)


def _project(rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
    matrix = weight._decode(expert, rows.dtype)
    product = torch.mv(matrix, rows[0])[None] if len(rows) == 1 else rows @ matrix.T
    return product if bias is None else (product + bias[expert]).to(rows.dtype)
