"""This is the plain form of the activations between an expert's two matrices."""

import torch
import torch.nn.functional as F

from ...spec import Activation


def activate(projected: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Apply the activation along the last axis. A gated one halves that axis, which holds gate and up."""
    if not activation.gated:
        return _unary(projected, activation.name)
    if activation.interleaved:
        gate = projected[..., 0::2]
        up = projected[..., 1::2]
    else:
        gate, up = projected.chunk(2, -1)
    limit = activation.limit
    if limit is None:
        return _unary(gate, activation.name) * up
    if activation.name == "situ":
        if activation.up_limit is not None:
            up = activation.up_limit * torch.tanh(up / activation.up_limit)
        return limit * torch.tanh(gate / limit) * torch.sigmoid(gate) * up
    up = up.clamp(-limit, limit)
    if activation.name == "swiglustep":
        return F.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if activation.alpha is None or activation.up_offset is None:
        return F.silu(gate) * up
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)


def _unary(x: torch.Tensor, name: str) -> torch.Tensor:
    if name == "silu":
        return F.silu(x)
    if name == "relu2":
        return F.relu(x).square()
    return F.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")
