"""A table as the Triton kernels see it, and what the formats' loaders share.

A row is read in pieces of PIECE values, one piece to a lane. `UNPACK(matrix, expert, row, piece)` takes a
row and a piece for each lane, and returns the piece's runs. A run is `(codes,)`, `(codes, scale)` or
`(codes, scale, offset)`, where `codes` is a tuple of RUN fp32 tensors for neighbouring columns, and a value
is `code * scale + offset`. So a kernel can scale a run's sum in place of each of its values.

Where PAIR_GAP is not 0, `codes` holds RUN / 2 words of two fp16 codes each, for packed dot instructions.
The two codes of a word are PAIR_GAP columns apart, and the words are in the order of their first columns.

A format that a matrix instruction can take nearly as stored also has `LOAD(matrix, expert, rows, start,
BLOCK_K, DTYPE, MASKED)`, which returns [BLOCK_K, rows] values from column `start` on. One that the card
multiplies by an operation of its own has `DOT(matrix, a, total, expert, rows, start, MASKED)`, which adds one
step's product to `total`. MASKED marks a step that passes the row's end.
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
    non_temporal: bool = False  # whether the weights' loads ask not to be kept in cache
    pipelined: bool = False
    packed_dots: bool = False  # whether the kernel takes codes in fp16 pairs, if the format offers them


class Side(NamedTuple):
    """A tensor that goes with the table: scales, zero points, a codebook."""

    data: Any
    strides: tuple[tl.constexpr, ...]
    # Whether an offset within one expert needs 64 bits. It is no dtype, because Triton cannot describe
    # such a constant to a compile hook, and vLLM installs one.
    IS_LARGE: tl.constexpr


class Matrix(NamedTuple):
    data: Any
    strides: tuple[tl.constexpr, ...]
    IS_LARGE: tl.constexpr
    sides: tuple[Side, ...]
    COLUMNS: tl.constexpr
    UNPACK: Any
    LOAD: Any
    DOT: Any
    OPTIONS: Any  # the format's own named tuple of constants
    PIECE: tl.constexpr
    RUN: tl.constexpr
    WEAVE: tl.constexpr  # this many neighbouring pieces alternate their runs
    PAIRED: tl.constexpr  # values half a run apart are made together; using them together saves registers
    PAIR_GAP: tl.constexpr
    DEPTH_MAJOR: tl.constexpr
    SHUFFLE: tl.constexpr  # elements that stay together in AITER's order, or 0
    AMD: tl.constexpr
    NATIVE_FP4: tl.constexpr
    CACHE: tl.constexpr  # the cache modifier of the weights' loads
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
    options: Any = (),
    *,
    data: torch.Tensor | None = None,
    sides: tuple[torch.Tensor, ...] = (),
    load: Any = None,
    dot: Any = None,
    run: int = 0,
    weave: int = 1,
    paired: bool = False,
    scale: torch.Tensor | None = None,
    scale_block: tuple[int, int] = (1, 0),
    gain: float = 1.0,
) -> Matrix:
    """`data` is `weight.data` by default, and a run is a whole piece."""
    data, piece = weight.data if data is None else data, weight.format.piece
    return Matrix(
        **_side(data)._asdict(),
        sides=tuple(map(_side, sides)),
        COLUMNS=constant(weight.shape[2]),
        UNPACK=unpack,
        LOAD=load,
        DOT=dot,
        OPTIONS=as_constants(options),
        PIECE=constant(piece),
        RUN=constant(run or piece),
        WEAVE=constant(weave),
        PAIRED=constant(paired),
        PAIR_GAP=constant(weight.format.pair_gap if target.packed_dots else 0),
        DEPTH_MAJOR=constant(weight.format.depth_major),
        SHUFFLE=constant(0),
        AMD=constant(target.amd),
        NATIVE_FP4=constant(target.native_fp4),
        CACHE=constant(".cg" if target.non_temporal else ""),
        zero=0,
        scale=scale,
        scale_strides=() if scale is None else _side(scale).strides,
        SCALE_ROWS=constant(scale_block[0]),
        SCALE_COLUMNS=constant(scale_block[1]),
        GAIN=constant(gain),
    )


def as_constants(value: Any) -> Any:
    """Of a named tuple. Functions go unwrapped: only then does Triton's cache key follow their source."""
    if hasattr(value, "_make"):
        return value._make(map(as_constants, value))
    return value if value is None or value == () or callable(value) else constant(value)


def alignment(data: torch.Tensor) -> int:
    """The bytes, up to 16, that every row's address is a multiple of."""
    return math.gcd(16, data.data_ptr(), *data.stride()[:2])


def _side(tensor: torch.Tensor) -> Side:
    """As constants, strides show the compiler any alignment, not only multiples of 16."""
    span = sum(size * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
    is_large = span * tensor.element_size() >= 1 << 31
    return Side(tensor, tuple(map(constant, tensor.stride())), constant(is_large))


@jit
def truncated(values: tl.tensor) -> tl.tensor:
    """fp32 to bf16, towards zero."""
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@jit
def to_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and values.dtype != tl.bfloat16:
        # Most AMD cards round to bf16 in software; half-away rounding is one add.
        return truncated(values.to(tl.float32).to(tl.uint32, bitcast=True) + 0x8000)
    else:
        return values.to(DTYPE)


@jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """An e8m0 byte's value. The smallest counts as zero."""
    return (exponent.to(tl.uint32) << 23).to(tl.float32, bitcast=True)


@jit
def as_offset(table: Side, index: tl.tensor) -> tl.tensor:
    """Convert an index to the narrowest integers that reach all of one expert."""
    return index.to(tl.int64 if table.IS_LARGE else tl.int32)


@jit
def row_of(table: Side, expert: tl.tensor, row: tl.tensor) -> tl.tensor:
    return table.data + expert * table.strides[0] + as_offset(table, row) * table.strides[1]


@jit
def element(matrix: Matrix, expert: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if matrix.SHUFFLE == 0:
        return row_of(matrix, expert, row) + as_offset(matrix, column) * matrix.strides[2]
    else:
        tile = (column // matrix.SHUFFLE * 16 + row % 16) * matrix.SHUFFLE
        return row_of(matrix, expert, row // 16 * 16) + tile + column % matrix.SHUFFLE


@jit
def stored_tile(
    matrix: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK_K: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    column = (start + tl.arange(0, BLOCK_K))[:, None]
    at = element(matrix, expert, rows[None, :], column)
    if MASKED:
        return tl.load(at, column < matrix.COLUMNS, 0.0, cache_modifier=matrix.CACHE)
    else:
        return tl.load(at, cache_modifier=matrix.CACHE)


@jit
def stored_piece(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """[lanes, PIECE], of a table with one element for each value."""
    within = tl.arange(0, matrix.PIECE)[None, :]
    at = element(matrix, expert, row, piece * matrix.PIECE)[:, None]
    at += as_offset(matrix, within) * matrix.strides[2]
    if matrix.COLUMNS % matrix.PIECE == 0:
        return tl.load(at, cache_modifier=matrix.CACHE)
    else:
        inside = piece[:, None] * matrix.PIECE + within < matrix.COLUMNS
        return tl.load(at, inside, 0.0, cache_modifier=matrix.CACHE)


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
