"""The Triton functions with which the formats' loaders address, load and rearrange a table's values."""

from __future__ import annotations

from .device import Matrix, SideTable, jit, tl


@jit
def truncate_to_bf16(values: tl.tensor) -> tl.tensor:
    """fp32 to bf16, towards zero."""
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@jit
def to_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and values.dtype != tl.bfloat16:
        # Most AMD cards round to bf16 in software; half-away rounding is one add.
        return truncate_to_bf16(values.to(tl.float32).to(tl.uint32, bitcast=True) + 0x8000)
    else:
        return values.to(DTYPE)


@jit
def e8m0_value(exponent: tl.tensor) -> tl.tensor:
    """An e8m0 byte's value. The smallest counts as zero."""
    return (exponent.to(tl.uint32) << 23).to(tl.float32, bitcast=True)


@jit
def as_offset(table: SideTable, index: tl.tensor) -> tl.tensor:
    """Convert an index to the narrowest integers that reach all of one expert."""
    return index.to(tl.int64 if table.IS_LARGE else tl.int32)


@jit
def row_pointer(table: SideTable, expert: tl.tensor, row: tl.tensor) -> tl.tensor:
    return table.data + expert * table.strides[0] + as_offset(table, row) * table.strides[1]


@jit
def element_pointer(matrix: Matrix, expert: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if matrix.SHUFFLE == 0:
        return row_pointer(matrix, expert, row) + as_offset(matrix, column) * matrix.strides[2]
    else:
        tile = (column // matrix.SHUFFLE * 16 + row % 16) * matrix.SHUFFLE
        return row_pointer(matrix, expert, row // 16 * 16) + tile + column % matrix.SHUFFLE


@jit
def stored_tile(
    matrix: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK_K: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    column = (start + tl.arange(0, BLOCK_K))[:, None]
    at = element_pointer(matrix, expert, rows[None, :], column)
    if MASKED:
        return tl.load(at, column < matrix.COLUMNS, 0.0, cache_modifier=matrix.CACHE)
    else:
        return tl.load(at, cache_modifier=matrix.CACHE)


@jit
def stored_piece(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """[lanes, PIECE], of a table with one element for each value."""
    within = tl.arange(0, matrix.PIECE)[None, :]
    at = element_pointer(matrix, expert, row, piece * matrix.PIECE)[:, None]
    at += as_offset(matrix, within) * matrix.strides[2]
    if matrix.COLUMNS % matrix.PIECE == 0:
        return tl.load(at, cache_modifier=matrix.CACHE)
    else:
        inside = piece[:, None] * matrix.PIECE + within < matrix.COLUMNS
        return tl.load(at, inside, 0.0, cache_modifier=matrix.CACHE)


@jit
def first_column(matrix: Matrix, piece: tl.tensor, run: tl.tensor) -> tl.tensor:
    woven = piece // matrix.WEAVE * (matrix.WEAVE * matrix.PIECE)
    return woven + (run * matrix.WEAVE + piece % matrix.WEAVE) * matrix.RUN


@jit
def split_columns(tile: tl.tensor) -> tl.tuple:
    """The columns of [lanes, n]. They are in each lane's own registers, so this costs nothing."""
    if tile.shape[1] == 1:
        return (tl.reshape(tile, (tile.shape[0],)),)
    elif tile.shape[1] == 2:
        first, second = tl.split(tile)
        return first, second
    else:
        evens, odds = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        even, odd = split_columns(evens), split_columns(odds)
        columns = ()
        for index in tl.static_range(len(even)):
            columns += (even[index], odd[index])
        return columns


@jit
def join_columns(columns: tl.tuple) -> tl.tensor:
    """The reverse of `split_columns`, with the columns spread over dimensions of 2."""
    if len(columns) == 1:
        return columns[0]
    else:
        pairs = ()
        for index in tl.static_range(len(columns) // 2):
            pairs += (tl.join(columns[index], columns[index + len(columns) // 2]),)
        return join_columns(pairs)
