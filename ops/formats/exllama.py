"""4-bit integers in ExLlama's order, as vLLM's kernels for Radeon cards leave them.

A 32-bit word holds eight columns: the even ones in its low half, and the odd ones in its high half. Strix
Halo's kernel keeps each row's words together. The RX 7900's is depth-major: it keeps each word beside the
same word of the next row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ..checks import check_choice
from .base import FORMATS, Draw, ExpertIndex, Format, Size, Weight
from .device import Matrix, Target, jit, tl
from .integer import IntWeight, LoadedIntWeight, int_name, scale_and_offset
from .loads import as_offset, row_pointer
from .words import NIBBLE_BIAS, codes, fields, nibble_pairs, words

COLUMN_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where each of a word's columns starts, in bits
PIECE_VALUES = 32  # a lane unpacks this many values under one scale
PLAIN_FORMATS = ("int4", "int4_group32")


def _format_name(plain: str, depth_major: bool) -> str:
    return f"{plain}_{'rdna3' if depth_major else 'exllama'}"


@dataclass(frozen=True, eq=False)
class ExLlamaWeight(LoadedIntWeight):
    """This holds integer experts as int32 `[E, N, K / 8]`, with rows or columns contiguous."""

    def _check_storage(self) -> None:
        check_choice("the dtype of weights in ExLlama's order", self.data.dtype, (torch.int32,))
        check_choice("the bits of weights in ExLlama's order", self.bits, (4,))
        if self.group % PIECE_VALUES or 1 not in self.data.stride()[1:]:
            raise ValueError(
                f"weights in ExLlama's order have groups of {self.group} and strides "
                f"{list(self.data.stride())}; the plugin reads groups in {PIECE_VALUES}s, with contiguous "
                "rows or columns"
            )
        self._check_zero_points()

    @classmethod
    def formats(cls) -> list[Format]:
        """List each plain 4-bit format in both of the Radeon kernels' layouts."""
        return [
            replace(
                FORMATS[plain],
                name=_format_name(plain, depth_major),
                kind=cls,
                family="exllama",
                depth_major=depth_major,
                register_heavy=depth_major,
                block_bytes=4 if depth_major else 16,
                pair_gap=1,
            )
            for plain in PLAIN_FORMATS
            for depth_major in (False, True)
        ]

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:
        """Draw a plain integer table. Its codes are random, so they serve in any order."""
        plain_name, _, _ = format.name.rpartition("_")
        plain = IntWeight.sample(FORMATS[plain_name], size, draw, fp8)
        data = plain.data.view(torch.int32)
        scale = plain.tensors["scale"]
        if format.depth_major:
            return cls(data.mT.contiguous().mT, scale.mT.contiguous().mT)
        return cls(data, scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:2], self.data.shape[2] * len(COLUMN_SHIFTS))

    @property
    def format(self) -> Format:
        depth_major = self.data.stride(2) != 1
        return FORMATS[_format_name(int_name(self.bits, self.group), depth_major)]

    def codes(self, experts: ExpertIndex) -> torch.Tensor:
        stored = self.data[experts]
        return torch.stack([(stored >> shift) & 15 for shift in COLUMN_SHIFTS], -1).flatten(-2)

    def matrix(self, target: Target) -> Matrix:
        return self._matrix(target, _unpack)


@jit
def _piece_words(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Load the four words that hold each lane's piece."""
    first = row_pointer(matrix, expert, row) + as_offset(matrix, piece * 4) * matrix.strides[2]
    if matrix.DEPTH_MAJOR:
        packed = ()
        for index in tl.static_range(4):
            # These stay in cache, since other loads take the rest of each line.
            packed += (tl.load(first + index * matrix.strides[2]).to(tl.uint32, bitcast=True),)
        return packed
    else:
        return words(matrix, first, 4, 4)


@jit
def _unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Return a piece as one run, with its scale and offset. device.py has the contract."""
    packed = _piece_words(matrix, expert, row, piece)
    scale, offset = scale_and_offset(matrix, expert, row, piece // (matrix.OPTIONS.group // matrix.PIECE))
    if matrix.PAIR_GAP > 0:
        return ((nibble_pairs(matrix, packed, 0, 4), scale, offset - scale * NIBBLE_BIAS),)
    else:
        values = ()
        for index in tl.static_range(4):
            low = codes(fields(matrix, (packed[index],), 0, 15))  # columns 0, 4, 1 and 5
            high = codes(fields(matrix, (packed[index],), 4, 15))  # columns 2, 6, 3 and 7
            values += (low[0], low[2], high[0], high[2], low[1], low[3], high[1], high[3])
        return ((values, scale, offset),)
