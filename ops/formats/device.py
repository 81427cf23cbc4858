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

    constexpr: Any = tl.constexpr
    INTERPRETED = constexpr(knobs.runtime.interpret)
except ImportError:  # Gaudi has no Triton, and never calls a loader
    tl, jit, constexpr = None, lambda function: function, lambda value: value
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


class SideTable(NamedTuple):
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
    sides: tuple[SideTable, ...]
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
        COLUMNS=constexpr(weight.shape[2]),
        UNPACK=unpack,
        LOAD=load,
        DOT=dot,
        OPTIONS=as_constants(options),
        PIECE=constexpr(piece),
        RUN=constexpr(run or piece),
        WEAVE=constexpr(weave),
        PAIRED=constexpr(paired),
        PAIR_GAP=constexpr(weight.format.pair_gap if target.packed_dots else 0),
        DEPTH_MAJOR=constexpr(weight.format.depth_major),
        SHUFFLE=constexpr(0),
        AMD=constexpr(target.amd),
        NATIVE_FP4=constexpr(target.native_fp4),
        CACHE=constexpr(".cg" if target.non_temporal else ""),
        zero=0,
        scale=scale,
        scale_strides=() if scale is None else _side(scale).strides,
        SCALE_ROWS=constexpr(scale_block[0]),
        SCALE_COLUMNS=constexpr(scale_block[1]),
        GAIN=constexpr(gain),
    )


def as_constants(value: Any) -> Any:
    """Of a named tuple. Functions go unwrapped: only then does Triton's cache key follow their source."""
    if hasattr(value, "_make"):
        return value._make(map(as_constants, value))
    return value if value is None or value == () or callable(value) else constexpr(value)


def alignment(data: torch.Tensor) -> int:
    """The bytes, up to 16, that every row's address is a multiple of."""
    return math.gcd(16, data.data_ptr(), *data.stride()[:2])


def _side(tensor: torch.Tensor) -> SideTable:
    """As constants, strides show the compiler any alignment, not only multiples of 16."""
    span = sum(size * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
    is_large = span * tensor.element_size() >= 1 << 31
    return SideTable(tensor, tuple(map(constexpr, tensor.stride())), constexpr(is_large))
