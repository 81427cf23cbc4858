"""One token at a time, with no matrix instruction and no schedule.

A program has a group of lanes for every few weight rows. A group's lanes take neighbouring pieces of the
row, so their loads join, and in the second GEMM they run on through all of the token's experts.

Both kernels also take the block's shared expert, as a stage and slots of its own, or as two empty tuples.
"""

import triton
import triton.language as tl

from ....formats.device import Matrix
from ....formats.loads import first_column, join_columns, split_columns
from .gemm import finish_first, matrix_scale, store_rows, weight_rows
from .operands import Rows, Slots, Stage, share_of, table_row
from .packed_dots import as_pairs, dot_of_pairs, sum_of_pairs


@triton.jit
def _inputs(source: Rows, matrix: Matrix, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Load the activations that a piece's codes multiply, in the codes' order."""
    WIDE: tl.constexpr = min(matrix.RUN, 128 // source.data.dtype.element_ty.primitive_bitwidth)
    within = tl.arange(0, WIDE)[None, :]
    values = ()
    for run in tl.static_range(matrix.PIECE // matrix.RUN):
        for first in tl.static_range(0, matrix.RUN, WIDE):
            start = first_column(matrix, piece, run) + first
            at = source.data + row * source.strides[0] + start.to(tl.int64) * source.strides[1]
            at = at[:, None] + within.to(tl.int64) * source.strides[1]
            if matrix.COLUMNS % matrix.PIECE == 0:
                values += split_columns(tl.load(at).to(tl.float32))
            else:
                values += split_columns(
                    tl.load(at, start[:, None] + within < matrix.COLUMNS, 0.0).to(tl.float32)
                )
    return values


@triton.jit
def _dot_of_values(codes: tl.tuple, inputs: tl.tuple, PAIRED: tl.constexpr) -> tl.tensor:
    RUN: tl.constexpr = len(codes)
    PARTS: tl.constexpr = 2 if PAIRED else 1  # of a run, which take turns
    product = codes[0] * inputs[0]
    for at in tl.static_range(1, RUN):
        product = tl.fma(
            codes[at // PARTS + at % PARTS * RUN // PARTS],
            inputs[at // PARTS + at % PARTS * RUN // PARTS],
            product,
        )
    return product


@triton.jit
def _sum_of_values(inputs: tl.tuple) -> tl.tensor:
    total = inputs[0]
    for at in tl.static_range(1, len(inputs)):
        total += inputs[at]
    return total


@triton.jit
def _run_product(matrix: Matrix, run: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    """Multiply one run by its activations. The compiler shares their plain sum between the rows."""
    if matrix.PAIR_GAP > 0:
        product = dot_of_pairs(run[0], inputs)
    else:
        product = _dot_of_values(run[0], inputs, matrix.PAIRED)
    if len(run) > 1:
        product *= run[1]
    if len(run) > 2:
        if matrix.PAIR_GAP > 0:
            product = tl.fma(sum_of_pairs(matrix, inputs), run[2], product)
        else:
            product = tl.fma(_sum_of_values(inputs), run[2], product)
    return product


@triton.jit
def _piece_product(matrix: Matrix, runs: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    EACH: tl.constexpr = len(inputs) // len(runs)
    total = _run_product(matrix, runs[0], inputs[:EACH])
    for index in tl.static_range(1, len(runs)):
        total += _run_product(matrix, runs[index], inputs[index * EACH : (index + 1) * EACH])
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
    """Add one piece of each of a lane's rows to its totals."""
    inputs = _inputs(stage.source, stage.matrix, source_row, piece)
    if stage.matrix.PAIR_GAP > 0:
        inputs, unscale = as_pairs(stage.matrix, inputs)
        share *= unscale
    sums = ()
    for index in tl.static_range(len(rows)):
        runs = stage.matrix.UNPACK(stage.matrix, expert, rows[index], piece)
        product = _piece_product(stage.matrix, runs, inputs)
        if stage.matrix.scale is not None and (stage.matrix.SCALE_COLUMNS > 0 or not stage.FIRST):
            product *= matrix_scale(stage.matrix, expert, rows[index], piece * stage.matrix.PIECE)
        sums += (tl.where(live, tl.fma(product, share, totals[index]), totals[index]),)
    return sums


@triton.jit
def _start(stage: Stage, column_tile: tl.tensor) -> tl.tuple:
    """Return each lane's place among its group's pieces, its weight rows, and a zero for each row."""
    ACROSS: tl.constexpr = stage.BLOCK_K // stage.matrix.PIECE
    GROUPS: tl.constexpr = stage.LANES // ACROSS
    EACH: tl.constexpr = stage.BLOCK_N // GROUPS
    lane = tl.arange(0, stage.LANES)
    if stage.matrix.DEPTH_MAJOR:  # here it is neighbouring rows whose loads join
        group = lane % GROUPS
        place = lane // GROUPS
    else:
        group = lane // ACROSS
        place = lane % ACROSS
    rows = ()
    totals = ()
    for index in tl.static_range(EACH):
        rows += (weight_rows(stage, column_tile, group * EACH + index),)
        totals += (tl.zeros((stage.LANES,), tl.float32),)
    return place, rows, totals


@triton.jit
def _summed(stage: Stage, totals: tl.tuple) -> tl.tensor:
    """Add up each group's lanes, to give [1, BLOCK_N]."""
    GROUPS: tl.constexpr = stage.BLOCK_N // len(totals)
    sums = ()
    for index in tl.static_range(len(totals)):
        if stage.matrix.DEPTH_MAJOR:
            sums += (tl.sum(tl.reshape(totals[index], (stage.LANES // GROUPS, GROUPS)), 0),)
        else:
            sums += (tl.sum(tl.reshape(totals[index], (GROUPS, stage.LANES // GROUPS)), 1),)
    return tl.reshape(join_columns(sums), (1, stage.BLOCK_N)) * stage.matrix.GAIN


@triton.jit
def _up(
    stage: Stage, slots: Slots, token: tl.tensor, choice: tl.tensor, column_tile: tl.tensor, steps: int
) -> None:
    """Compute and store one column tile of one slot's activations."""
    PIECES: tl.constexpr = (stage.matrix.COLUMNS + stage.matrix.PIECE - 1) // stage.matrix.PIECE
    ACROSS: tl.constexpr = stage.BLOCK_K // stage.matrix.PIECE
    expert = table_row(slots, token, choice).to(tl.int64)
    if expert >= 0:
        place, rows, totals = _start(stage, column_tile)
        for step in range(steps):
            piece = place + step * ACROSS
            if PIECES % ACROSS == 0:
                totals = _step(stage, totals, rows, expert, token, piece, 1.0, True)
            else:
                inside = tl.minimum(piece, PIECES - 1)
                totals = _step(stage, totals, rows, expert, token, inside, 1.0, piece < PIECES)
        values = _summed(stage, totals)
        row = weight_rows(stage, column_tile, tl.arange(0, stage.BLOCK_N))
        if stage.matrix.scale is not None and stage.matrix.SCALE_COLUMNS == 0:
            values *= matrix_scale(stage.matrix, expert, row, 0)[None, :]
        slot = token * slots.TOP_K + choice + tl.zeros((1,), tl.int64)
        values = finish_first(stage, slots, values, expert, slot, row)
        store_rows(values, stage, slot, slot >= 0, column_tile)


# With `steps` unknown, the compiler keeps one copy of the loop's body, and few registers.
@triton.jit(do_not_specialize=["steps", "shared_steps"])
def vector_up(
    stage: Stage, slots: Slots, steps: int, shared: Stage, shared_slots: Slots, shared_steps: int
) -> None:
    """Run the first GEMM. The grid is (column tiles, tokens * turns).

    A token has a turn for each slot. Before those it has as many as cover the shared expert's column tiles.
    """
    if len(shared) == 0:
        token = (tl.program_id(1) // slots.TOP_K).to(tl.int64)
        _up(stage, slots, token, tl.program_id(1) % slots.TOP_K, tl.program_id(0), steps)
    else:
        TILES: tl.constexpr = (stage.target.COLUMNS + stage.OUTPUTS - 1) // stage.OUTPUTS
        SHARED_TILES: tl.constexpr = (shared.target.COLUMNS + shared.OUTPUTS - 1) // shared.OUTPUTS
        SHARED_TURNS: tl.constexpr = (SHARED_TILES + TILES - 1) // TILES
        token = (tl.program_id(1) // (SHARED_TURNS + slots.TOP_K)).to(tl.int64)
        turn = tl.program_id(1) % (SHARED_TURNS + slots.TOP_K)
        shared_tile = turn * TILES + tl.program_id(0)
        if turn >= SHARED_TURNS:
            _up(stage, slots, token, turn - SHARED_TURNS, tl.program_id(0), steps)
        elif shared_tile < SHARED_TILES:
            _up(shared, shared_slots, token, 0, shared_tile, shared_steps)


@triton.jit
def _weight(stage: Stage, slots: Slots, token: tl.tensor, choice: tl.tensor) -> tl.tensor:
    if stage.WEIGHTED:
        return share_of(slots, token, choice)
    else:
        return 1.0


@triton.jit
def _down(stage: Stage, slots: Slots, token: tl.tensor, steps: int) -> tl.tensor:
    """Return this program's columns of the weighted sum over one token's slots, as [1, BLOCK_N]."""
    PIECES: tl.constexpr = (stage.matrix.COLUMNS + stage.matrix.PIECE - 1) // stage.matrix.PIECE
    ACROSS: tl.constexpr = stage.BLOCK_K // stage.matrix.PIECE
    place, rows, totals = _start(stage, tl.program_id(0))
    for step in range(steps):
        if PIECES % ACROSS == 0:
            choice = step // (PIECES // ACROSS)
            expert = table_row(slots, token, choice).to(tl.int64)
            if expert >= 0:
                piece = place + step * ACROSS - choice * PIECES
                share = _weight(stage, slots, token, choice)
                totals = _step(stage, totals, rows, expert, token * slots.TOP_K + choice, piece, share, True)
        else:
            # A step spans experts. An idle lane reads the table's first piece, and drops its product.
            item = place + step * ACROSS
            expert = table_row(slots, token, item // PIECES)
            live = expert >= 0
            choice = tl.minimum(item // PIECES, slots.TOP_K - 1)
            expert = tl.maximum(expert, 0).to(tl.int64)
            piece = tl.where(live, item % PIECES, 0)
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
    return values * stage.SCALE


@triton.jit(do_not_specialize=["steps", "shared_steps"])
def vector_down(
    stage: Stage, slots: Slots, steps: int, shared: Stage, shared_slots: Slots, shared_steps: int
) -> None:
    """Run the second GEMM, and sum each token's experts. The grid is (column tiles, tokens)."""
    token = tl.program_id(1).to(tl.int64)
    values = _down(stage, slots, token, steps)
    if len(shared) > 0:
        values += _down(shared, shared_slots, token, shared_steps)
    row = token + tl.zeros((1,), tl.int64)
    store_rows(values, stage, row, row >= 0, tl.program_id(0))
