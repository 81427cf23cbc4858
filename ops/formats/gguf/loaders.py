"""In-kernel decoders for ggml's quantised types. A piece is 32 values.

Each gets `block`, a pointer to its piece's block, and `piece`, the piece's place in it. A K type's piece is
two runs of 16 that share their bytes, and lie 32 columns apart (64 in Q6_K).
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..device import INTERPRETED, Matrix, jit, tl
from ..fp4 import eight_values, mx_scale
from ..loads import row_pointer
from ..words import (
    byte,
    codes,
    fields,
    half,
    looked_up,
    low_byte,
    merged,
    opaque_word,
    short,
    table_of,
    words,
)
from .decoders import IQ4_LEVELS

IQ4 = table_of(bytes(level + 128 for level in IQ4_LEVELS))


class Blocks(NamedTuple):
    """How to read one ggml type."""

    decode: Any
    pieces: int  # in a block
    size: int  # of a block, in bytes
    codebook: int  # its place among the matrix's sides, or -1
    weave: int
    start: int = 0  # bytes into the row


@jit
def piece_at(matrix: Matrix, row: tl.tensor, piece: tl.tensor, BLOCKS: Blocks) -> tl.tuple:
    piece = piece.to(tl.uint32)
    block = row + piece // BLOCKS.pieces * BLOCKS.size
    if BLOCKS.codebook < 0:
        return BLOCKS.decode(matrix, block, piece % BLOCKS.pieces)
    else:
        return BLOCKS.decode(matrix, block, piece % BLOCKS.pieces, matrix.sides[BLOCKS.codebook].data)


@jit
def unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    return piece_at(matrix, row_pointer(matrix, expert, row), piece, matrix.OPTIONS)


@jit
def _nibbles(matrix: Matrix, at: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    packed = words(matrix, at, 4, ALIGNED)
    return fields(matrix, packed, 0, 15) + fields(matrix, packed, 4, 15)


@jit
def _five_bits(matrix: Matrix, at: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    fifths, spread = words(matrix, at, 1, ALIGNED)[0], ()
    for index in tl.static_range(8):
        spread += (((fifths >> (4 * index)) & 15) * 0x204081,)  # four bits, one to each byte
    return merged(_nibbles(matrix, at + 4, ALIGNED), fields(matrix, spread, 0, 1), 4)


@jit
def q4_0(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    scale = half(short(block))
    return ((codes(_nibbles(matrix, block + 2, 2)), scale, scale * -8),)


@jit
def q4_1(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    pair = words(matrix, block, 1, 4)[0]
    return ((codes(_nibbles(matrix, block + 4, 4)), half(pair), half(pair >> 16)),)


@jit
def q5_0(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    scale = half(short(block))
    return ((codes(_five_bits(matrix, block + 2, 2)), scale, scale * -16),)


@jit
def q5_1(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    pair = words(matrix, block, 1, 4)[0]
    return ((codes(_five_bits(matrix, block + 4, 4)), half(pair), half(pair >> 16)),)


@jit
def q8_0(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    scale = half(short(block))
    signed = words(matrix, block + 2, 4, 2) + words(matrix, block + 18, 4, 2)
    unsigned = ()
    for index in tl.static_range(8):
        unsigned += (signed[index] ^ opaque_word(matrix, 0x80808080),)
    return ((codes(unsigned), scale, scale * -128),)


@jit
def q2_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    packed = words(matrix, block + 16 + piece // 4 * 32 + piece % 2 * 16, 4, 4)
    pair, shift = words(matrix, block + 80, 1, 4)[0], piece // 2 % 2 * 4
    own = words(matrix, block + piece // 2 * 4, 1, 4)[0] >> (piece % 2 * 8)
    scales, minimums = codes(fields(matrix, (own,), 0, 15)), codes(fields(matrix, (own,), 4, 15))
    scale, minimum = half(pair), -half(pair >> 16)
    return (
        (codes(fields(matrix, packed, shift, 3)), scale * scales[0], minimum * minimums[0]),
        (codes(fields(matrix, packed, shift, 12)), scale * 0.25 * scales[2], minimum * minimums[2]),
    )


@jit
def q3_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    low = words(matrix, block + 32 + piece // 4 * 32 + piece % 2 * 16, 4, 2)
    high, group = words(matrix, block + piece % 2 * 16, 4, 2), piece // 2
    fours = (words(matrix, block + 96 + group % 2 * 4, 1, 2)[0] >> (group // 2 * 4)) & 0x0F0F0F0F
    twos = (words(matrix, block + 104, 1, 2)[0] >> (group * 2)) & 0x03030303
    scales, outer, runs = (fours | (twos << 4)) >> (piece % 2 * 8), half(short(block + 108)), ()
    for run in tl.static_range(2):
        values = merged(
            fields(matrix, low, group % 2 * 4 + run * 2, 3), fields(matrix, high, group * 2 + run, 1), 2
        )
        scale = outer * (low_byte(scales >> (run * 16)) - 32)
        runs += ((codes(values), scale, scale * -4),)
    return runs


@jit
def _with_six_bit_scales(
    matrix: Matrix,
    block: tl.tensor,
    piece: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    SECOND_GAIN: tl.constexpr,
) -> tl.tuple:
    pair, scales, minimums, rest = words(matrix, block, 4, 16)
    late, shift = piece >= 4, piece // 2 % 2 * 16
    scales = tl.where(late, (rest & 0x0F0F0F0F) | ((scales >> 2) & 0x30303030), scales & 0x3F3F3F3F) >> shift
    rest = ((rest >> 4) & 0x0F0F0F0F) | ((minimums >> 2) & 0x30303030)
    minimums = tl.where(late, rest, minimums & 0x3F3F3F3F) >> shift
    scale, minimum = half(pair), -half(pair >> 16)
    return (
        (codes(first), scale * low_byte(scales), minimum * low_byte(minimums)),
        (codes(second), scale * SECOND_GAIN * low_byte(scales >> 8), minimum * low_byte(minimums >> 8)),
    )


@jit
def q4_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    packed = words(
        matrix, block + 16 + piece * 16, 4, 16
    )  # the high nibbles stay in place, 16 times too large
    return _with_six_bit_scales(
        matrix, block, piece, fields(matrix, packed, 0, 15), fields(matrix, packed, 0, 240), 1 / 16
    )


@jit
def q5_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    low = words(matrix, block + 48 + piece * 16, 4, 16)
    high = words(matrix, block + 16 + piece % 2 * 16, 4, 16)
    first = merged(fields(matrix, low, 0, 15), fields(matrix, high, piece // 2 * 2, 1), 4)
    second = merged(fields(matrix, low, 4, 15), fields(matrix, high, piece // 2 * 2 + 1, 1), 4)
    return _with_six_bit_scales(matrix, block, piece, first, second, 1.0)


@jit
def q6_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    low = words(matrix, block + piece * 16, 4, 2)
    high = words(matrix, block + 128 + piece // 4 * 32 + piece % 2 * 16, 4, 2)
    scales, outer, runs = block + 192 + piece // 4 * 8 + piece % 4, half(short(block + 208)), ()
    for run in tl.static_range(2):
        values = merged(fields(matrix, low, run * 4, 15), fields(matrix, high, (piece & 2) + run * 4, 3), 4)
        scale = outer * tl.load(scales + run * 4).to(tl.int8, bitcast=True).to(tl.float32)
        runs += ((codes(values), scale, scale * -32),)
    return runs


@jit
def _iq4(matrix: Matrix, packed: tl.tuple, scale: tl.tensor) -> tl.tuple:
    return (
        (codes(looked_up(matrix, packed, 0, IQ4) + looked_up(matrix, packed, 4, IQ4)), scale, scale * -128),
    )


@jit
def iq4_nl(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    return _iq4(matrix, words(matrix, block + 2, 4, 2), half(short(block)))


@jit
def iq4_xs(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    head, fours = words(matrix, block, 2, 8)
    own = ((fours >> (piece * 4)) & 15) | (((head >> (16 + piece * 2)) & 3) << 4)
    return _iq4(matrix, words(matrix, block + 8 + piece * 16, 4, 8), half(head) * (low_byte(own) - 32))


@jit
def mxfp4(matrix: Matrix, block: tl.tensor, piece: tl.tensor) -> tl.tuple:
    NATIVE: tl.constexpr = matrix.NATIVE_FP4 and not INTERPRETED
    packed, low, high = words(matrix, block + 1, 4, 1), (), ()
    for index in tl.static_range(4):
        values = eight_values(matrix, packed[index], NATIVE)
        low += (values[0], values[2], values[4], values[6])
        high += (values[1], values[3], values[5], values[7])
    return ((low + high, mx_scale(matrix, byte(block), NATIVE)),)
