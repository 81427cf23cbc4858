"""One matrix tile of either GEMM: some slots of one expert, times some of its weight rows."""

import triton
import triton.language as tl

from ....formats.device import Matrix, first_column, power_of_two, to_operand, together
from .numerics import activate, dot, narrow
from .operands import Rows, Slots, Stage, share_of, to_fp8


@triton.jit
def weight_rows(stage: Stage, column_tile: tl.tensor, lane: tl.tensor) -> tl.tensor:
    # Lanes past the tile's outputs or the table's end repeat a real row, so no load needs a mask.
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
def matrix_scale(matrix: Matrix, expert: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    at = matrix.scale + expert * matrix.scale_strides[0] + row // matrix.SCALE_ROWS * matrix.scale_strides[1]
    if matrix.SCALE_COLUMNS > 0:
        at += column // matrix.SCALE_COLUMNS * matrix.scale_strides[2]
    if at.dtype.element_ty == tl.uint8:
        return power_of_two(tl.load(at))
    else:
        return tl.load(at).to(tl.float32)


@triton.jit
def _unpacked_tile(
    stage: Stage,
    matrix: Matrix,
    expert: tl.tensor,
    column_tile: tl.tensor,
    start: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The values stay in the order that unpacking gives, and the activations are read in that order."""
    ACROSS: tl.constexpr = stage.DEPTH // matrix.PIECE
    lane = tl.arange(0, stage.BLOCK_N * ACROSS)
    piece = start // matrix.PIECE + lane % ACROSS
    if matrix.COLUMNS % stage.DEPTH != 0:
        piece = tl.minimum(piece, (matrix.COLUMNS - 1) // matrix.PIECE)
    runs, values = matrix.UNPACK(matrix, expert, weight_rows(stage, column_tile, lane // ACROSS), piece), ()
    for index in tl.static_range(len(runs)):
        run = runs[index]
        for at in tl.static_range(matrix.RUN):
            if len(run) == 3:
                values += (tl.fma(run[0][at], run[1], run[2]),)
            elif len(run) == 2:
                values += (run[0][at] * run[1],)
            else:
                values += (run[0][at],)
    return to_operand(tl.reshape(together(values), (stage.BLOCK_N, stage.DEPTH)), DTYPE)


@triton.jit
def _product(
    stage: Stage,
    source: Rows,
    matrix: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    split: tl.tensor,
) -> tl.tensor:
    weight_row = weight_rows(stage, column_tile, tl.arange(0, stage.BLOCK_N))
    inputs = source.data + row[:, None] * source.strides[0]
    if source.scale is not None:
        input_scales = source.scale + row * source.scale_stride

    total = tl.zeros((stage.ROWS, stage.BLOCK_N), tl.float32)
    STEPS: tl.constexpr = (matrix.COLUMNS + stage.DEPTH - 1) // stage.DEPTH // stage.SPLITS
    for step in range(STEPS):
        start = (split * STEPS + step) * stage.DEPTH
        column = start + tl.arange(0, stage.DEPTH)
        if matrix.WEAVE > 1:
            within = tl.arange(0, stage.DEPTH)
            piece, run = start // matrix.PIECE + within // matrix.PIECE, within % matrix.PIECE // matrix.RUN
            column = first_column(matrix, piece, run) + within % matrix.RUN
        mask = live[:, None]
        if matrix.COLUMNS % stage.DEPTH != 0:
            mask = mask & (column[None, :] < matrix.COLUMNS)
        a = tl.load(inputs + column[None, :].to(tl.int64) * source.strides[1], mask, 0.0)
        if matrix.LOAD is None:
            b = tl.trans(_unpacked_tile(stage, matrix, expert, column_tile, start, a.dtype))
        else:
            b = tl.trans(matrix.LOAD(matrix, expert, weight_row, start, stage.DEPTH, a.dtype))
        if matrix.SCALE_COLUMNS > 0 or source.SCALE_COLUMNS > 0:
            part = dot(a, b, tl.zeros_like(total))
            if source.SCALE_COLUMNS > 0:
                part *= tl.load(input_scales + start // source.SCALE_COLUMNS).to(tl.float32)[:, None]
            if matrix.SCALE_COLUMNS > 0:
                part *= matrix_scale(matrix, expert, weight_row, start)[None, :]
            total += part
        else:
            total = dot(a, b, total)

    if source.scale is not None and source.SCALE_COLUMNS == 0:
        total *= tl.load(input_scales).to(tl.float32)[:, None]
    if matrix.scale is not None and matrix.SCALE_COLUMNS == 0:
        total *= matrix_scale(matrix, expert, weight_row, 0)[None, :]
    if matrix.GAIN != 1.0:
        total *= matrix.GAIN
    return total


@triton.jit
def _bias(stage: Stage, expert: tl.tensor, weight_row: tl.tensor) -> tl.tensor:
    at = stage.bias + expert * stage.bias_strides[0] + weight_row * stage.bias_strides[1]
    return tl.load(at).to(tl.float32)[None, :]


@triton.jit
def finish_first(
    stage: Stage, slots: Slots, values: tl.tensor, expert: tl.tensor, slot: tl.tensor, weight_row: tl.tensor
) -> tl.tensor:
    if stage.WEIGHTED:
        values *= share_of(slots, slot // slots.TOP_K, slot % slots.TOP_K)[:, None]
    if stage.bias is not None:
        values += _bias(stage, expert, weight_row)
    return activate(values, stage.activation)


@triton.jit
def store_rows(
    values: tl.tensor, stage: Stage, row: tl.tensor, live: tl.tensor, column_tile: tl.tensor
) -> None:
    if stage.target.scale is not None:
        stored = to_fp8(values, stage.target, row, column_tile, live)
    else:
        stored = narrow(values, stage.target.data.dtype.element_ty)
    lane = tl.arange(0, values.shape[1])[None, :]
    column = column_tile * stage.OUTPUTS + lane
    mask = live[:, None] & (lane < stage.OUTPUTS) & (column < stage.target.COLUMNS)
    tl.store(stage.target.data + row[:, None] * stage.target.strides[0] + column, stored, mask)


@triton.jit
def gemm_tile(
    stage: Stage,
    slots: Slots,
    expert: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    split: tl.tensor,
) -> None:
    """`slot` is [ROWS], and must be a real slot number even where `live` is false."""
    token, expert = (slot // slots.TOP_K).to(tl.int64), expert.to(tl.int64)
    values = _product(
        stage,
        stage.source,
        stage.matrix,
        expert,
        token if stage.FIRST else slot.to(tl.int64),
        live,
        column_tile,
        split,
    )
    weight_row = weight_rows(stage, column_tile, tl.arange(0, stage.BLOCK_N))
    if stage.FIRST:
        values = finish_first(stage, slots, values, expert, slot, weight_row)
    else:
        if stage.bias is not None:
            values += tl.where(split == 0, _bias(stage, expert, weight_row), 0.0)
        if stage.WEIGHTED:
            values *= share_of(slots, token, slot % slots.TOP_K)[:, None]
    store_rows(values, stage, slot.to(tl.int64) * stage.SPLITS + split, live, column_tile)
