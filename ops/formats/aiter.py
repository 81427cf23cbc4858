"""Tables as AITER shuffles them: tiles of 16 rows by 16 bytes, each contiguous. Scales are not shuffled."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .base import FORMATS, Draw, ExpertIndex, Format, Size, Weight
from .dense import DenseWeight
from .device import Matrix, Target, tl
from .fp8 import Fp8Weight

TILE_ROWS = 16
TILE_BYTES = 16


def shuffled_name(plain: str) -> str:
    """Return the name of a plain format's shuffled variant."""
    return f"aiter_{plain}"


def _variants(kind: type[Weight], *plain: str) -> list[Format]:
    """Make the shuffled variant of each of some plain formats."""
    return [replace(FORMATS[name], name=shuffled_name(name), kind=kind, shuffled=True) for name in plain]


def _check_layout(data: Tensor) -> None:
    _, rows, columns = data.shape
    is_contiguous = data.stride()[1:] == (columns, 1)
    if rows % TILE_ROWS or columns % 32 or not is_contiguous:
        raise ValueError(
            f"a shuffled table has shape {list(data.shape)} and strides {list(data.stride())}; AITER's are "
            f"contiguous, with rows in {TILE_ROWS}s and columns in 32s"
        )


def _unshuffled(data: Tensor) -> Tensor:
    """Copy shuffled matrices, `[..., N, K]`, into the usual order."""
    bands = data.shape[-2] // TILE_ROWS
    tile_columns = TILE_BYTES // data.element_size()
    tiles = data.reshape(*data.shape[:-2], bands, -1, TILE_ROWS, tile_columns)
    return tiles.transpose(-2, -3).reshape(data.shape)


def _with_shuffle(matrix: Matrix) -> Matrix:
    """Tell the kernels that this matrix is stored in AITER's order."""
    return matrix._replace(SHUFFLE=tl.constexpr(TILE_BYTES // matrix.data.element_size()))


@dataclass(frozen=True, eq=False)
class ShuffledWeight(DenseWeight):
    """This is a bf16 or fp16 table in AITER's order."""

    def __post_init__(self) -> None:
        _check_layout(self.data)

    @classmethod
    def formats(cls) -> list[Format]:
        return _variants(cls, "bf16", "fp16")

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:  # type: ignore[override]
        return cls(super().sample(FORMATS[format.plain_name], size, draw, fp8))

    @property
    def format(self) -> Format:
        return FORMATS[shuffled_name(super().format.name)]

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> Tensor:
        return _unshuffled(self.data[experts]).to(dtype)

    def matrix(self, target: Target) -> Matrix:
        return _with_shuffle(super().matrix(target))


@dataclass(frozen=True, eq=False)
class ShuffledFp8Weight(Fp8Weight):
    """This is an FP8 table in AITER's order."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_layout(self.data)

    @classmethod
    def formats(cls) -> list[Format]:
        return _variants(cls, "fp8", "fp8_block128")

    @property
    def format(self) -> Format:
        return FORMATS[shuffled_name(super().format.name)]

    def codes(self, experts: ExpertIndex) -> Tensor:
        return _unshuffled(self.data[experts])

    def matrix(self, target: Target) -> Matrix:
        return _with_shuffle(super().matrix(target))
