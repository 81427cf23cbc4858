"""Element-wise pieces of the kernels."""

import triton
import triton.language as tl

from ....formats.device import INTERPRETED
from ....spec import Activation


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it multiplies bf16 wrongly
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:  # it would truncate
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def clamp(x: tl.tensor, low: float, high: float) -> tl.tensor:
    return tl.where(x > high, high, tl.where(x < low, low, x))  # keeps NaN, as torch does


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """LIMIT * tanh(x / LIMIT). Near zero the sigmoid form cancels, so a series takes over."""
    t = x / LIMIT
    series = t * (1.0 - t * t * (1.0 / 3.0 - t * t * (2.0 / 15.0)))
    return tl.where(tl.abs(t) < 0.1, series, 2.0 * _sigmoid(2.0 * t) - 1.0) * LIMIT


@triton.jit
def _unary(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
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
def activate(projected: tl.tensor, A: Activation) -> tl.tensor:
    """Gated tiles hold gate and up in alternate columns, whatever the stored order."""
    if not A.gated:
        return _unary(projected, A.name)
    else:
        gate, up = tl.split(tl.reshape(projected, (projected.shape[0], projected.shape[1] // 2, 2)))
        if A.limit is None:
            return _unary(gate, A.name) * up
        elif A.name == "situ":
            if A.up_limit is not None:
                up = _soft_cap(up, A.up_limit)
            return _soft_cap(gate, A.limit) * _sigmoid(gate) * up
        else:
            up = clamp(up, -A.limit, A.limit)
            if A.name == "swiglustep":
                gate = _unary(gate, "silu")
                return tl.where(gate > A.limit, A.limit, gate) * up
            else:
                gate = tl.where(gate > A.limit, A.limit, gate)
                if A.name == "swigluoai":
                    return gate * _sigmoid(gate * A.alpha) * (up + A.up_offset)
                else:
                    return _unary(gate, A.name) * up
