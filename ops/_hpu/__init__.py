"""The `hpu` backend: Intel's fused op where it can express the layer, else static-shape torch."""

from typing import Any

import torch

from .._experts.activation import Activation
from .._experts.spec import Experts
from .._experts.static import run_dense, run_gathered
from .._formats.fp8 import FN, Fp8Weight
from .._tiles.shape import Shape
from .chip import CHIPS, Chip, chip_name, in_graph
from .table import local_table

# The op's GELU is the tanh form in graphs and erf outside them; the gap is below 16-bit rounding.
OP_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu"}
GATHERED, DENSE = "gathered experts", "dense torch form"


def fused_kind(activation: Activation, biased: bool, weight_on_input: bool) -> str | None:
    """Which family of overloads computes exactly this: "plain", "bias", or neither."""
    if weight_on_input or not activation.gated:
        return None
    if activation.name == "swigluoai":
        return "bias" if activation.interleaved and activation.up_offset == 1.0 else None
    plain = activation.name in OP_ACTIVATIONS and activation.limit is None
    return "plain" if plain and not activation.interleaved and not biased else None


def choose_form(
    shape: Shape,
    activation: Activation,
    tokens: int,
    chip: Chip,
    *,
    biased: bool,
    weight_on_input: bool,
    static_scales: bool,
    graph: bool,
) -> str:
    """GATHERED, DENSE, or the name of an overload."""
    if chip.gathers(tokens * shape.top_k, shape.experts):
        return GATHERED
    kind = fused_kind(activation, biased, weight_on_input)
    if kind is None or (shape.dtype == "fp32" and activation.name.startswith("gelu")):
        return DENSE
    if shape.up_format == shape.down_format == shape.dtype:
        return "bias_fused_weights" if kind == "bias" else "fused_weights"
    if not shape.fp8_encoding or shape.up_format != shape.down_format or shape.dtype != "bf16":
        return DENSE  # the FP8 overloads always return bf16
    # Outside a graph, the static overloads misapply the intermediate's scale.
    static = static_scales and graph and shape.up_format == "fp8"
    if kind == "bias":
        return "bias_fp8_fused_weights" if static else DENSE
    if shape.up_format != "fp8":
        return "fp8_fused_weights_blockwise"
    return "fp8_fused_weights" if static else "fp8_fused_weights_dynamic"


def run_hpu(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    distinct: bool = False,
    chunk_size: int | None = None,
) -> torch.Tensor:
    chip = CHIPS[chip_name()]
    up, down, activation = experts._up, experts._down, experts._activation
    fp8 = [weight for weight in (up, down) if isinstance(weight, Fp8Weight)]
    for weight in fp8:
        if weight.data.dtype != FN:
            raise ValueError(
                f"an Fp8Weight is {weight.data.dtype}; Gaudi takes {FN}, so convert it with .to()"
            )
    form = choose_form(
        Shape.of(experts, ids.shape[1], x.dtype),
        activation,
        x.shape[0],
        chip,
        biased=experts.gate_up_bias is not None or experts.down_bias is not None,
        weight_on_input=experts.weight_on_input,
        static_scales=all(weight.input_scale is not None for weight in fp8),
        graph=in_graph(),
    )
    if form == GATHERED:
        return run_gathered(x, experts, weights, ids)
    if form == DENSE or any(weight.block and weight.block[0] != weight.block[1] for weight in fp8):
        return run_dense(x, experts, weights, ids)

    count = down._shape[0]
    table, shares = local_table(experts, weights, ids, distinct)
    arguments: dict[str, Any] = dict(
        hidden_states=x,
        expert_routing_table=table,
        router_weights=shares.to(x.dtype),
        w12=up.data.unbind(),
        w3=down.data.unbind(),
        permuted_weights=True,
        experts_min=0,
        experts_max=count - 1,
        chunk_size=chip.chunk_for(x.shape[0]) if chunk_size is None else chunk_size,
        total_experts=experts._id_count,
    )
    if form.startswith("bias"):
        for name, bias, matrix in (
            ("w12_bias", experts.gate_up_bias, up),
            ("w3_bias", experts.down_bias, down),
        ):
            arguments[name] = (x.new_zeros(matrix._shape[:2]) if bias is None else bias.to(x.dtype)).unbind()
        arguments.update(alpha=activation.alpha, limit=activation.limit)
    else:
        arguments["activation"] = OP_ACTIVATIONS[activation.name]
    if fp8:
        arguments.update(_fp8_arguments(x, fp8[0], fp8[1], form, chip))
    return getattr(torch.ops.hpu.mixture_of_experts, form)(**arguments)


def _fp8_arguments(x: torch.Tensor, up: Fp8Weight, down: Fp8Weight, form: str, chip: Chip) -> dict[str, Any]:
    """Scales go through as they are: on Gaudi 2, the loader has already fitted the weights to 240."""
    if up.block is not None:
        return dict(
            d_scale_w12=up.scale.to(x.dtype).unbind(),
            d_scale_w3=down.scale.to(x.dtype).unbind(),
            block_size=up.block[0],
        )
    arguments: dict[str, Any] = dict(d_scale_w12=up.scale.unbind(), d_scale_w3=down.scale.unbind())
    if form.endswith("dynamic") or up.input_scale is None or down.input_scale is None:
        scale = x.abs().amax(1, keepdim=True).float().clamp(min=1e-20) / chip.fp8_max
    else:
        scale = up.input_scale.reshape(())
        arguments["d_scale_intermediate_hidden_states"] = [down.input_scale.reshape(())] * len(down.data)
    quantised = torch.ops.hpu.cast_to_fp8_v2(x, 1.0 / scale, False, False, FN)[0]
    return dict(arguments, hidden_states=quantised, d_scale_hidden_states=scale)
