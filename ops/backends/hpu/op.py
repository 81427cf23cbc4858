"""Calls to Intel's `mixture_of_experts` op."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...spec import Activation, Experts, Work
from .chip import Chip
from .low_bit import call_low_bit, low_bit_overload
from .table import routing_table

# The op's GELU is the tanh form in graphs and erf outside them; the gap is below 16-bit rounding.
OP_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu"}
# The overloads that take gate and up apart. Given one matrix for both, ReLU gives relu(g) * g: squared ReLU.
UNFUSED = {
    "fused_weights": "default",
    "fp8_fused_weights": "fp8",
    "fp8_fused_weights_dynamic": "fp8_dynamic",
    "fp8_fused_weights_blockwise": "fp8_blockwise",
}
STATIC = ("fp8_fused_weights", "bias_fp8_fused_weights", "fp8")
Call = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # x, weights and ids


def fused_kind(activation: Activation, biased: bool) -> str | None:
    """Which family of overloads computes exactly this: "plain", "bias", "ungated", or none."""
    if not activation.gated:
        return None if biased else "ungated"
    if is_clamped(activation):
        return "bias" if activation.interleaved and (activation.up_offset or 0) >= 0 else None
    plain = activation.name in OP_ACTIVATIONS
    return "plain" if plain and not activation.interleaved and not biased else None


def is_clamped(activation: Activation) -> bool:
    return activation.name in ("silu", "swigluoai") and activation.limit is not None


def _stretch(activation: Activation) -> float:
    """The biased overloads compute gate * sigmoid(alpha * gate) * (up + 1), with both clamped.

    With gate and up this many times as large, the 1 stands for the activation's own offset, or for none.
    """
    return 1 / activation.up_offset if activation.up_offset else 2.0**14


def _largest_result(activation: Activation) -> float:
    limit, alpha = activation.limit or 0, activation.alpha or 1
    gate = max(limit / (1 + math.exp(-alpha * limit)), 0.28 / alpha)  # the second is SiLU's dip below zero
    return gate * (limit + (activation.up_offset or 0))


def overload_for(work: Work, chip: Chip) -> str | None:
    kind = fused_kind(work.activation, work.expert_bias)
    if work.shape.up.format.bits:
        return low_bit_overload(work, chip, kind)
    form = kind and _fused_overload(work, kind, chip.graph)
    if form is None or kind != "ungated" or form in chip.ungated:
        return form
    return UNFUSED[form] if work.activation.name == "relu2" else None


def _fused_overload(work: Work, kind: str, graph: bool) -> str | None:
    shape = work.shape
    if shape.up.format.shuffled or (shape.dtype == "fp32" and work.activation.name.startswith("gelu")):
        return None
    if kind == "bias" and shape.dtype == "fp16" and _stretch(work.activation) != 1:
        return None  # it lacks the range
    if shape.up_format == shape.down_format == shape.dtype:
        return "bias_fused_weights" if kind == "bias" else "fused_weights"
    if not shape.fp8_encoding or shape.up_format != shape.down_format or shape.dtype != "bf16":
        return None  # the FP8 overloads always return bf16
    # Outside a graph, the static overloads misapply the intermediate's scale.
    blocks = shape.up.format.scale_block
    static = work.static_scales and graph and not blocks
    if kind == "bias":
        return "bias_fp8_fused_weights" if graph and not blocks else None  # the clamp gives it a scale
    if blocks:
        return "fp8_fused_weights_blockwise"
    return "fp8_fused_weights" if static else "fp8_fused_weights_dynamic"


def weighing_inputs(call: Call, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The op weighs only outputs. So give each slot a row of its own, weighed already."""
    rows = (x[:, None] * weights[:, :, None]).to(x.dtype).flatten(0, 1)
    out = call(rows, torch.ones_like(weights).reshape(-1, 1), ids.reshape(-1, 1))
    return out if ids.shape[1] == 1 else out.unflatten(0, ids.shape).sum(1)


def run_op(
    experts: Experts,
    work: Work,
    chip: Chip,
    form: str,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> torch.Tensor:
    (up, down), activation, count = experts.matrices, work.activation, work.shape.experts
    sharded = experts.expert_map is not None
    local = ids.long() if work.distinct and not sharded else experts.local(ids)
    table, shares = routing_table(local, weights, count, sharded, work.distinct)
    stretch = _stretch(activation) if form.startswith("bias") else 1
    arguments: dict[str, Any] = dict(
        hidden_states=x if stretch == 1 or work.shape.fp8_encoding else x * stretch,
        expert_routing_table=table,
        router_weights=(shares if stretch == 1 else shares / stretch**2).to(x.dtype),
        w12=up.data.unbind(),
        w3=down.data.unbind(),
        permuted_weights=True,
        experts_min=0,
        experts_max=count - 1,
        chunk_size=chip.chunk_for(x.shape[0]),
        total_experts=experts.id_count,
    )
    if form.startswith("bias"):
        for name, bias, matrix, times in (
            ("w12_bias", experts.gate_up_bias, up, stretch),
            ("w3_bias", experts.down_bias, down, stretch**2),
        ):
            if bias is None:
                arguments[name] = [x.new_zeros(matrix.shape[1])] * count
            else:
                arguments[name] = (bias if times == 1 else bias * times).to(x.dtype).unbind()
        arguments.update(alpha=(activation.alpha or 1) / stretch, limit=(activation.limit or 0) * stretch)
    else:
        arguments["activation"] = OP_ACTIVATIONS.get(activation.name, activation.name)
    if up.format.bits:
        return call_low_bit(form, up, down, arguments)
    if work.shape.fp8_encoding:
        arguments.update(_fp8_arguments(x, experts, form, chip, stretch))
    if "fused" not in form:
        for name in ("w", "d_scale_w"):
            if f"{name}12" in arguments:
                arguments[f"{name}1"] = arguments[f"{name}2"] = arguments.pop(f"{name}12")
        arguments["activation"] = "relu"
    elif not activation.gated:
        arguments["is_gated"] = False
    return getattr(torch.ops.hpu.mixture_of_experts, form)(**arguments)


def _fp8_arguments(
    x: torch.Tensor, experts: Experts, form: str, chip: Chip, stretch: float
) -> dict[str, Any]:
    """Scales go through as they are: on Gaudi 2, the loader has already fitted the weights to 240."""
    (up, down), activation = experts.matrices, experts.nonlinearity
    first, second = up.fp8_scales, down.fp8_scales
    assert first is not None and second is not None
    if first.block is not None:
        return dict(
            d_scale_w12=first.given.to(x.dtype).unbind(),
            d_scale_w3=second.given.to(x.dtype).unbind(),
            block_size=first.block[0],
        )
    scales = [each.given for each in (first, second)]
    if scales[0].dim() != scales[1].dim():  # the op takes both for each row, or neither
        scales = [each.grid[:, :, 0].contiguous() for each in (first, second)]
    arguments: dict[str, Any] = dict(d_scale_w12=scales[0].unbind(), d_scale_w3=scales[1].unbind())
    if form not in STATIC:
        scale = x.abs().amax(1, keepdim=True).float().clamp(min=1e-20) / chip.fp8_max
    else:
        if up.static_scale is None or down.static_scale is None:
            scale = x.abs().amax().float().clamp(min=1e-20) / chip.fp8_max
            middle = scale.new_full((1,), _largest_result(activation) / chip.fp8_max)
        else:
            scale, middle = up.static_scale.reshape(()), down.static_scale.flatten()
        middle = middle if stretch == 1 else middle * stretch**2
        arguments["d_scale_intermediate_hidden_states"] = middle.expand(len(down.data)).unbind()
    quantised = torch.ops.hpu.cast_to_fp8_v2(x, 1.0 / scale, False, False, chip.fp8)[0]
    scale = scale if stretch == 1 else scale * stretch
    return dict(arguments, hidden_states=quantised, d_scale_hidden_states=scale)
