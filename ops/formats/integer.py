"""4- and 8-bit integers, with a scale and a zero point for each group of a row."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..checks import (
    FLOAT_DTYPES,
    check_choice,
    check_device,
    check_optional_tensors,
    check_shape,
    check_tensors,
)
from .base import FORMATS, Draw, ExpertIndex, Format, IntParts, Size, Weight, check_table
from .device import DeviceFunction, Matrix, Target, alignment, jit, tl
from .loads import as_offset, row_pointer
from .matrix import as_matrix
from .words import NIBBLE_BIAS, alternating, byte, codes, fields, nibble_pairs, opaque_word, words

# The endings of the formats' names, each with a group size. A table takes the first that divides its own.
SUFFIX_GROUPS = {"": 128, "_group32": 32, "_fine": 1}


class _Options(NamedTuple):
    bits: int
    group: int  # values under one scale
    zeros_packed: int  # rows that share an element of the zero points
    aligned: int  # bytes that divide every row's address
    signed: bool


def int_name(bits: int, group: int) -> str:
    """Return the name of the format for codes of that many bits, in groups of that size."""
    return next(f"int{bits}{suffix}" for suffix, size in SUFFIX_GROUPS.items() if group % size == 0)


@dataclass(frozen=True, eq=False)
class IntWeight(Weight):
    """This holds integer experts: the real value is `(q - zero) * scale`.

    `data` is uint8 `[E, N, K * bits / 8]`, unsigned, with even columns in the low nibbles. `scale` is
    `[E, N, K / group]`. `zero` is uint8 in the shape of `scale`, and defaults to `2 ** (bits - 1)`.
    """

    data: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None = None
    bits: int = 4

    def __post_init__(self) -> None:
        check_tensors(data=self.data, scale=self.scale)
        check_optional_tensors(zero=self.zero)
        check_choice("IntWeight bits", self.bits, (4, 8))
        check_table("IntWeight data", self.data)
        check_choice("the dtype of IntWeight scale", self.scale.dtype, FLOAT_DTYPES)
        check_device(self.data.device, scale=self.scale, zero=self.zero)
        experts, rows, columns = self.shape
        groups = self.scale.shape[-1] if self.scale.dim() == 3 else 0
        if not groups or columns % groups or self.scale.shape[:2] != (experts, rows):
            raise ValueError(
                f"IntWeight scale has shape {list(self.scale.shape)}; {self.bits}-bit data of shape "
                f"{list(self.data.shape)} needs [{experts}, {rows}, a divisor of {columns}]"
            )
        self._check_storage()

    def _check_storage(self) -> None:
        """Check the codes and the zero points, which subclasses store in other ways."""
        check_choice("the dtype of IntWeight data", self.data.dtype, (torch.uint8,))
        if self.zero is not None:
            check_choice("the dtype of IntWeight zero", self.zero.dtype, (torch.uint8,))
            check_shape("IntWeight zero", self.zero, tuple(self.scale.shape), "one for each scale")

    @classmethod
    def formats(cls) -> list[Format]:
        """List a format for each number of bits and each kind of group."""
        found = []
        for bits in (4, 8):
            for suffix, group in SUFFIX_GROUPS.items():
                is_fine = group == 1  # each value is unpacked on its own
                found.append(
                    Format(
                        f"int{bits}{suffix}",
                        cls,
                        "int",
                        value_bytes=bits / 8 + 2 / max(group, 8),
                        block_values=min(group, 32),
                        block_bytes=1 if is_fine else 16,
                        piece=8 if is_fine else 128 // bits,
                        bits=bits,
                        slow=is_fine,
                        pair_gap=4 if bits == 4 and not is_fine else 0,
                    )
                )
        return found

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:
        """Draw random codes and scales, with zero points near the middle of the codes' range."""
        experts, rows, columns = size
        bits = format.bits
        suffix = format.name.removeprefix(f"int{bits}")
        group = math.gcd(columns, max(8, SUFFIX_GROUPS[suffix]))
        grid = (experts, rows, columns // group)
        scale = draw.normal(*grid).mul(0.3).exp() * columns**-0.5 * 3.5 / 2**bits
        zero = draw.bytes(*grid) % 4 + (2 ** (bits - 1) - 2)
        return cls(draw.bytes(experts, rows, columns * bits // 8), scale.bfloat16(), zero, bits)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:2], self.data.shape[2] * 8 // self.bits)

    @property
    def group(self) -> int:
        """Return how many values share a scale."""
        return self.shape[2] // self.scale.shape[2]

    @property
    def format(self) -> Format:
        if self.data.stride(2) != 1:  # only the slow loader takes rows with gaps
            return FORMATS[int_name(self.bits, group=1)]
        return FORMATS[int_name(self.bits, self.group)]

    @property
    def zeros_packed(self) -> int:
        """Return how many rows share an element of `zero`."""
        return 1 if self.zero is None else self.shape[1] // self.zero.shape[1]

    def zeros(self, experts: ExpertIndex) -> torch.Tensor | int:
        """Return some experts' zero points, in the shape of their scales, or the one that they all share."""
        if self.zero is None:
            return 0 if self.data.dtype == torch.int8 else 2 ** (self.bits - 1)
        stored = self.zero[experts]
        rows = [stored >> (self.bits * place) for place in range(self.zeros_packed)]
        if len(rows) == 1:
            return rows[0]
        return torch.stack(rows, -2).flatten(-3, -2) & (2**self.bits - 1)

    def int_parts(self) -> IntParts:
        return IntParts(self.scale, self.zeros(slice(None)))

    def codes(self, experts: ExpertIndex) -> torch.Tensor:
        """Return one integer for each value, in the order of the columns."""
        stored = self.data[experts]
        if self.bits == 8:
            return stored
        return torch.stack([stored & 15, stored >> 4], -1).flatten(-2)

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        zero = self.zeros(experts)
        if isinstance(zero, torch.Tensor):
            zero = zero[..., None]
        groups = self.codes(experts).unflatten(-1, (-1, self.group)).float() - zero
        return (groups * self.scale[experts][..., None]).flatten(-2).to(dtype)

    def matrix(self, target: Target) -> Matrix:
        if self.format.slow:
            return self._matrix(target, _unpack_each, run=1)
        return self._matrix(target, _unpack)

    def _matrix(self, target: Target, unpack: DeviceFunction, run: int = 0) -> Matrix:
        sides = (self.scale,) if self.zero is None else (self.scale, self.zero)
        options = _Options(
            bits=self.bits,
            group=self.group,
            zeros_packed=self.zeros_packed,
            aligned=alignment(self.data),
            signed=self.data.dtype == torch.int8,
        )
        return as_matrix(self, target, unpack, options, sides=sides, run=run)


@dataclass(frozen=True, eq=False)
class LoadedIntWeight(IntWeight):
    """This holds integer experts as vLLM loads them.

    8-bit data may be signed, and zero points are packed along the rows.
    """

    @classmethod
    def formats(cls) -> list[Format]:
        return []

    def _check_storage(self) -> None:
        signed = (torch.int8,) if self.bits == 8 and self.zero is None else ()
        check_choice("the dtype of the integer weights", self.data.dtype, (torch.uint8, *signed))
        self._check_zero_points()

    def _check_zero_points(self) -> None:
        if self.zero is None:
            return
        check_choice("the dtype of the zero points", self.zero.dtype, (torch.uint8, torch.int32))
        experts, rows, groups = self.scale.shape
        rows_per_element = self.zero.element_size() * 8 // self.bits
        expected = (experts, rows // rows_per_element, groups)
        check_shape("the zero points", self.zero, expected, "packed along the rows")


@jit
def scale_and_offset(matrix: Matrix, expert: tl.tensor, row: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Load a group's scale, and the offset with which a value is `code * scale + offset`."""
    BITS: tl.constexpr = matrix.OPTIONS.bits
    PACKED: tl.constexpr = matrix.OPTIONS.zeros_packed
    scales = row_pointer(matrix.sides[0], expert, row)
    scale = tl.load(scales + group * matrix.sides[0].strides[2]).to(tl.float32)
    if len(matrix.sides) == 1:  # there are no zero points
        return scale, scale * -(2 ** (BITS - 1))
    else:
        zeros = row_pointer(matrix.sides[1], expert, row // PACKED)
        zero = tl.load(zeros + group * matrix.sides[1].strides[2])
        if PACKED > 1:
            zero = (zero.to(tl.int32) >> (row % PACKED * BITS)) & (2**BITS - 1)
        return scale, -scale * zero.to(tl.float32)


@jit
def _unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Return a piece as one run, with its scale and offset. device.py has the contract."""
    packed = words(matrix, row_pointer(matrix, expert, row) + piece * 16, 4, matrix.OPTIONS.aligned)
    scale, offset = scale_and_offset(matrix, expert, row, piece // (matrix.OPTIONS.group // matrix.PIECE))
    if matrix.PAIR_GAP > 0:
        values = nibble_pairs(matrix, packed, 0, 4)
        offset -= scale * NIBBLE_BIAS
    elif matrix.OPTIONS.bits == 4:
        low_nibbles = codes(fields(matrix, packed, 0, 15))
        high_nibbles = codes(fields(matrix, packed, 4, 15))
        values = alternating(low_nibbles, high_nibbles)
    else:
        # Flipping a signed byte's top bit adds 128, which the offset takes off again.
        flip = opaque_word(matrix, 0x80808080 if matrix.OPTIONS.signed else 0)
        values = codes((packed[0] ^ flip, packed[1] ^ flip, packed[2] ^ flip, packed[3] ^ flip))
    return ((values, scale, offset),)


@jit
def _unpack_each(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Return each value of a piece as a run of its own, which works for any group and any strides."""
    BITS: tl.constexpr = matrix.OPTIONS.bits
    FLIP: tl.constexpr = 128 if matrix.OPTIONS.signed else 0  # as in `_unpack`
    runs = ()
    for index in tl.static_range(matrix.PIECE):
        column = tl.minimum(piece * matrix.PIECE + index, matrix.COLUMNS - 1)
        at = row_pointer(matrix, expert, row) + as_offset(matrix, column * BITS // 8) * matrix.strides[2]
        stored = byte(at)
        shift = (column * BITS % 8).to(tl.uint32)
        code = ((stored >> shift) & (2**BITS - 1)) ^ FLIP
        scale, offset = scale_and_offset(matrix, expert, row, column // matrix.OPTIONS.group)
        run = ((code.to(tl.float32),), scale, offset)
        runs += (run,)
    return runs
