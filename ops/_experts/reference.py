"""The oracle: one expert at a time, in fp32."""

import torch

from .activation import activate
from .spec import Experts


def run_reference(x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    ids = experts._local(ids)
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        share = weights[token, slot, None].float()
        rows = x[token].float() * (share if experts.weight_on_input else 1.0)
        rows = rows @ experts._up._decode(expert, torch.float32).T
        if experts.gate_up_bias is not None:
            rows = rows + experts.gate_up_bias[expert]
        rows = activate(rows, experts._activation) @ experts._down._decode(expert, torch.float32).T
        if experts.down_bias is not None:
            rows = rows + experts.down_bias[expert]
        out.index_add_(0, token, rows * (1.0 if experts.weight_on_input else share))
    return out.to(x.dtype)
