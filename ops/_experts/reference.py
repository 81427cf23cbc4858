"""The oracle: one expert at a time, in fp32."""

import torch

from .._formats.base import Weight
from .._formats.fp8 import Fp8Weight
from .activation import activate
from .spec import Experts


def run_reference(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor, fp8_max: float | None = None
) -> torch.Tensor:
    """With `fp8_max`, inputs are rounded as their static scales dictate, which suit only real activations."""
    out = torch.zeros_like(x, dtype=torch.float32)
    ids, weights = experts._local(ids).to(x.device), weights.to(x.device)
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        share = weights[token, slot, None].float()
        rows = _rounded(x[token].float(), experts._up, fp8_max) * (share if experts.weight_on_input else 1.0)
        rows = rows @ experts._up._decode(expert, torch.float32).to(x.device).T
        if experts.gate_up_bias is not None:
            rows = rows + experts.gate_up_bias[expert].to(x.device)
        rows = _rounded(activate(rows, experts._activation), experts._down, fp8_max)
        rows = rows @ experts._down._decode(expert, torch.float32).to(x.device).T
        if experts.down_bias is not None:
            rows = rows + experts.down_bias[expert].to(x.device)
        out.index_add_(0, token, rows * (1.0 if experts.weight_on_input else share))
    return out.to(x.dtype)


def _rounded(rows: torch.Tensor, consumer: Weight, fp8_max: float | None) -> torch.Tensor:
    if fp8_max is None or not isinstance(consumer, Fp8Weight) or consumer.input_scale is None:
        return rows
    scale = consumer.input_scale.float().reshape(()).to(rows.device)
    return (rows / scale).clamp(-fp8_max, fp8_max).to(consumer.data.dtype).float() * scale
