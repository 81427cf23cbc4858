"""The op's int4 and MXFP4 overloads, which decode only the chosen experts. None runs outside a graph."""

from typing import Any

import torch

from ...formats import Weight
from ...spec import Work
from .chip import Chip

OVERLOADS = {
    ("int", "plain"): "int4_fused_weights",
    ("mxfp4", "plain"): "mxfp4_fused_weights",
    ("mxfp4", "bias"): "bias_mxfp4_fused_weights",
}
LISTS = ("w12", "w3", "w12_bias", "w3_bias")


def low_bit_overload(work: Work, chip: Chip, kind: str | None) -> str | None:
    shape = work.shape
    up, down = shape.up.format, shape.down.format
    fits = all(each.bits == 4 and not each.slow and each.family == up.family for each in (up, down))
    form = OVERLOADS.get((up.family, kind or ""))
    return form if fits and chip.graph and shape.dtype == "bf16" and form in chip.low_bit else None


def call_low_bit(form: str, up: Weight, down: Weight, arguments: dict[str, Any]) -> torch.Tensor:
    """The tensors go by position, as Intel's own callers pass them."""
    x, table, shares = (
        arguments.pop(name) for name in ("hidden_states", "expert_routing_table", "router_weights")
    )
    lists = [arguments.pop(name) for name in LISTS if name in arguments]
    op = getattr(torch.ops.hpu.mixture_of_experts, form)
    if up.format.family == "mxfp4":
        scales = [each.tensors["scale"].view(torch.uint8).unbind() for each in (up, down)]
        return op(x, table.int(), shares, *lists, *scales, block_size=32, is_fp4=True, **arguments)
    tables = [each.data.view(torch.int32).unbind() for each in (up, down)]
    parts = [each.int_parts() for each in (up, down)]
    scales = [scale.to(x.dtype).unbind() for scale, _ in parts]
    zeros = [
        zero.to(x.dtype).unbind()
        if isinstance(zero, torch.Tensor)
        else [x.new_full(scale.shape[1:], zero)] * len(scale)
        for scale, zero in parts
    ]
    return op(x, table, shares, *tables, *scales, *zeros, is_signed=False, **arguments)
