"""Calls to Intel's `mixture_of_experts` op. overloads.py chooses which one."""

import math
from collections.abc import Sequence

import torch

from ...formats import Weight
from ...spec import Activation, Experts, Work
from ..base import Run
from .chip import Chip
from .low_bit import call_low_bit
from .overloads import BIASED, OP_ACTIVATIONS, STATIC_FP8, UNFUSED, stretch_for
from .table import routing_table

Keywords = dict[str, object]  # of the op


def weighing_inputs(run: Run, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Apply the routing weights to the experts' inputs, with a `run` that can weigh only their outputs.

    Each slot gets a row of its own, which is weighed already.
    """
    rows = (x[:, None] * weights[:, :, None]).to(x.dtype).flatten(0, 1)
    out = run(rows, torch.ones_like(weights).reshape(-1, 1), ids.reshape(-1, 1))
    return out if ids.shape[1] == 1 else out.unflatten(0, ids.shape).sum(1)


def run_op(
    experts: Experts,
    work: Work,
    chip: Chip,
    overload: str,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> torch.Tensor:
    """Compute the experts by one call of an overload, which `overload_for` has chosen."""
    up, down = experts.matrices
    activation = work.activation
    count = work.shape.experts
    sharded = experts.expert_map is not None
    local = ids.long() if work.distinct and not sharded else experts.local(ids)
    table, shares = routing_table(local, weights, count, sharded, work.distinct)
    # Stretching gate and up makes each expert's result too large by the square, which its weight undoes.
    stretch = stretch_for(activation) if overload in BIASED else 1
    if stretch != 1:
        shares = shares / stretch**2
    arguments: Keywords = dict(
        hidden_states=x if work.shape.fp8_encoding else _times(x, stretch),  # in FP8, its scale is stretched
        expert_routing_table=table,
        router_weights=shares.to(x.dtype),
        w12=up.data.unbind(),
        w3=down.data.unbind(),
        permuted_weights=True,
        experts_min=0,
        experts_max=count - 1,
        chunk_size=chip.chunk_for(x.shape[0]),
        total_experts=experts.id_count,
    )
    if overload in BIASED:
        arguments["w12_bias"] = _bias_list(experts.gate_up_bias, up, x, stretch)
        arguments["w3_bias"] = _bias_list(experts.down_bias, down, x, stretch**2)
        arguments["alpha"] = (activation.alpha or 1) / stretch
        arguments["limit"] = (activation.limit or 0) * stretch
    else:
        arguments["activation"] = OP_ACTIVATIONS.get(activation.name, activation.name)
    if up.format.bits:
        return call_low_bit(overload, up, down, x, arguments)
    if work.shape.fp8_encoding:
        arguments.update(_fp8_arguments(x, experts, overload, chip, stretch))
    if overload in tuple(UNFUSED.values()):
        _unfuse_for_squared_relu(arguments)
    elif not activation.gated:
        arguments["is_gated"] = False
    return getattr(torch.ops.hpu.mixture_of_experts, overload)(**arguments)


def _times(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """Multiply, but add no node to the graph for a factor of 1."""
    return tensor if factor == 1 else tensor * factor


def _bias_list(
    bias: torch.Tensor | None, table: Weight, x: torch.Tensor, factor: float
) -> Sequence[torch.Tensor]:
    """Return each expert's bias times `factor`, or zeros if the table has none."""
    if bias is None:
        count, rows, _ = table.shape
        return [x.new_zeros(rows)] * count
    return _times(bias, factor).to(x.dtype).unbind()


def _unfuse_for_squared_relu(arguments: Keywords) -> None:
    """Pass the one first matrix as both gate and up, so that the op's gated ReLU squares."""
    for prefix in ("w", "d_scale_w"):
        if f"{prefix}12" in arguments:
            fused = arguments.pop(f"{prefix}12")
            arguments[f"{prefix}1"] = fused
            arguments[f"{prefix}2"] = fused
    arguments["activation"] = "relu"


def _fp8_arguments(x: torch.Tensor, experts: Experts, overload: str, chip: Chip, stretch: float) -> Keywords:
    """Return the scales that an FP8 overload takes, and `x` in FP8 unless the op rounds it by block.

    The weights' scales go through as they are: on Gaudi 2, the loader has already fitted the weights to 240.
    """
    up, down = experts.matrices
    first = up.fp8_scales
    second = down.fp8_scales
    assert first is not None and second is not None
    if first.block is not None:
        return dict(
            d_scale_w12=first.given.to(x.dtype).unbind(),
            d_scale_w3=second.given.to(x.dtype).unbind(),
            block_size=first.block[0],
        )
    scales = [first.given, second.given]
    if first.given.dim() != second.given.dim():  # the op takes both for each row, or neither
        scales = [each.grid[:, :, 0].contiguous() for each in (first, second)]
    arguments: Keywords = dict(d_scale_w12=scales[0].unbind(), d_scale_w3=scales[1].unbind())
    if overload in STATIC_FP8:
        input_scale, middle_scale = _static_scales(x, experts, chip)
        middle_scale = _times(middle_scale, stretch**2)
        arguments["d_scale_intermediate_hidden_states"] = middle_scale.expand(len(down.data)).unbind()
    else:
        input_scale = x.abs().amax(1, keepdim=True).float().clamp(min=1e-20) / chip.fp8_max
    arguments["hidden_states"] = torch.ops.hpu.cast_to_fp8_v2(x, 1.0 / input_scale, False, False, chip.fp8)[0]
    arguments["d_scale_hidden_states"] = _times(input_scale, stretch)
    return arguments


def _static_scales(x: torch.Tensor, experts: Experts, chip: Chip) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one scale for `x`, and the scales for the values between the GEMMs.

    Where the checkpoint has none, they come from the batch and from the activation's clamp.
    """
    up, down = experts.matrices
    if up.static_scale is not None and down.static_scale is not None:
        return up.static_scale.reshape(()), down.static_scale.flatten()
    input_scale = x.abs().amax().float().clamp(min=1e-20) / chip.fp8_max
    middle_scale = input_scale.new_full((1,), _largest_result(experts.nonlinearity) / chip.fp8_max)
    return input_scale, middle_scale


def _largest_result(activation: Activation) -> float:
    """Return the largest magnitude that a clamped SwiGLU can give."""
    limit = activation.limit or 0
    alpha = activation.alpha or 1
    at_the_limit = limit / (1 + math.exp(-alpha * limit))
    dip_below_zero = 0.28 / alpha
    return max(at_the_limit, dip_below_zero) * (limit + (activation.up_offset or 0))
