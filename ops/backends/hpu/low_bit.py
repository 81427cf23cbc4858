"""Calls to the op's int4 and MXFP4 overloads, which decode only the chosen experts."""

from collections.abc import Sequence
from typing import cast

import torch

from ...formats import Weight
from ...formats.base import IntParts

TABLE_ARGUMENTS = ("w12", "w3", "w12_bias", "w3_bias")  # in the order that the op takes them


def call_low_bit(
    overload: str, up: Weight, down: Weight, x: torch.Tensor, arguments: dict[str, object]
) -> torch.Tensor:
    """Call an overload with the keywords that `run_op` has gathered, which this consumes.

    The tensors go by position, as Intel's own callers pass them.
    """
    op = getattr(torch.ops.hpu.mixture_of_experts, overload)
    hidden_states = arguments.pop("hidden_states")
    ids = cast(torch.Tensor, arguments.pop("expert_routing_table"))
    shares = arguments.pop("router_weights")
    tables = [arguments.pop(name) for name in TABLE_ARGUMENTS if name in arguments]
    if up.format.family == "mxfp4":
        scales = [each.tensors["scale"].view(torch.uint8).unbind() for each in (up, down)]
        return op(hidden_states, ids.int(), shares, *tables, *scales, block_size=32, is_fp4=True, **arguments)
    words = [each.data.view(torch.int32).unbind() for each in (up, down)]
    parts = [each.int_parts() for each in (up, down)]
    scales = [each.scale.to(x.dtype).unbind() for each in parts]
    zeros = [_zero_points(each, x) for each in parts]
    return op(hidden_states, ids, shares, *words, *scales, *zeros, is_signed=False, **arguments)


def _zero_points(parts: IntParts, x: torch.Tensor) -> Sequence[torch.Tensor]:
    """Return each expert's zero points, in the shape of its scales and the dtype of `x`."""
    if isinstance(parts.zero, torch.Tensor):
        return parts.zero.to(x.dtype).unbind()
    return [x.new_full(parts.scale.shape[1:], parts.zero)] * len(parts.scale)
