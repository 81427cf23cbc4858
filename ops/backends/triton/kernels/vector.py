"""One token at a time, with no matrix instruction and no schedule.

A program has a group of lanes for every few weight rows. A group's lanes take neighbouring pieces of the
row, so their loads join, and in the second GEMM they run on through all of the token's experts.
"""

import triton
import triton.language as tl

from ....formats.device import Matrix, apart, first_column, together
from .gemm import finish_first, matrix_scale, store_rows, weight_rows
from .operands import Rows, Slots, Stage, share_of, table_row


@triton.jit
def _inputs(source: Rows, matrix: Matrix, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """The activations that a piece's codes multiply, in the codes' order."""
    WIDE: tl.constexpr = min(matrix.RUN, 128 // source.data.dtype.element_ty.primitive_bitwidth)
    values = ()
    for run in tl.static_range(matrix.PIECE // matrix.RUN):
        for first in tl.static_range(0, matrix.RUN, WIDE):
            start, within = first_column(matrix, piece, run) + first, tl.arange(0, WIDE)[None, :]
            at = source.data + row * source.strides[0] + start.to(tl.int64) * source.strides[1]
            at = at[:, None] + within.to(tl.int64) * source.strides[1]
            if matrix.COLUMNS % matrix.PIECE == 0:
                values += apart(tl.load(at).to(tl.float32))
            else:
                values += apart(tl.load(at, start[:, None] + within < matrix.COLUMNS, 0.0).to(tl.float32))
    return values


@triton.jit
def _dot(runs: tl.tuple, inputs: tl.tuple, RUN: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    PARTS: tl.constexpr = 2 if PAIRED else 1  # of a run, which take turns
    for index in tl.static_range(len(runs)):
        run = runs[index]
        product, plain = run[0][0] * inputs[index * RUN], inputs[index * RUN]
        for at in tl.static_range(1, RUN):
            product = tl.fma(
                run[0][at // PARTS + at % PARTS * RUN // PARTS],
                inputs[index * RUN + at // PARTS + at % PARTS * RUN // PARTS],
                product,
            )
            if len(run) > 2:
                plain += inputs[index * RUN + at]  # the compiler shares this sum between the rows
        if len(run) > 1:
            product *= run[1]
        if len(run) > 2:
            product = tl.fma(plain, run[2], product)
        if index == 0:
            total = product
        else:
            total += product
    return total


@triton.jit
def _step(
    stage: Stage,
    totals: tl.tuple,
    rows: tl.tuple,
    expert: tl.tensor,
    source_row: tl.tensor,
    piece: tl.tensor,
    share: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    inputs, sums = _inputs(stage.source, stage.matrix, source_row, piece), ()
    for index in tl.static_range(len(rows)):
        runs = stage.matrix.UNPACK(stage.matrix, expert, rows[index], piece)
        product = _dot(runs, inputs, stage.matrix.RUN, stage.matrix.PAIRED)
        if stage.matrix.scale is not None and (stage.matrix.SCALE_COLUMNS > 0 or not stage.FIRST):
            product *= matrix_scale(stage.matrix, expert, rows[index], piece * stage.matrix.PIECE)
        sums += (tl.where(live, tl.fma(product, share, totals[index]), totals[index]),)
    return sums


@triton.jit
def _start(stage: Stage) -> tl.tuple:
    """Each lane's place among its group's pieces, its weight rows, and a zero for each."""
    ACROSS: tl.constexpr = stage.BLOCK_K // stage.matrix.PIECE
    EACH: tl.constexpr = stage.BLOCK_N * ACROSS // stage.LANES
    lane, rows, totals = tl.arange(0, stage.LANES), (), ()
    for index in tl.static_range(EACH):
        rows += (weight_rows(stage, tl.program_id(0), lane // ACROSS * EACH + index),)
        totals += (tl.zeros((stage.LANES,), tl.float32),)
    return lane % ACROSS, rows, totals


@triton.jit
def _summed(stage: Stage, totals: tl.tuple) -> tl.tensor:
    GROUPS: tl.constexpr = stage.BLOCK_N // len(totals)
    sums = ()
    for index in tl.static_range(len(totals)):
        sums += (tl.sum(tl.reshape(totals[index], (GROUPS, stage.LANES // GROUPS)), 1),)
    return tl.reshape(together(sums), (1, stage.BLOCK_N)) * stage.matrix.GAIN


# With `steps` unknown, the compiler keeps one copy of the loop's body, and few registers.
@triton.jit(do_not_specialize=["steps"])
def vector_up(stage: Stage, slots: Slots, steps: int) -> None:
    """The grid is (column tiles, slots)."""
    slot = tl.program_id(1)
    PIECES: tl.constexpr = (stage.matrix.COLUMNS + stage.matrix.PIECE - 1) // stage.matrix.PIECE
    ACROSS: tl.constexpr = stage.BLOCK_K // stage.matrix.PIECE
    token = (slot // slots.TOP_K).to(tl.int64)
    expert = table_row(slots, token, slot % slots.TOP_K).to(tl.int64)
    if expert >= 0:
        place, rows, totals = _start(stage)
        for step in range(steps):
            piece = place + step * ACROSS
            if PIECES % ACROSS == 0:
                totals = _step(stage, totals, rows, expert, token, piece, 1.0, True)
            else:
                totals = _step(
                    stage, totals, rows, expert, token, tl.minimum(piece, PIECES - 1), 1.0, piece < PIECES
                )
        values = _summed(stage, totals)
        row = weight_rows(stage, tl.program_id(0), tl.arange(0, stage.BLOCK_N))
        if stage.matrix.scale is not None and stage.matrix.SCALE_COLUMNS == 0:
            values *= matrix_scale(stage.matrix, expert, row, 0)[None, :]
        own = slot.to(tl.int64) + tl.zeros((1,), tl.int64)
        values = finish_first(stage, slots, values, expert, own, row)
        store_rows(values, stage, own, own >= 0, tl.program_id(0))


@triton.jit
def _weight(stage: Stage, slots: Slots, token: tl.tensor, choice: tl.tensor) -> tl.tensor:
    if stage.WEIGHTED:
        return share_of(slots, token, choice)
    else:
        return 1.0


@triton.jit(do_not_specialize=["steps"])
def vector_down(stage: Stage, slots: Slots, steps: int) -> None:
    """The grid is (column tiles, tokens)."""
    token = tl.program_id(1).to(tl.int64)
    PIECES: tl.constexpr = (stage.matrix.COLUMNS + stage.matrix.PIECE - 1) // stage.matrix.PIECE
    ACROSS: tl.constexpr = stage.BLOCK_K // stage.matrix.PIECE
    place, rows, totals = _start(stage)
    for step in range(steps):
        if PIECES % ACROSS == 0:
            choice = step // (PIECES // ACROSS)
            expert = table_row(slots, token, choice).to(tl.int64)
            if expert >= 0:
                piece, share = place + step * ACROSS - choice * PIECES, _weight(stage, slots, token, choice)
                totals = _step(stage, totals, rows, expert, token * slots.TOP_K + choice, piece, share, True)
        else:
            # A step spans experts. An idle lane reads the table's first piece, and drops its product.
            item = place + step * ACROSS
            expert = table_row(slots, token, item // PIECES)
            live, choice = expert >= 0, tl.minimum(item // PIECES, slots.TOP_K - 1)
            expert, piece = tl.maximum(expert, 0).to(tl.int64), tl.where(live, item % PIECES, 0)
            share = _weight(stage, slots, token, choice)
            totals = _step(stage, totals, rows, expert, token * slots.TOP_K + choice, piece, share, live)
    values = _summed(stage, totals)

    if stage.bias is not None:
        row = weight_rows(stage, tl.program_id(0), tl.arange(0, stage.BLOCK_N))
        for each in range(slots.TOP_K):
            owner = table_row(slots, token, each).to(tl.int64)
            if owner >= 0:
                bias = tl.load(stage.bias + owner * stage.bias_strides[0] + row * stage.bias_strides[1])
                values += bias.to(tl.float32)[None, :] * _weight(stage, slots, token, each)
    own = token + tl.zeros((1,), tl.int64)
    store_rows(values, stage, own, own >= 0, tl.program_id(0))
