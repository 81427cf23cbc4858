"""The activations between an expert's two matrices, with their options and their plain form."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._checks import check_choice

# The options that each activation takes, with their defaults.
OPTIONS: dict[str, dict[str, float | None]] = {
    "silu": {"limit": None},
    "gelu": {},
    "gelu_tanh": {},
    "relu2": {},
    "swigluoai": {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0},
    "swiglustep": {"limit": 7.0},
    "situ": {"limit": 1.0, "up_limit": None},
}
UNGATED = ("silu", "gelu", "gelu_tanh", "relu2")


class Activation(NamedTuple):
    name: str
    gated: bool
    interleaved: bool
    limit: float | None = None
    alpha: float | None = None
    up_offset: float | None = None
    up_limit: float | None = None


def make_activation(name: str, gated: bool, interleaved: bool, **given: float | None) -> Activation:
    """Check the options and fill in the defaults."""
    check_choice("activation", name, OPTIONS)
    if not gated:
        check_choice("the activation of ungated experts", name, UNGATED)
        if interleaved:
            raise ValueError("interleaved is True, but ungated experts have no halves; leave it False")
    options = dict(OPTIONS[name]) if gated else {}
    for option, value in given.items():
        if value is None:
            continue
        if option not in options:
            raise ValueError(
                f"{option} is {value}, but {'' if gated else 'ungated '}{name} takes "
                f"{', '.join(options) or 'no options'}; leave it out"
            )
        if not math.isfinite(value) or (value <= 0 and option != "up_offset"):
            raise ValueError(f"{option} is {value}; use a finite number above zero")
        options[option] = float(value)
    return Activation(name, gated, interleaved, **options)


def activate(projected: torch.Tensor, activation: Activation) -> torch.Tensor:
    if not activation.gated:
        return _unary(projected, activation.name)
    gate, up = (
        (projected[..., 0::2], projected[..., 1::2]) if activation.interleaved else projected.chunk(2, -1)
    )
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
