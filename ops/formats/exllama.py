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
LEAST_GROUP = 32  # a lane unpacks this many values under one scale
PLAIN_FORMATS = ("int4", "int4_group32")


def _name(plain: str, depth_major: bool) -> str:
    return f"{plain}_{'rdna3' if depth_major else 'exllama'}"


@dataclass(frozen=True, eq=False)
class ExLlamaWeight(LoadedIntWeight):
    """Integer experts whose `data` is int32 `[E, N, K / 8]`, with either of the last two axes contiguous."""

    def _check_storage(self) -> None:
        check_choice("the dtype of weights in ExLlama's order", self.data.dtype, (torch.int32,))
        check_choice("the bits of weights in ExLlama's order", self.bits, (4,))
        if self.group % LEAST_GROUP or 1 not in self.data.stride()[1:]:
            raise ValueError(
                f"weights in ExLlama's order have groups of {self.group} and strides "
                f"{list(self.data.stride())}; the plugin reads groups in {LEAST_GROUP}s, with contiguous "
                "rows or columns"
            )
        self._check_zero_points()

    @classmethod
    def formats(cls) -> list[Format]:
        return [
            replace(
                FORMATS[plain],
                name=_name(plain, depth_major),
                kind=cls,
                family="exllama",
                depth_major=depth_major,
                block_bytes=4 if depth_major else 16,
                pair_gap=1,
            )
            for plain in PLAIN_FORMATS
            for depth_major in (False, True)
        ]

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:
        plain = IntWeight.sample(FORMATS[format.name.rpartition("_")[0]], size, draw, fp8)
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
        return FORMATS[_name(int_name(self.bits, self.group), depth_major=self.data.stride(2) != 1)]

    def codes(self, experts: ExpertIndex) -> torch.Tensor:
        stored = self.data[experts]
        return torch.stack([(stored >> shift) & 15 for shift in COLUMN_SHIFTS], -1).flatten(-2)

    def matrix(self, target: Target) -> Matrix:
        return self._matrix(target, _unpack)


@jit
def _piece_words(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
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
