"""Plain bf16, fp16 or fp32 tables, of any size and strides."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..checks import DTYPE_NAMES, DTYPES
from .base import FORMATS, Draw, ExpertIndex, Format, Size, Weight
from .device import Matrix, Target, jit, tl
from .loads import split_columns, stored_piece, stored_tile, to_operand
from .matrix import as_matrix


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    """This wraps a plain `[E, N, K]` tensor, so that it has the same interface as other formats."""

    data: torch.Tensor

    @classmethod
    def formats(cls) -> list[Format]:
        return [
            Format(name, cls, "dense", dtype.itemsize, piece=16 // dtype.itemsize)
            for name, dtype in DTYPES.items()
        ]

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> torch.Tensor:
        return draw.table(size, DTYPES[format.name], size[2] ** -0.5)

    @property
    def format(self) -> Format:
        return FORMATS[DTYPE_NAMES[self.data.dtype]]

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        return self.data[experts].to(dtype)

    def trimmed(self, rows: int, columns: int) -> Weight | None:
        if not self.format.is_dense:  # a shuffled table has no such view
            return None
        return DenseWeight(self.data[:, :rows, :columns])

    def matrix(self, target: Target) -> Matrix:
        return as_matrix(self, target, _unpack, load=_load)


@jit
def _unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Return a piece as one run with no scale. device.py has the contract."""
    values = stored_piece(matrix, expert, row, piece).to(tl.float32)
    run = (split_columns(values),)
    return (run,)


@jit
def _load(
    matrix: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Load [BLOCK_K, rows] values as operands of a matrix instruction."""
    return to_operand(stored_tile(matrix, expert, rows, start, BLOCK_K, MASKED), DTYPE)
