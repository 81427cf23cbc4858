"""A table as the Triton kernels see it, and what the formats' loaders share.

A row is read in pieces of PIECE values, one piece to a lane. `UNPACK(matrix, expert, row, piece)` takes a
row and a piece for each lane, and returns the piece's runs. A run is `(codes,)`, `(codes, scale)` or
`(codes, scale, offset)`, where `codes` is a tuple of RUN fp32 tensors for neighbouring columns, and a value
is `code * scale + offset`. So a kernel can scale a run's sum in place of each of its values.

A format that a matrix instruction can take nearly as stored also has `LOAD(matrix, expert, rows, start,
DEPTH, DTYPE)`, which returns [rows, DEPTH] values from column `start` on.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

try:
    import triton.language as tl
    from triton import jit, knobs

    constant: Any = tl.constexpr
    INTERPRETED = constant(knobs.runtime.interpret)
except ImportError:  # Gaudi has no Triton, and never calls a loader
    tl, jit, constant = None, lambda function: function, lambda value: value
    INTERPRETED = False


class Target(NamedTuple):
    """What a loader may count on."""

    operands: torch.dtype
    native_fp8: torch.dtype | None
    amd: bool  # its loads need no alignment, and it has v_perm_b32
    native_fp4: bool


class Side(NamedTuple):
    """A tensor that goes with the table: scales, zero points, a codebook."""

    data: Any
    strides: tuple[tl.constexpr, ...]


class Matrix(NamedTuple):
    data: Any
    strides: tuple[tl.constexpr, ...]
    sides: tuple[Side, ...]
    COLUMNS: tl.constexpr
    UNPACK: Any
    LOAD: Any
    OPTIONS: tuple[Any, ...]
    PIECE: tl.constexpr
    RUN: tl.constexpr
    WEAVE: tl.constexpr  # this many neighbouring pieces alternate their runs
    PAIRED: tl.constexpr  # values half a run apart are made together; using them together saves registers
    SHUFFLE: tl.constexpr  # elements that stay together in AITER's order, or 0
    AMD: tl.constexpr
    NATIVE_FP4: tl.constexpr
    # 0, which the compiler cannot see. It would fold a known mask into each byte's shift, at twice the cost.
    zero: int
    # Applied to the products, not to the values. A SCALE_COLUMNS of 0 is one scale for the whole row.
    scale: Any
    scale_strides: tuple[tl.constexpr, ...]
    SCALE_ROWS: tl.constexpr
    SCALE_COLUMNS: tl.constexpr
    GAIN: tl.constexpr


def as_matrix(
    weight: Any,
    target: Target,
    unpack: Any,
    *options: Any,
    data: torch.Tensor | None = None,
    sides: tuple[torch.Tensor, ...] = (),
    load: Any = None,
    run: int = 0,
    weave: int = 1,
    paired: bool = False,
    scale: torch.Tensor | None = None,
    scale_block: tuple[int, int] = (1, 0),
    gain: float = 1.0,
) -> Matrix:
    """`data` is `weight.data` by default, and a run is a whole piece."""
    data, piece = weight.data if data is None else data, weight.format.piece
    # Functions go unwrapped: only then does Triton's cache key follow their source.
    constants = tuple(option if callable(option) else constant(option) for option in options)
    layout: Any = map(constant, (piece, run or piece, weave, paired, 0, target.amd, target.native_fp4))
    scales: Any = scale, () if scale is None else _strides(scale), *map(constant, (*scale_block, gain))
    others = tuple(Side(each, _strides(each)) for each in sides)
    head = data, _strides(data), others, constant(weight.shape[2]), unpack, load, constants
    return Matrix._make((*head, *layout, 0, *scales))


def alignment(data: torch.Tensor) -> int:
    """The bytes, up to 16, that every row's address is a multiple of."""
    return math.gcd(16, data.data_ptr(), *data.stride()[:2])


def _strides(tensor: torch.Tensor) -> tuple[tl.constexpr, ...]:
    """As constants, strides show the compiler any alignment, not only multiples of 16."""
    return tuple(map(constant, tensor.stride()))


@jit
def to_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and values.dtype != tl.bfloat16:
        # Most AMD cards round to bf16 in software; half-away rounding is one add.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        return ((bits + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """An e8m0 byte's value. The smallest counts as zero."""
    return (exponent.to(tl.uint32) << 23).to(tl.float32, bitcast=True)


@jit
def row_of(table: Side, expert: tl.tensor, row: tl.tensor) -> tl.tensor:
    return table.data + expert * table.strides[0] + row.to(tl.int64) * table.strides[1]


@jit
def element(matrix: Matrix, expert: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if matrix.SHUFFLE == 0:
        return row_of(matrix, expert, row) + column.to(tl.int64) * matrix.strides[2]
    else:
        tile = (column // matrix.SHUFFLE * 16 + row % 16) * matrix.SHUFFLE
        return row_of(matrix, expert, row // 16 * 16) + tile + column % matrix.SHUFFLE


@jit
def stored_tile(
    matrix: Matrix, expert: tl.tensor, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    column = (start + tl.arange(0, DEPTH))[None, :]
    at = element(matrix, expert, rows[:, None], column)
    if matrix.COLUMNS % DEPTH == 0:
        return tl.load(at)
    else:
        return tl.load(at, column < matrix.COLUMNS, 0.0)


@jit
def stored_piece(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """[lanes, PIECE], of a table with one element for each value."""
    within = tl.arange(0, matrix.PIECE)[None, :]
    at = element(matrix, expert, row, piece * matrix.PIECE)[:, None] + within.to(tl.int64) * matrix.strides[2]
    if matrix.COLUMNS % matrix.PIECE == 0:
        return tl.load(at)
    else:
        return tl.load(at, piece[:, None] * matrix.PIECE + within < matrix.COLUMNS, 0.0)


@jit
def first_column(matrix: Matrix, piece: tl.tensor, run: tl.tensor) -> tl.tensor:
    woven = piece // matrix.WEAVE * (matrix.WEAVE * matrix.PIECE)
    return woven + (run * matrix.WEAVE + piece % matrix.WEAVE) * matrix.RUN


@jit
def apart(tile: tl.tensor) -> tl.tuple:
    """The columns of [lanes, n]. They are in each lane's own registers, so this costs nothing."""
    if tile.shape[1] == 1:
        return (tl.reshape(tile, (tile.shape[0],)),)
    elif tile.shape[1] == 2:
        first, second = tl.split(tile)
        return first, second
    else:
        evens, odds = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        even, odd = apart(evens), apart(odds)
        columns = ()
        for index in tl.static_range(len(even)):
            columns += (even[index], odd[index])
        return columns


@jit
def together(columns: tl.tuple) -> tl.tensor:
    """The reverse of `apart`, with the columns spread over dimensions of 2."""
    if len(columns) == 1:
        return columns[0]
    else:
        pairs = ()
        for index in tl.static_range(len(columns) // 2):
            pairs += (tl.join(columns[index], columns[index + len(columns) // 2]),)
        return together(pairs)
