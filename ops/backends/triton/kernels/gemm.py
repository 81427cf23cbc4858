"""One matrix tile of either GEMM: some slots of one expert, times some of its weight rows.

`a` is a step's activations, [BLOCK_M, BLOCK_K], and `b` its weights, [BLOCK_K, BLOCK_N]. `column_tile` says
which of the output's columns the tile yields.
"""

import triton
import triton.language as tl

from ....formats.device import Matrix
from ....formats.loads import e8m0_value, first_column, join_columns, to_operand, truncate_to_bf16
from .numerics import activate, dot, narrow
from .operands import Rows, Slots, Stage, share_of, to_fp8

# Truncating a value times this is as unbiased as rounding it to bf16, and the factor folds into its scale.
BEFORE_TRUNCATING = tl.constexpr(1 + 0.72 / 256)
UNROLLED_STEPS = tl.constexpr(2)  # the compiler may always unroll a loop that is this short


@triton.jit
def weight_rows(stage: Stage, column_tile: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Return the weight row that each lane of a tile reads. In a gated tile, gate and up lanes alternate."""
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
    """Load the scale of the block that holds a weight, as fp32."""
    at = matrix.scale + expert * matrix.scale_strides[0] + row // matrix.SCALE_ROWS * matrix.scale_strides[1]
    if matrix.SCALE_COLUMNS > 0:
        at += column // matrix.SCALE_COLUMNS * matrix.scale_strides[2]
    if at.dtype.element_ty == tl.uint8:
        return e8m0_value(tl.load(at))
    else:
        return tl.load(at).to(tl.float32)


@triton.jit
def _scaled_values(matrix: Matrix, runs: tl.tuple, FACTOR: tl.constexpr) -> tl.tuple:
    """Apply each run's scale and offset to its codes, with both multiplied by FACTOR."""
    values = ()
    for index in tl.static_range(len(runs)):
        run = runs[index]  # the codes, then perhaps a scale, then perhaps an offset
        for at in tl.static_range(matrix.RUN):
            if len(run) == 3:
                values += (tl.fma(run[0][at], run[1] * FACTOR, run[2] * FACTOR),)
            elif len(run) == 2:
                values += (run[0][at] * (run[1] * FACTOR),)
            else:
                values += (run[0][at],)
    return values


@triton.jit
def _unpacked_tile(
    stage: Stage,
    matrix: Matrix,
    expert: tl.tensor,
    column_tile: tl.tensor,
    start: tl.tensor,
    DTYPE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Unpack one step's weights, [BLOCK_N, BLOCK_K], by giving each lane a piece of a row.

    The values stay in the order that unpacking gives, and the activations are read in that order.
    """
    PIECES: tl.constexpr = stage.BLOCK_K // matrix.PIECE  # of each row
    lane = tl.arange(0, stage.BLOCK_N * PIECES)
    if matrix.DEPTH_MAJOR:  # neighbouring lanes take neighbouring rows, so that their loads coalesce
        row = tl.max_contiguous(lane % stage.BLOCK_N, 1)
        piece = start // matrix.PIECE + lane // stage.BLOCK_N
    else:
        row = lane // PIECES
        piece = start // matrix.PIECE + lane % PIECES
    if MASKED:
        piece = tl.minimum(piece, (matrix.COLUMNS - 1) // matrix.PIECE)
    # Without this hint, Triton gives a lane its neighbour's scales too, and then exchanges every value
    # through shared memory.
    piece = tl.max_contiguous(piece, 1)
    runs = matrix.UNPACK(matrix, expert, weight_rows(stage, column_tile, row), piece)
    HAS_SCALES: tl.constexpr = len(runs[0]) > 1
    TRUNCATES: tl.constexpr = tl.bfloat16 == DTYPE and HAS_SCALES
    tile = join_columns(_scaled_values(matrix, runs, BEFORE_TRUNCATING if TRUNCATES else 1.0))
    if matrix.DEPTH_MAJOR:
        tile = tl.permute(tl.reshape(tile, (PIECES, stage.BLOCK_N, matrix.PIECE)), (1, 0, 2))
    tile = tl.reshape(tile, (stage.BLOCK_N, stage.BLOCK_K))
    if TRUNCATES:
        return truncate_to_bf16(tile)
    else:
        return to_operand(tile, DTYPE)


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `total + a @ b`. If `total` is [waves, M, N], each wave takes a part of the depth."""
    if len(total.shape) == 2:
        return dot(a, b, total)
    else:
        WAVES: tl.constexpr = total.shape[0]
        a = tl.permute(tl.reshape(a, (a.shape[0], WAVES, a.shape[1] // WAVES)), (1, 0, 2))
        b = tl.reshape(b, (WAVES, b.shape[0] // WAVES, b.shape[1]))
        return dot(a, b, total)


@triton.jit
def _block_scales(
    stage: Stage,
    matrix: Matrix,
    expert: tl.tensor,
    column_tile: tl.tensor,
    start: tl.tensor,
    input_scales: tl.tensor,
) -> tl.tensor:
    """Return what one step's product is multiplied by: `input_scales`, [M, 1], times the weights' scales."""
    lane = tl.arange(0, stage.BLOCK_N)
    # Stacked gate and up rows lie in two halves of the table, so the tile reads two spans of rows.
    STACKED: tl.constexpr = stage.PARTS == 2 and not stage.activation.interleaved
    SPAN: tl.constexpr = stage.OUTPUTS if STACKED else stage.OUTPUTS * stage.PARTS
    if STACKED and stage.target.COLUMNS % min(SPAN, matrix.SCALE_ROWS) != 0:
        # The up span straddles scale blocks, so each lane loads its own scale.
        weight_row = weight_rows(stage, column_tile, lane)
        return input_scales * matrix_scale(matrix, expert, weight_row, start)[None, :]
    else:
        # It takes only one scalar load for each scale block of each span.
        HALVES: tl.constexpr = 2 if STACKED else 1
        LAST_ROW: tl.constexpr = stage.target.COLUMNS * stage.PARTS // HALVES - 1
        BLOCKS: tl.constexpr = HALVES * max(1, SPAN // matrix.SCALE_ROWS)
        for index in tl.static_range(BLOCKS):
            row = tl.minimum(column_tile * SPAN + index // HALVES * matrix.SCALE_ROWS, LAST_ROW)
            row += index % HALVES * stage.target.COLUMNS
            of_block = input_scales * matrix_scale(matrix, expert, row, start)
            if index == 0:
                scales = of_block
            else:
                block = lane // HALVES // matrix.SCALE_ROWS * HALVES + lane % HALVES
                scales = tl.where(block[None, :] == index, of_block, scales)
        return scales


@triton.jit
def _load_activations(
    stage: Stage, source: Rows, matrix: Matrix, row: tl.tensor, start: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """Load one step's activations, with their columns in the order in which the weights are unpacked."""
    within = tl.arange(0, stage.BLOCK_K)
    column = start + within
    if matrix.WEAVE > 1:
        piece = start // matrix.PIECE + within // matrix.PIECE
        run = within % matrix.PIECE // matrix.RUN
        column = first_column(matrix, piece, run) + within % matrix.RUN
        column = tl.max_contiguous(tl.multiple_of(column, matrix.RUN), matrix.RUN)
    at = source.data + row[:, None] * source.strides[0] + column[None, :].to(tl.int64) * source.strides[1]
    if MASKED:
        return tl.load(at, column[None, :] < matrix.COLUMNS, 0.0)
    elif stage.NO_PINGPONG and matrix.LOAD is not None and matrix.SCALE_COLUMNS == 0:
        # The mask is always true. It is there because Triton's ping-pong pass skips a loop that has one.
        return tl.load(at, start < matrix.COLUMNS, 0.0)
    else:
        return tl.load(at)


@triton.jit
def _step(
    stage: Stage,
    source: Rows,
    matrix: Matrix,
    total: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column_tile: tl.tensor,
    start: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Add the product of BLOCK_K columns, from `start` on, to `total`. MASKED steps pass the row's end."""
    a = _load_activations(stage, source, matrix, row, start, MASKED)
    weight_row = weight_rows(stage, column_tile, tl.arange(0, stage.BLOCK_N))
    if matrix.DOT is not None and len(total.shape) == 2:
        return matrix.DOT(matrix, a, total, expert, weight_row, start, MASKED)
    else:
        if matrix.LOAD is None:
            b = tl.trans(_unpacked_tile(stage, matrix, expert, column_tile, start, a.dtype, MASKED))
        else:
            b = matrix.LOAD(matrix, expert, weight_row, start, stage.BLOCK_K, a.dtype, MASKED)
        if matrix.SCALE_COLUMNS == 0:
            return _add_product(a, b, total)
        else:  # the scales change along the row, so each step's product is scaled on its own
            input_scales = tl.full((stage.BLOCK_M, 1), 1.0, tl.float32)
            if source.SCALE_COLUMNS > 0:
                scale_at = source.scale + row * source.scale_stride + start // source.SCALE_COLUMNS
                input_scales = tl.load(scale_at)[:, None]
            scales = _block_scales(stage, matrix, expert, column_tile, start, input_scales)
            return total + _add_product(a, b, tl.zeros_like(total)) * scales


@triton.jit
def _product(
    stage: Stage,
    source: Rows,
    matrix: Matrix,
    expert: tl.tensor,
    row: tl.tensor,
    column_tile: tl.tensor,
    split: tl.tensor,
) -> tl.tensor:
    """Multiply the activations of `row` by the tile's weights, and return scaled fp32 [BLOCK_M, BLOCK_N].

    In the second GEMM, programs may share the depth, and `split` says which part this one takes.
    """
    if stage.FIRST and stage.SPLIT_K > 1:
        # The activation needs whole sums, so here it is one program's waves that share the depth.
        total = tl.zeros((stage.SPLIT_K, stage.BLOCK_M, stage.BLOCK_N), tl.float32)
    else:
        total = tl.zeros((stage.BLOCK_M, stage.BLOCK_N), tl.float32)
    PROGRAMS: tl.constexpr = 1 if stage.FIRST else stage.SPLIT_K
    STEPS: tl.constexpr = matrix.COLUMNS // stage.BLOCK_K // PROGRAMS
    # With a stride that it knows, the compiler unrolls a small tile's loop in part, and holds more registers.
    SMALL: tl.constexpr = stage.BLOCK_M * stage.BLOCK_N < 128 * stage.LANES or source.scale is not None
    HIDES_STRIDE: tl.constexpr = SMALL and STEPS > UNROLLED_STEPS
    stride = (1 + matrix.zero) if HIDES_STRIDE else 1
    for step in range(0, STEPS, stride):
        start = (split * STEPS + step) * stage.BLOCK_K
        total = _step(stage, source, matrix, total, expert, row, column_tile, start, False)
    if matrix.COLUMNS % stage.BLOCK_K != 0:
        last = tl.full((), STEPS * stage.BLOCK_K, tl.int32)
        total = _step(stage, source, matrix, total, expert, row, column_tile, last, True)
    if len(total.shape) == 3:
        total = tl.sum(total, 0)

    # Scales that hold for a whole row are applied once, after the loop.
    if source.scale is not None and source.SCALE_COLUMNS == 0:
        total *= tl.load(source.scale + row * source.scale_stride).to(tl.float32)[:, None]
    if matrix.scale is not None and matrix.SCALE_COLUMNS == 0:
        weight_row = weight_rows(stage, column_tile, tl.arange(0, stage.BLOCK_N))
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
    """Finish the first GEMM's sums: apply any routing weight and bias, then the activation."""
    if stage.WEIGHTED:
        values *= share_of(slots, slot // slots.TOP_K, slot % slots.TOP_K)[:, None]
    if stage.bias is not None:
        values += _bias(stage, expert, weight_row)
    return activate(values, stage.activation)


@triton.jit
def store_rows(
    values: tl.tensor, stage: Stage, row: tl.tensor, live: tl.tensor, column_tile: tl.tensor
) -> None:
    """Store a tile's results in the `live` rows of the stage's target, quantised if that is FP8."""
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
    """Compute one tile of either GEMM, and store it.

    `slot` is [BLOCK_M], and names one of the expert's slots even where `live` is false.
    """
    token = (slot // slots.TOP_K).to(tl.int64)
    expert = expert.to(tl.int64)
    row = slot.to(tl.int64)
    source_row = token if stage.FIRST else row
    values = _product(stage, stage.source, stage.matrix, expert, source_row, column_tile, split)
    weight_row = weight_rows(stage, column_tile, tl.arange(0, stage.BLOCK_N))
    if stage.FIRST:
        values = finish_first(stage, slots, values, expert, slot, weight_row)
    else:
        if stage.bias is not None:  # only one of the depth's parts may add it
            values += tl.where(split == 0, _bias(stage, expert, weight_row), 0.0)
        if stage.WEIGHTED:
            values *= share_of(slots, token, slot % slots.TOP_K)[:, None]
        if stage.SCALE != 1.0:
            values *= stage.SCALE
        row = row * stage.SPLIT_K + split
    store_rows(values, stage, row, live, column_tile)
