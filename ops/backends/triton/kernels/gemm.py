"""One tile of either expert GEMM: some slots of one expert, times some of its weight rows."""

import triton
import triton.language as tl

from ....formats.device import Matrix
from .numerics import activate, dot, narrow
from .operands import Rows, Slots, Stage, to_fp8


@triton.jit
def _weight_rows(stage: Stage, column_tile: tl.tensor) -> tl.tensor:
    # Lanes past the tile's outputs or the table's end repeat a real row, so no load needs a mask.
    lane = tl.arange(0, stage.BLOCK_N)
    output = column_tile * stage.OUTPUTS + lane // stage.PARTS % stage.OUTPUTS
    if stage.target.COLUMNS % stage.OUTPUTS != 0:
        output = tl.minimum(output, stage.target.COLUMNS - 1)
    if stage.PARTS == 1:
        return output
    elif stage.activation.interleaved:
        return output * 2 + lane % 2
    else:
        return output + lane % 2 * stage.target.COLUMNS


@triton.jit
def _scale(scales: tl.tensor, start: tl.tensor, SCALE_COLUMNS: tl.constexpr, stride: int) -> tl.tensor:
    if SCALE_COLUMNS > 0:
        scales += start // SCALE_COLUMNS * stride
    return tl.load(scales).to(tl.float32)


@triton.jit
def _product(
    stage: Stage,
    source: Rows,
    matrix: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    weight_row: tl.tensor,
) -> tl.tensor:
    depth = tl.arange(0, stage.DEPTH)
    inputs = source.data + row[:, None] * source.strides[0]
    weights = matrix.data + expert * matrix.strides[0] + weight_row.to(tl.int64) * matrix.strides[1]
    if matrix.scale is not None:
        weight_scales = matrix.scale + expert * matrix.scale_strides[0]
        weight_scales += weight_row // matrix.SCALE_ROWS * matrix.scale_strides[1]
    if source.scale is not None:
        input_scales = source.scale + row * source.scale_stride

    total = tl.zeros((stage.ROWS, stage.BLOCK_N), tl.float32)
    for start in range(0, matrix.COLUMNS, stage.DEPTH):
        column = (start + depth)[None, :]
        mask = live[:, None]
        if matrix.COLUMNS % stage.DEPTH != 0:
            mask = mask & (column < matrix.COLUMNS)
        a = tl.load(inputs + column.to(tl.int64) * source.strides[1], mask, 0.0)
        b = tl.trans(matrix.LOAD(matrix, weights, start, stage.DEPTH, a.dtype))
        if matrix.SCALE_COLUMNS > 0 or source.SCALE_COLUMNS > 0:
            step = dot(a, b, tl.zeros_like(total))
            if source.SCALE_COLUMNS > 0:
                step *= _scale(input_scales, start, source.SCALE_COLUMNS, 1)[:, None]
            if matrix.SCALE_COLUMNS > 0:
                step *= _scale(weight_scales, start, matrix.SCALE_COLUMNS, matrix.scale_strides[2])[None, :]
            total += step
        else:
            total = dot(a, b, total)

    if source.scale is not None and source.SCALE_COLUMNS == 0:
        total *= tl.load(input_scales).to(tl.float32)[:, None]
    if matrix.scale is not None and matrix.SCALE_COLUMNS == 0:
        total *= tl.load(weight_scales).to(tl.float32)[None, :]
    if matrix.GAIN != 1.0:
        total *= matrix.GAIN
    return total


@triton.jit
def _store(
    values: tl.tensor,
    target: Rows,
    slot: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    OUTPUTS: tl.constexpr,
    STORE: tl.constexpr,
) -> None:
    if target.scale is not None:
        stored = to_fp8(values, target, slot, column_tile, live)
    else:
        stored = narrow(values, target.data.dtype.element_ty)
    lane = tl.arange(0, values.shape[1])[None, :]
    column = column_tile * OUTPUTS + lane
    mask = live[:, None] & (lane < OUTPUTS) & (column < target.COLUMNS)
    tl.store(target.data + slot[:, None] * target.strides[0] + column, stored, mask, cache_modifier=STORE)


@triton.jit
def gemm_tile(
    stage: Stage,
    slots: Slots,
    expert: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    STORE: tl.constexpr,
) -> None:
    """`slot` is [ROWS], and must be a real slot number even where `live` is false."""
    token, choice = (slot // slots.TOP_K).to(tl.int64), slot % slots.TOP_K
    expert, slot = expert.to(tl.int64), slot.to(tl.int64)
    weight_row = _weight_rows(stage, column_tile)
    values = _product(
        stage, stage.source, stage.matrix, expert, token if stage.FIRST else slot, live, weight_row
    )

    if stage.WEIGHTED:
        share = tl.load(slots.weights + token * slots.weight_strides[0] + choice * slots.weight_strides[1])
        share = share.to(tl.float32)[:, None]
    if stage.WEIGHTED and stage.FIRST:
        values *= share
    if stage.bias is not None:
        bias = tl.load(stage.bias + expert * stage.bias_strides[0] + weight_row * stage.bias_strides[1])
        values += bias.to(tl.float32)[None, :]
    if stage.WEIGHTED and not stage.FIRST:
        values *= share
    if stage.FIRST:
        values = activate(values, stage.activation)

    _store(values, stage.target, slot, live, column_tile, stage.OUTPUTS, STORE)
