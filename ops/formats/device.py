"""A table as the Triton kernels see it, and the contract of a format's loaders.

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
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

try:
    import triton.language as tl
    from triton import jit, knobs

    constexpr = tl.constexpr
    INTERPRETED = constexpr(knobs.runtime.interpret)
except ImportError:  # Gaudi has no Triton, and never calls a loader
    _Value = TypeVar("_Value")

    def _unchanged(value: _Value) -> _Value:
        return value

    tl = None
    jit = _unchanged
    constexpr = _unchanged
    INTERPRETED = False

# A field that holds a torch tensor on the host, and that a kernel sees as a pointer.
Pointer: TypeAlias = "tl.tensor"
# A function under `@jit`, which kernels call.
DeviceFunction: TypeAlias = "Callable[..., tl.tensor]"


class Target(NamedTuple):
    """A target says what a loader may count on, in the kernel and on the card that will call it."""

    operands: torch.dtype  # of the layer's activations
    native_fp8: torch.dtype | None  # the encoding that the kernel may load without widening it by hand
    amd: bool  # its loads need no alignment, and it has v_perm_b32
    native_fp4: bool  # whether the card converts FP4 in hardware
    non_temporal: bool = False  # whether the weights' loads ask not to be kept in cache
    pipelined: bool = False  # whether the kernel loads its next step while it multiplies this one
    packed_dots: bool = False  # whether the kernel takes codes in fp16 pairs, if the format offers them


class SideTable(NamedTuple):
    """A side table is a tensor that goes with the weights: scales, zero points or a codebook."""

    data: Pointer
    strides: tuple[tl.constexpr, ...]
    # Whether an offset within one expert needs 64 bits. It is no dtype, because Triton cannot describe
    # such a constant to a compile hook, and vLLM installs one.
    IS_LARGE: tl.constexpr


class Matrix(NamedTuple):
    """A matrix is the kernel argument that describes a table. Fields in capitals are known when compiling."""

    # These three are as in `SideTable`, so the functions that address one take a matrix too.
    data: Pointer
    strides: tuple[tl.constexpr, ...]
    IS_LARGE: tl.constexpr
    sides: tuple[SideTable, ...]
    COLUMNS: tl.constexpr  # decoded values in a row
    UNPACK: DeviceFunction
    LOAD: DeviceFunction | None
    DOT: DeviceFunction | None
    OPTIONS: Any  # the format's own named tuple of constants
    PIECE: tl.constexpr  # values that a lane unpacks at once
    RUN: tl.constexpr  # neighbouring values that share a scale and an offset
    WEAVE: tl.constexpr  # this many neighbouring pieces alternate their runs
    PAIRED: tl.constexpr  # values half a run apart are made together; using them together saves registers
    PAIR_GAP: tl.constexpr
    DEPTH_MAJOR: tl.constexpr  # as in `Format`
    SHUFFLE: tl.constexpr  # elements that stay together in AITER's order, or 0
    AMD: tl.constexpr  # this and the next are as in `Target`
    NATIVE_FP4: tl.constexpr
    CACHE: tl.constexpr  # the cache modifier of the weights' loads
    # This is always 0, but the compiler cannot see that. `words.opaque_word` says what it is for.
    zero: int
    # The kernel applies these scales to its products, not to the values. Each covers a block of SCALE_ROWS
    # by SCALE_COLUMNS, where 0 columns stand for the whole row.
    scale: Pointer | None
    scale_strides: tuple[tl.constexpr, ...]
    SCALE_ROWS: tl.constexpr
    SCALE_COLUMNS: tl.constexpr
    GAIN: tl.constexpr  # multiplies each finished sum, where the loader's values are a power of two too small


def as_constants(value: Any) -> Any:
    """Wrap each field of a named tuple in `tl.constexpr`, and those of any named tuple inside it.

    Functions go unwrapped: only then does Triton's cache key follow their source.
    """
    is_named_tuple = hasattr(value, "_make")
    if is_named_tuple:
        return value._make(map(as_constants, value))
    if value is None or value == () or callable(value):
        return value
    return constexpr(value)


def alignment(data: torch.Tensor) -> int:
    """Return the largest number of bytes, up to 16, that divides every row's address."""
    return math.gcd(16, data.data_ptr(), *data.stride()[:2])
