"""Which overload of Intel's `mixture_of_experts` op computes a layer exactly, if any does."""

from ...spec import Activation, Work
from .chip import Chip

# The op's GELU is the tanh form in graphs and erf outside them; the gap is below 16-bit rounding.
OP_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu"}
# For a fused overload, the one that takes gate and up as two matrices. Given the same matrix for both, its
# ReLU gives relu(g) * g, which is squared ReLU.
UNFUSED = {
    "fused_weights": "default",
    "fp8_fused_weights": "fp8",
    "fp8_fused_weights_dynamic": "fp8_dynamic",
    "fp8_fused_weights_blockwise": "fp8_blockwise",
}
# The FP8 overloads that take a scale for the activations between the GEMMs, and those that find their own.
STATIC_FP8 = ("fp8_fused_weights", "bias_fp8_fused_weights", "fp8")
DYNAMIC_FP8 = ("fp8_fused_weights_dynamic", "fp8_fused_weights_blockwise", "fp8_dynamic", "fp8_blockwise")
# These take biases, and have gpt-oss's clamped activation built in.
BIASED = ("bias_fused_weights", "bias_fp8_fused_weights", "bias_mxfp4_fused_weights")
# By the format's family and the result of `fused_kind`. None of these runs outside a graph.
LOW_BIT = {
    ("int", "plain"): "int4_fused_weights",
    ("mxfp4", "plain"): "mxfp4_fused_weights",
    ("mxfp4", "bias"): "bias_mxfp4_fused_weights",
}


def overload_for(work: Work, chip: Chip) -> str | None:
    """Return the name of the overload that computes this layer on this chip, or None."""
    kind = fused_kind(work.activation, work.expert_bias)
    if kind is None:
        return None
    if work.shape.up.format.bits:
        return _low_bit_overload(work, kind, chip)
    overload = _fused_overload(work, kind, chip.graph)
    if overload is None:
        return None
    if kind == "ungated" and overload not in chip.ungated:
        return UNFUSED[overload] if work.activation.name == "relu2" else None
    return overload


def fused_kind(activation: Activation, biased: bool) -> str | None:
    """Return the family of overloads that computes exactly this: "plain", "bias", "ungated" or None."""
    if not activation.gated:
        return None if biased else "ungated"
    if is_clamped(activation):
        if activation.interleaved and (activation.up_offset or 0) >= 0:
            return "bias"
        return None
    if activation.name in OP_ACTIVATIONS and not activation.interleaved and not biased:
        return "plain"
    return None


def is_clamped(activation: Activation) -> bool:
    """Tell whether this is a SwiGLU with a limit, which only the biased overloads can compute."""
    return activation.name in ("silu", "swigluoai") and activation.limit is not None


def stretch_for(activation: Activation) -> float:
    """Return the factor by which gate and up are enlarged for a biased overload.

    Those compute gate * sigmoid(alpha * gate) * (up + 1), with both clamped. With gate and up this many times
    as large, the 1 stands for the activation's own offset, or is too small to count.
    """
    return 1 / activation.up_offset if activation.up_offset else 2.0**14


def activation_rounding(overload: str, work: Work) -> str:
    """Say by which scales an overload's activations are rounded to FP8: "static", "dynamic", or "" if not."""
    if overload in STATIC_FP8 and work.static_scales:
        return "static"
    if overload in STATIC_FP8 or overload in DYNAMIC_FP8:
        return "dynamic"
    return ""


def _low_bit_overload(work: Work, kind: str, chip: Chip) -> str | None:
    shape = work.shape
    up = shape.up.format
    down = shape.down.format
    fits = all(each.bits == 4 and not each.slow and each.family == up.family for each in (up, down))
    overload = LOW_BIT.get((up.family, kind))
    if fits and chip.graph and shape.dtype == "bf16" and overload in chip.low_bit:
        return overload
    return None


def _fused_overload(work: Work, kind: str, graph: bool) -> str | None:
    """Choose among the overloads for plain and FP8 weights that take gate and up as one matrix."""
    shape = work.shape
    if shape.up.format.shuffled:
        return None
    if shape.dtype == "fp32" and work.activation.name in ("gelu", "gelu_tanh"):
        return None  # in fp32 it would show which of the two the op computes
    if kind == "bias" and shape.dtype == "fp16" and stretch_for(work.activation) != 1:
        return None  # fp16 lacks the range for stretched values
    if shape.up_format == shape.down_format == shape.dtype:
        return "bias_fused_weights" if kind == "bias" else "fused_weights"
    if not shape.fp8_encoding or shape.up_format != shape.down_format or shape.dtype != "bf16":
        return None  # the FP8 overloads always return bf16
    if shape.up.format.scale_block:
        return None if kind == "bias" else "fp8_fused_weights_blockwise"
    # Outside a graph, the static overloads misapply the scale between the GEMMs.
    if kind == "bias":  # it needs no static scales, since the clamp bounds the values between the GEMMs
        return "bias_fp8_fused_weights" if graph else None
    return "fp8_fused_weights" if work.static_scales and graph else "fp8_fused_weights_dynamic"
