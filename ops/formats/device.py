"""A table as the Triton kernels see it, and what the formats' loaders share.

A loader is called as `LOAD(matrix, rows, start, DEPTH, DTYPE)`, with `rows` pointing at the first
element of each row. It returns [rows, DEPTH] values in `DTYPE`, from column `start` on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

try:
    import triton.language as tl
    from triton import jit
except ImportError:  # Gaudi has no Triton, and never calls a loader
    tl, jit = None, lambda function: function


class Target(NamedTuple):
    """What a loader may count on."""

    operands: torch.dtype
    native_fp8: torch.dtype | None


class Matrix(NamedTuple):
    data: torch.Tensor
    strides: tuple[tl.constexpr, ...]
    COLUMNS: tl.constexpr
    LOAD: Any
    OPTIONS: tuple[Any, ...]
    # Applied to the products, not to the tile. A SCALE_COLUMNS of 0 is one scale for the whole row.
    scale: torch.Tensor | None
    scale_strides: tuple[int, ...]
    SCALE_ROWS: tl.constexpr
    SCALE_COLUMNS: tl.constexpr
    GAIN: tl.constexpr


def as_matrix(
    data: torch.Tensor,
    columns: int,
    load: Any,
    *options: Any,
    scale: torch.Tensor | None = None,
    scale_block: tuple[int, int] = (1, 0),
    gain: float = 1.0,
) -> Matrix:
    # Functions go unwrapped: only then does Triton's cache key follow their source.
    constants = tuple(option if callable(option) else tl.constexpr(option) for option in options)
    # As constants, strides show the compiler any alignment, not only multiples of 16.
    strides = tuple(map(tl.constexpr, data.stride()))
    scales: Any = scale, () if scale is None else scale.stride(), *map(tl.constexpr, (*scale_block, gain))
    return Matrix(data, strides, tl.constexpr(columns), load, constants, *scales)


@jit
def to_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and values.dtype != tl.bfloat16:
        # Most AMD cards round to bf16 in software; half-away rounding is one add.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        return ((bits + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@jit
def stored(matrix: Matrix, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    column = (start + tl.arange(0, DEPTH))[None, :]
    at = rows[:, None] + column.to(tl.int64) * matrix.strides[2]
    if matrix.COLUMNS % DEPTH == 0:
        return tl.load(at)
    else:
        return tl.load(at, column < matrix.COLUMNS, 0.0)
