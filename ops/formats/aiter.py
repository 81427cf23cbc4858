"""Tables as AITER shuffles them: tiles of 16 rows by 16 bytes, each contiguous. Scales are not shuffled."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .base import FORMATS, Draw, ExpertIndex, Format, Size, Weight
from .dense import DenseWeight
from .device import Matrix, Target, tl
from .fp8 import Fp8Weight

TILE_ROWS, TILE_BYTES = 16, 16


def shuffled_name(plain: str) -> str:
    return f"aiter_{plain}"


def _variants(kind: type[Weight], *plain: str) -> list[Format]:
    return [replace(FORMATS[name], name=shuffled_name(name), kind=kind, shuffled=True) for name in plain]


def _check(data: Tensor) -> None:
    if data.shape[1] % TILE_ROWS or data.shape[2] % 32 or data.stride()[1:] != (data.shape[2], 1):
        raise ValueError(
            f"a shuffled table has shape {list(data.shape)} and strides {list(data.stride())}; AITER's are "
            f"contiguous, with rows in {TILE_ROWS}s and columns in 32s"
        )


def _in_order(data: Tensor) -> Tensor:
    rows, run = data.shape[-2], TILE_BYTES // data.element_size()
    return (
        data.reshape(*data.shape[:-2], rows // TILE_ROWS, -1, TILE_ROWS, run)
        .transpose(-2, -3)
        .reshape(data.shape)
    )


def _shuffled(matrix: Matrix) -> Matrix:
    return matrix._replace(SHUFFLE=tl.constexpr(TILE_BYTES // matrix.data.element_size()))


@dataclass(frozen=True, eq=False)
class ShuffledWeight(DenseWeight):
    def __post_init__(self) -> None:
        _check(self.data)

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
        return _in_order(self.data[experts]).to(dtype)

    def matrix(self, target: Target) -> Matrix:
        return _shuffled(super().matrix(target))


@dataclass(frozen=True, eq=False)
class ShuffledFp8Weight(Fp8Weight):
    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self.data)

    @classmethod
    def formats(cls) -> list[Format]:
        return _variants(cls, "fp8", "fp8_block128")

    @property
    def format(self) -> Format:
        return FORMATS[shuffled_name(super().format.name)]

    def codes(self, experts: ExpertIndex) -> Tensor:
        return _in_order(self.data[experts])

    def matrix(self, target: Target) -> Matrix:
        return _shuffled(super().matrix(target))
