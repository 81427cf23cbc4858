"""What the kernels are handed, and the accessors that they share."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats.device import Matrix
from ....spec import Activation
from .numerics import clamp


class Slots(NamedTuple):
    """The router's choice, as the kernels take it. A slot is one of a token's k experts."""

    ids: Any  # [tokens, k]; None for a shared expert, which is every token's one choice
    id_strides: tuple[int, ...]
    weights: Any  # [tokens, k]
    weight_strides: tuple[int, ...]
    expert_map: torch.Tensor | None
    map_stride: int
    TOP_K: tl.constexpr
    CHOICES: tl.constexpr  # TOP_K, rounded up to a power of two
    ID_COUNT: tl.constexpr
    EXPERTS: tl.constexpr
    entries: torch.Tensor | None = None  # where each expert is, if the tables are a pool's


class Rows(NamedTuple):
    """The activations that a GEMM reads or writes.

    FP8 rows have a scale for every SCALE_COLUMNS values, or one if that is 0.
    """

    data: Any  # a tensor, which a kernel sees as a pointer
    strides: tuple[int, ...]
    COLUMNS: tl.constexpr
    scale: torch.Tensor | None = None
    scale_stride: int = 0
    SCALE_COLUMNS: tl.constexpr = tl.constexpr(0)
    STATIC: tl.constexpr = tl.constexpr(False)
    FP8_MAX: tl.constexpr = tl.constexpr(0.0)


class Stage(NamedTuple):
    """One GEMM. The first applies the activation and reads a row per token; the second, a row per slot."""

    source: Any  # Rows
    matrix: Matrix
    bias: torch.Tensor | None
    bias_strides: tuple[int, ...]
    target: Any  # Rows
    activation: Activation
    FIRST: tl.constexpr
    WEIGHTED: tl.constexpr
    BLOCK_M: tl.constexpr  # slots in a tile
    BLOCK_N: tl.constexpr  # weight rows in a tile, as the matrix instruction needs them
    BLOCK_K: tl.constexpr
    OUTPUTS: tl.constexpr  # columns of `target` that a tile yields
    PARTS: tl.constexpr  # weight rows for each output: 2 when gated
    SPLIT_K: tl.constexpr
    LANES: tl.constexpr
    NO_PINGPONG: tl.constexpr
    SCALE: tl.constexpr = tl.constexpr(1.0)  # multiplies the second GEMM's result


@triton.jit
def local_expert(slots: Slots, token: tl.tensor, choice: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return a slot's row in the weight tables, or -1 if it is idle or past the end."""
    at = slots.ids + token.to(tl.int64) * slots.id_strides[0] + choice * slots.id_strides[1]
    return to_local(slots, tl.load(at, (token < tokens) & (choice < slots.TOP_K), -1))


@triton.jit
def to_local(slots: Slots, expert: tl.tensor) -> tl.tensor:
    if slots.expert_map is not None:
        known = (expert >= 0) & (expert < slots.ID_COUNT)
        expert = tl.load(slots.expert_map + expert * slots.map_stride, known, -1)
    return tl.where((expert >= 0) & (expert < slots.EXPERTS), expert, -1).to(tl.int32)


@triton.jit
def place_of(slots: Slots, expert: tl.tensor) -> tl.tensor:
    if slots.entries is not None:
        expert = tl.load(slots.entries + expert, expert >= 0, -1)
    return expert


@triton.jit
def table_row(slots: Slots, token: tl.tensor, choice: tl.tensor) -> tl.tensor:
    """Return where a slot's expert lies in the tables, or -1 if it is idle."""
    if slots.ids is None:
        return tl.where(choice == 0, 0, -1)
    else:
        return place_of(slots, local_expert(slots, token, choice, token + 1))


@triton.jit
def to_fp8(values: tl.tensor, target: Rows, row: tl.tensor, group: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Quantise one scale group of some rows, and store its scales."""
    if target.STATIC:
        values = values * (1.0 / tl.load(target.scale).to(tl.float32))
    else:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / target.FP8_MAX
        tl.store(target.scale + row * target.scale_stride + group, scale, live)
        values = values * (1.0 / scale)[:, None]
    return clamp(values, -target.FP8_MAX, target.FP8_MAX).to(target.data.dtype.element_ty)


@triton.jit
def share_of(slots: Slots, token: tl.tensor, choice: tl.tensor) -> tl.tensor:
    at = slots.weights + token.to(tl.int64) * slots.weight_strides[0] + choice * slots.weight_strides[1]
    return tl.load(at).to(tl.float32)
