"""Element-wise pieces of the kernels."""

import triton
import triton.language as tl

from ....formats.device import INTERPRETED
from ....spec import Activation


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `total + a @ b`. Operands in fp32 keep their full precision."""
    if INTERPRETED:  # Triton's interpreter multiplies bf16 wrongly
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 values to the nearest in DTYPE."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # Triton's interpreter would truncate
        bits = values.to(tl.uint32, bitcast=True)
        to_nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
        quiet_nan = bits | 0x400000
        bits = tl.where(values == values, to_nearest_even, quiet_nan)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def clamp(x: tl.tensor, low: float, high: float) -> tl.tensor:
    """Limit `x` to a range. NaN stays NaN, as in torch."""
    return tl.where(x > high, high, tl.where(x < low, low, x))


@triton.jit
def _at_most(x: tl.tensor, high: float | None) -> tl.tensor:
    return tl.where(x > high, high, x)  # unlike tl.minimum, this keeps NaN


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Return LIMIT * tanh(x / LIMIT). Near zero the sigmoid form cancels, so a series takes over."""
    t = x / LIMIT
    series = t * (1.0 - t * t * (1.0 / 3.0 - t * t * (2.0 / 15.0)))
    return tl.where(tl.abs(t) < 0.1, series, 2.0 * _sigmoid(2.0 * t) - 1.0) * LIMIT


@triton.jit
def _unary(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Apply an activation function that takes one value and no options."""
    if NAME == "silu":
        return x * _sigmoid(x)
    elif NAME == "identity":
        return x
    elif NAME == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        return x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(NAME == "relu2")
        return tl.where(x < 0.0, 0.0, x * x)


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, A: Activation) -> tl.tensor:
    """Combine gate and up by one of the formulas in docs/api.md."""
    if A.limit is None:
        return _unary(gate, A.name) * up
    elif A.name == "situ":
        if A.up_limit is not None:
            up = _soft_cap(up, A.up_limit)
        return _soft_cap(gate, A.limit) * _sigmoid(gate) * up
    else:
        up = clamp(up, -A.limit, A.limit)
        if A.name == "swiglustep":
            return _at_most(_unary(gate, "silu"), A.limit) * up
        elif A.name == "swigluoai":
            gate = _at_most(gate, A.limit)
            return gate * _sigmoid(gate * A.alpha) * (up + A.up_offset)
        else:
            return _unary(_at_most(gate, A.limit), A.name) * up


@triton.jit
def activate(projected: tl.tensor, A: Activation) -> tl.tensor:
    """Apply the activation to a tile. A gated tile holds gate and up in alternate columns, and halves."""
    if A.gated:
        gate, up = tl.split(tl.reshape(projected, (projected.shape[0], projected.shape[1] // 2, 2)))
        return _gated(gate, up, A)
    else:
        return _unary(projected, A.name)
