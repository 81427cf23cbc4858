"""Describe a weight's tensors to the kernels, as the `Matrix` of device.py."""

from __future__ import annotations

import torch

from .base import Weight
from .device import DeviceFunction, Matrix, SideTable, Target, as_constants, constexpr


def as_matrix(
    weight: Weight,
    target: Target,
    unpack: DeviceFunction,
    options: tuple[object, ...] = (),
    *,
    data: torch.Tensor | None = None,
    sides: tuple[torch.Tensor, ...] = (),
    load: DeviceFunction | None = None,
    dot: DeviceFunction | None = None,
    run: int = 0,
    weave: int = 1,
    paired: bool = False,
    scale: torch.Tensor | None = None,
    scale_block: tuple[int, int] = (1, 0),
    gain: float = 1.0,
) -> Matrix:
    """Build a table's `Matrix`. Each keyword fills the field of the same name.

    By default `data` is `weight.data`, and a run is a whole piece.
    """
    if data is None:
        data = weight.data
    piece = weight.format.piece
    return Matrix(
        **_side_table(data)._asdict(),
        sides=tuple(map(_side_table, sides)),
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
        scale_strides=() if scale is None else _side_table(scale).strides,
        SCALE_ROWS=constexpr(scale_block[0]),
        SCALE_COLUMNS=constexpr(scale_block[1]),
        GAIN=constexpr(gain),
    )


def _side_table(tensor: torch.Tensor) -> SideTable:
    """Describe a tensor to the kernels.

    As constants, its strides show the compiler any alignment, not only multiples of 16.
    """
    span = sum(size * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
    is_large = span * tensor.element_size() >= 1 << 31
    return SideTable(tensor, tuple(map(constexpr, tensor.stride())), constexpr(is_large))
