"""All that planning may know of a layer. Needs no vLLM, so `explain` and `check` share it."""

from dataclasses import dataclass
from typing import Any

from ..ops import Routing
from ..ops._experts.activation import Activation
from ..ops._tiles.shape import Shape


@dataclass(frozen=True)
class LayerRecord:
    shape: Shape
    activation: Activation
    routing: Routing | None  # None if `foreign_router` chooses the experts
    foreign_router: str = ""
    selection_bias: bool = False
    expert_bias: bool = False
    weight_on_input: bool = False
    static_scales: bool = False


def expert_options(activation: Activation, weight_on_input: bool) -> dict[str, Any]:
    """The keywords of `Experts` that hold no tensor."""
    name, gated, interleaved, limit, alpha, up_offset, up_limit = activation
    return dict(
        activation=name,
        gated=gated,
        interleaved=interleaved,
        limit=limit,
        alpha=alpha,
        up_offset=up_offset,
        up_limit=up_limit,
        weight_on_input=weight_on_input,
    )


@dataclass(frozen=True)
class Parallelism:
    data: int = 1
    context: int = 1
    sequence: bool = False


class Unsupported(Exception):
    """The plugin cannot compute this layer. The message says why, and names no layer."""
