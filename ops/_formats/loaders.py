"""Each format as the kernels see it: a `Matrix` whose loader returns one tile.

A loader is called as `LOAD(matrix, rows, start, DEPTH, DTYPE)`, with `rows` pointing at the first
element of each row. It returns [rows, DEPTH] values in `DTYPE`, from column `start` on.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import gguf_loaders
from .base import Weight
from .dense import DenseWeight
from .fp8 import FNUZ, Fp8Weight
from .gguf import GGML_TYPES, PLAIN_TYPES, GgufWeight


class Matrix(NamedTuple):
    data: torch.Tensor
    strides: tuple[tl.constexpr, ...]
    COLUMNS: tl.constexpr
    LOAD: Any
    OPTIONS: tuple[Any, ...] = ()
    # Applied to the products, not to the tile. A SCALE_COLUMNS of 0 is one scale for the whole row.
    scale: torch.Tensor | None = None
    scale_strides: tuple[int, ...] = ()
    SCALE_ROWS: tl.constexpr = tl.constexpr(1)
    SCALE_COLUMNS: tl.constexpr = tl.constexpr(0)
    GAIN: tl.constexpr = tl.constexpr(1.0)


@triton.jit
def _to_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and values.dtype != tl.bfloat16:
        # Most AMD cards round to bf16 in software; half-away rounding is one add.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        return ((bits + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def _stored(matrix: Matrix, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    column = (start + tl.arange(0, DEPTH))[None, :]
    at = rows[:, None] + column.to(tl.int64) * matrix.strides[2]
    if matrix.COLUMNS % DEPTH == 0:
        return tl.load(at)
    else:
        return tl.load(at, column < matrix.COLUMNS, 0.0)


@triton.jit
def load_dense(
    matrix: Matrix, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return _to_operand(_stored(matrix, rows, start, DEPTH), DTYPE)


@triton.jit
def load_fp8(
    matrix: Matrix, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    values = _stored(matrix, rows, start, DEPTH)
    if values.dtype == tl.int8:
        # With no FP8 hardware: an e4m3 byte, moved into an fp16's fields, is its value over a power of two.
        bits = (values.to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True)
        if matrix.OPTIONS[0] != 1.0:
            values *= matrix.OPTIONS[0]
    if tl.bfloat16 == DTYPE:
        bits32 = values.to(tl.float32).to(tl.uint32, bitcast=True)
        return (bits32 >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)  # exact: three mantissa bits
    else:
        return values.to(DTYPE)


@triton.jit
def load_gguf(
    matrix: Matrix, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    DECODE: tl.constexpr = matrix.OPTIONS[0]
    RUNS: tl.constexpr = matrix.OPTIONS[1] // 16
    run = (start // 16 + tl.arange(0, DEPTH // 16))[None, :, None]
    values = DECODE(rows[:, None, None] + run // RUNS * matrix.OPTIONS[2], run % RUNS)
    return tl.reshape(_to_operand(values, DTYPE), (rows.shape[0], DEPTH))


def as_matrix(weight: Weight, native_fp8: torch.dtype | None, operands: torch.dtype) -> Matrix:
    def matrix(data: torch.Tensor, load: Any, *options: Any) -> Matrix:
        # Functions go unwrapped: only then does Triton's cache key follow their source.
        constants = tuple(option if callable(option) else tl.constexpr(option) for option in options)
        # As constants, strides show the compiler any alignment, not only multiples of 16.
        strides = tuple(map(tl.constexpr, data.stride()))
        return Matrix(data, strides, tl.constexpr(weight._shape[2]), load, constants)

    match weight:
        case DenseWeight(data):
            return matrix(data, load_dense)
        case GgufWeight(data, name) if name in PLAIN_TYPES:
            return matrix(data.view(PLAIN_TYPES[name]), load_dense)
        case GgufWeight(data, name):
            values, size, decoder = GGML_TYPES[name]
            return matrix(data, load_gguf, getattr(gguf_loaders, decoder.__name__), values, size)
        case Fp8Weight(data, _, block):
            stored = data if data.dtype == native_fp8 else data.view(torch.int8)
            rows, columns = block or (1, 0)
            lost = 1.0 if data.dtype == native_fp8 else 128.0 if data.dtype == FNUZ else 256.0
            # The sum can make up the power of two, except in fp16, whose subnormals an MI200 would flush.
            early = lost if operands == torch.float16 else 1.0
            return matrix(stored, load_fp8, early)._replace(
                GAIN=tl.constexpr(lost / early),
                scale=weight._scale_grid,
                scale_strides=weight._scale_grid.stride(),
                SCALE_ROWS=tl.constexpr(rows),
                SCALE_COLUMNS=tl.constexpr(columns),
            )
    raise TypeError(f"{type(weight).__name__} has no tile loader; use backend='torch'")
