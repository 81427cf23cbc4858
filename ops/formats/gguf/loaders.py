"""In-kernel decoders for ggml's quantised types. Each returns the runs of one piece of 32 values.

Each gets `block`, a pointer to its piece's block, `piece`, the piece's place in that block, and `AT`, the
offsets of the block's fields. A K type's piece is two runs of 16 that share their bytes, and lie 32 columns
apart (64 in Q6_K). ../device.py describes runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..device import INTERPRETED, Matrix, jit, tl
from ..fp4 import eight_values, mx_scale
from ..loads import row_pointer
from ..words import (
    NIBBLE_BIAS,
    byte,
    codes,
    fields,
    half,
    looked_up,
    low_byte,
    merged,
    nibble_pairs,
    opaque_word,
    short,
    table_of,
    words,
)
from .blocks import BlockLayout
from .decoders import IQ4_LEVELS

IQ4 = table_of(bytes(level + 128 for level in IQ4_LEVELS))


class Reading(NamedTuple):
    """How a kernel reads one ggml type."""

    decode: Callable[..., tl.tuple]
    block: BlockLayout
    pieces: int  # in a block
    codebook: int  # its place among the matrix's sides, or -1
    weave: int
    start: int = 0  # bytes into the row


@jit
def piece_at(matrix: Matrix, row: tl.tensor, piece: tl.tensor, READING: Reading) -> tl.tuple:
    """Decode that piece of the row whose address is given."""
    PIECES: tl.constexpr = READING.pieces
    piece = piece.to(tl.uint32)
    block = row + piece // PIECES * READING.block.size
    if READING.codebook < 0:
        return READING.decode(matrix, block, piece % PIECES, READING.block)
    else:
        codebook = matrix.sides[READING.codebook].data
        return READING.decode(matrix, block, piece % PIECES, READING.block, codebook)


@jit
def unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    return piece_at(matrix, row_pointer(matrix, expert, row), piece, matrix.OPTIONS)


@jit
def _nibbles(matrix: Matrix, packed: tl.tuple) -> tl.tuple:
    """Put the low nibble of each byte first, and then the high ones, as ggml orders them."""
    return fields(matrix, packed, 0, 15) + fields(matrix, packed, 4, 15)


@jit
def _five_bits(matrix: Matrix, block: tl.tensor, AT: BlockLayout, ALIGNED: tl.constexpr) -> tl.tuple:
    fifth_bits = words(matrix, block + AT.high_bits, 1, ALIGNED)[0]
    spread = ()
    for index in tl.static_range(8):
        spread += (((fifth_bits >> (4 * index)) & 15) * 0x204081,)  # four bits, one to each byte
    low = _nibbles(matrix, words(matrix, block + AT.codes, 4, ALIGNED))
    return merged(low, fields(matrix, spread, 0, 1), 4)


@jit
def _scale_and_minimum(matrix: Matrix, block: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Load the two in one word. They are neighbours in every type that has both."""
    both = words(matrix, block + AT.scale, 1, 4)[0]
    return half(both), half(both >> 16)


@jit
def q4_0(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode `scale * (code - 8)`."""
    scale = half(short(block + AT.scale))
    packed = words(matrix, block + AT.codes, 4, 2)
    if matrix.PAIR_GAP > 0:
        pairs = nibble_pairs(matrix, packed, 0, 8) + nibble_pairs(matrix, packed, 4, 8)
        return ((pairs, scale, scale * (-8 - NIBBLE_BIAS)),)
    else:
        return ((codes(_nibbles(matrix, packed)), scale, scale * -8),)


@jit
def q4_1(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    scale, minimum = _scale_and_minimum(matrix, block, AT)
    return ((codes(_nibbles(matrix, words(matrix, block + AT.codes, 4, 4))), scale, minimum),)


@jit
def q5_0(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    scale = half(short(block + AT.scale))
    return ((codes(_five_bits(matrix, block, AT, 2)), scale, scale * -16),)


@jit
def q5_1(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    scale, minimum = _scale_and_minimum(matrix, block, AT)
    return ((codes(_five_bits(matrix, block, AT, 4)), scale, minimum),)


@jit
def q8_0(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode signed bytes. Flipping each top bit adds 128, and an unsigned byte converts in one step."""
    scale = half(short(block + AT.scale))
    signed = words(matrix, block + AT.codes, 4, 2) + words(matrix, block + (AT.codes + 16), 4, 2)
    unsigned = ()
    for index in tl.static_range(8):
        unsigned += (signed[index] ^ opaque_word(matrix, 0x80808080),)
    return ((codes(unsigned), scale, scale * -128),)


@jit
def q2_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode 2-bit codes. Each run has a byte with a 4-bit scale and a 4-bit minimum."""
    packed = words(matrix, block + AT.codes + piece // 4 * 32 + piece % 2 * 16, 4, 4)
    scale, minimum = _scale_and_minimum(matrix, block, AT)
    own = words(matrix, block + AT.sub_scales + piece // 2 * 4, 1, 4)[0] >> (piece % 2 * 8)
    scales = codes(fields(matrix, (own,), 0, 15))
    minimums = codes(fields(matrix, (own,), 4, 15))
    shift = piece // 2 % 2 * 4
    # The second run's codes stay in place, four times too large.
    return (
        (codes(fields(matrix, packed, shift, 3)), scale * scales[0], -minimum * minimums[0]),
        (codes(fields(matrix, packed, shift, 12)), scale * 0.25 * scales[2], -minimum * minimums[2]),
    )


@jit
def q3_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode 3-bit codes, less 4. Each run has a 6-bit scale, less 32."""
    low = words(matrix, block + AT.codes + piece // 4 * 32 + piece % 2 * 16, 4, 2)
    high = words(matrix, block + AT.high_bits + piece % 2 * 16, 4, 2)
    group = piece // 2
    low_scales = words(matrix, block + AT.sub_scales + group % 2 * 4, 1, 2)[0]
    low_scales = (low_scales >> (group // 2 * 4)) & 0x0F0F0F0F
    high_scales = (words(matrix, block + AT.high_sub_scales, 1, 2)[0] >> (group * 2)) & 0x03030303
    scales = (low_scales | (high_scales << 4)) >> (piece % 2 * 8)
    block_scale = half(short(block + AT.scale))
    runs = ()
    for run in tl.static_range(2):
        low_bits = fields(matrix, low, group % 2 * 4 + run * 2, 3)
        values = merged(low_bits, fields(matrix, high, group * 2 + run, 1), 2)
        scale = block_scale * (low_byte(scales >> (run * 16)) - 32)
        runs += ((codes(values), scale, scale * -4),)
    return runs


@jit
def _six_bit_scales(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Return the scale and the offset of each of the piece's two runs, in Q4_K and Q5_K.

    One load takes the block's scale and minimum, and the twelve bytes of sub-scales after them. The first
    four runs have their six bits in a byte. The last four borrow the top two bits of those bytes.
    """
    both, scales, minimums, rest = words(matrix, block + AT.scale, 4, 16)
    is_late = piece >= 4
    shift = piece // 2 % 2 * 16
    late_scales = (rest & 0x0F0F0F0F) | ((scales >> 2) & 0x30303030)
    scales = tl.where(is_late, late_scales, scales & 0x3F3F3F3F) >> shift
    late_minimums = ((rest >> 4) & 0x0F0F0F0F) | ((minimums >> 2) & 0x30303030)
    minimums = tl.where(is_late, late_minimums, minimums & 0x3F3F3F3F) >> shift
    scale = half(both)
    minimum = -half(both >> 16)
    return (
        (scale * low_byte(scales), minimum * low_byte(minimums)),
        (scale * low_byte(scales >> 8), minimum * low_byte(minimums >> 8)),
    )


@jit
def q4_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode 4-bit codes: the low nibbles of 16 bytes are one run, and the high nibbles the other."""
    packed = words(matrix, block + AT.codes + piece * 16, 4, 16)
    first, second = _six_bit_scales(matrix, block, piece, AT)
    if matrix.PAIR_GAP > 0:
        return (
            (nibble_pairs(matrix, packed, 0, 8), first[0], first[1] - first[0] * NIBBLE_BIAS),
            (nibble_pairs(matrix, packed, 4, 8), second[0], second[1] - second[0] * NIBBLE_BIAS),
        )
    else:  # the high nibbles stay in place, 16 times too large
        return (
            (codes(fields(matrix, packed, 0, 15)), first[0], first[1]),
            (codes(fields(matrix, packed, 0, 240)), second[0] * (1 / 16), second[1]),
        )


@jit
def q5_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode as Q4_K, with a fifth bit for each code."""
    low = words(matrix, block + AT.codes + piece * 16, 4, 16)
    high = words(matrix, block + AT.high_bits + piece % 2 * 16, 4, 16)
    scales = _six_bit_scales(matrix, block, piece, AT)
    runs = ()
    for run in tl.static_range(2):
        values = merged(fields(matrix, low, run * 4, 15), fields(matrix, high, piece // 2 * 2 + run, 1), 4)
        runs += ((codes(values), scales[run][0], scales[run][1]),)
    return runs


@jit
def q6_k(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode 6-bit codes, less 32. Each run has a signed byte for its scale."""
    low = words(matrix, block + AT.codes + piece * 16, 4, 2)
    high = words(matrix, block + AT.high_bits + piece // 4 * 32 + piece % 2 * 16, 4, 2)
    scales = block + AT.sub_scales + piece // 4 * 8 + piece % 4
    block_scale = half(short(block + AT.scale))
    runs = ()
    for run in tl.static_range(2):
        values = merged(fields(matrix, low, run * 4, 15), fields(matrix, high, (piece & 2) + run * 4, 3), 4)
        scale = block_scale * tl.load(scales + run * 4).to(tl.int8, bitcast=True).to(tl.float32)
        runs += ((codes(values), scale, scale * -32),)
    return runs


@jit
def _iq4(matrix: Matrix, packed: tl.tuple, scale: tl.tensor) -> tl.tuple:
    levels = looked_up(matrix, packed, 0, IQ4) + looked_up(matrix, packed, 4, IQ4)
    return ((codes(levels), scale, scale * -128),)


@jit
def iq4_nl(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    return _iq4(matrix, words(matrix, block + AT.codes, 4, 2), half(short(block + AT.scale)))


@jit
def iq4_xs(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode as IQ4_NL, with a 6-bit scale, less 32, for each piece."""
    scale_and_high_bits, low_bits = words(matrix, block + AT.scale, 2, 8)
    own = ((low_bits >> (piece * 4)) & 15) | (((scale_and_high_bits >> (16 + piece * 2)) & 3) << 4)
    packed = words(matrix, block + AT.codes + piece * 16, 4, 8)
    return _iq4(matrix, packed, half(scale_and_high_bits) * (low_byte(own) - 32))


@jit
def mxfp4(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Decode FP4 codes, of which the low nibbles come first."""
    NATIVE: tl.constexpr = matrix.NATIVE_FP4 and not INTERPRETED
    packed = words(matrix, block + AT.codes, 4, 1)
    low = ()
    high = ()
    for index in tl.static_range(4):
        values = eight_values(matrix, packed[index], NATIVE)
        for even in tl.static_range(0, len(values), 2):
            low += (values[even],)
            high += (values[even + 1],)
    return ((low + high, mx_scale(matrix, byte(block + AT.exponent), NATIVE)),)
