"""The Triton functions with which the formats' loaders address, load and rearrange a table's values."""

from __future__ import annotations

from .device import Matrix, SideTable, jit, tl


@jit
def truncate_to_bf16(values: tl.tensor) -> tl.tensor:
    """Convert fp32 to bf16 by dropping the low bits, which rounds towards zero."""
    high_bits = values.to(tl.uint32, bitcast=True) >> 16
    return high_bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@jit
def to_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round values to the dtype that a matrix instruction takes."""
    if tl.bfloat16 == DTYPE and values.dtype != tl.bfloat16:
        # Most AMD cards round to bf16 in software; half-away rounding is one add.
        return truncate_to_bf16(values.to(tl.float32).to(tl.uint32, bitcast=True) + 0x8000)
    else:
        return values.to(DTYPE)


@jit
def e8m0_value(exponent: tl.tensor) -> tl.tensor:
    """Return 2 ** (exponent - 127) in fp32. An exponent of 0 gives zero."""
    return (exponent.to(tl.uint32) << 23).to(tl.float32, bitcast=True)


@jit
def as_offset(table: SideTable, index: tl.tensor) -> tl.tensor:
    """Convert an index to the narrowest integers that reach all of one expert."""
    return index.to(tl.int64 if table.IS_LARGE else tl.int32)


@jit
def row_pointer(table: SideTable, expert: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return the address of a row's first element. `table` may also be a `Matrix`."""
    return table.data + expert * table.strides[0] + as_offset(table, row) * table.strides[1]


@jit
def element_pointer(matrix: Matrix, expert: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return the address of one element, in a plain table or in one that AITER has shuffled."""
    if matrix.SHUFFLE == 0:
        return row_pointer(matrix, expert, row) + as_offset(matrix, column) * matrix.strides[2]
    else:
        # Each band of 16 rows is a series of contiguous tiles, of 16 rows by SHUFFLE columns.
        within_band = (column // matrix.SHUFFLE * 16 + row % 16) * matrix.SHUFFLE
        band = row_pointer(matrix, expert, row // 16 * 16)
        return band + within_band + column % matrix.SHUFFLE


@jit
def stored_tile(
    matrix: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK_K: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Load [BLOCK_K, rows] elements as they are stored, from column `start` on.

    With MASKED, columns past the row's end are zero.
    """
    column = (start + tl.arange(0, BLOCK_K))[:, None]
    at = element_pointer(matrix, expert, rows[None, :], column)
    if MASKED:
        return tl.load(at, column < matrix.COLUMNS, 0.0, cache_modifier=matrix.CACHE)
    else:
        return tl.load(at, cache_modifier=matrix.CACHE)


@jit
def stored_piece(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Load each lane's piece as [lanes, PIECE], from a table with one element for each value."""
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
    """Return the column at which a run of a piece starts. Each WEAVE pieces take turns with their runs."""
    group_start = piece // matrix.WEAVE * (matrix.WEAVE * matrix.PIECE)
    runs_before = run * matrix.WEAVE + piece % matrix.WEAVE
    return group_start + runs_before * matrix.RUN


@jit
def split_columns(tile: tl.tensor) -> tl.tuple:
    """Split [lanes, n] into a tuple of its n columns.

    They are in each lane's own registers, so this costs nothing.
    """
    if tile.shape[1] == 1:
        return (tl.reshape(tile, (tile.shape[0],)),)
    elif tile.shape[1] == 2:
        first, second = tl.split(tile)
        return first, second
    else:
        evens, odds = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        even = split_columns(evens)
        odd = split_columns(odds)
        columns = ()
        for index in tl.static_range(len(even)):
            columns += (even[index], odd[index])
        return columns


@jit
def join_columns(columns: tl.tuple) -> tl.tensor:
    """Undo `split_columns`. The result is [lanes, 2, 2, ...], for the caller to reshape."""
    if len(columns) == 1:
        return columns[0]
    else:
        pairs = ()
        for index in tl.static_range(len(columns) // 2):
            pairs += (tl.join(columns[index], columns[index + len(columns) // 2]),)
        return join_columns(pairs)
