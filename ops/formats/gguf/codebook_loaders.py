"""In-kernel decoders for the types whose codes name entries of a codebook.

They take what those of loaders.py take, and `book`, the codebook's address. blocks.py says how each type
packs its indices, signs and sub-scales.
"""

from __future__ import annotations

from ..device import Matrix, jit, tl
from ..words import EACH_BYTE, byte, codes, half, low_byte, opaque_word, permute, short, words
from .blocks import BlockLayout


@jit
def _entry(matrix: Matrix, book: tl.tensor, index: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    return words(matrix, book + (index * (4 * WORDS)).to(tl.int32), WORDS, 4 * WORDS)


@jit
def _byte_of(word: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    return (word >> (8 * PLACE)) & 255


@jit
def _signed(matrix: Matrix, entries: tl.tuple, signs: tl.tensor) -> tl.tuple:
    """Negate values of the entries, which hold 128 + value. Each word takes the next four bits of `signs`."""
    found = ()
    for index in tl.static_range(8):
        ones = (((signs >> (4 * index)) & 15) * 0x204081) & EACH_BYTE
        # On AMD a 32-bit product takes four times as long.
        mask = (
            permute(matrix, opaque_word(matrix, 0), opaque_word(matrix, 0xFF00), ones)
            if matrix.AMD
            else ones * 255
        )
        found += ((entries[index] ^ mask) + ones,)
    return found


@jit
def _with_parity(sevens: tl.tensor) -> tl.tensor:
    """Add to each byte's seven signs an eighth, which makes the count of its negatives even."""
    parity = sevens ^ (sevens << 4)
    parity ^= parity << 2
    return sevens | ((parity ^ (parity << 1)) & 0x80808080)


@jit
def _four_sevens(word: tl.tensor) -> tl.tensor:
    """Spread a word's low 28 signs over four bytes, and complete each."""
    low = (word & 0x7F) | ((word << 1) & 0x7F00)
    return _with_parity(low | ((word << 2) & 0x7F0000) | ((word << 3) & 0x7F000000))


@jit
def _one_run(values: tl.tuple, scale: tl.tensor) -> tl.tuple:
    return ((codes(values), scale, scale * -128),)


@jit
def _two_runs(values: tl.tuple, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    """Scale each half of the values by a nibble of the piece's byte of sub-scales."""
    nibbles = byte(block + AT.sub_scales + piece)
    block_scale = half(short(block + AT.scale)) * 0.25
    first = block_scale * (low_byte(nibbles & 15) + 0.5)
    second = block_scale * (low_byte(nibbles >> 4) + 0.5)
    return _one_run(values[:4], first) + _one_run(values[4:], second)


@jit
def iq1_s(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout, book: tl.tensor) -> tl.tuple:
    """Decode entries of -1, 0 and 1, all shifted by an eighth one way or the other."""
    low = words(matrix, block + AT.codes + piece * 4, 1, 2)[0]
    high = short(block + AT.high_bits + piece * 2)
    entries = ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, _byte_of(low, index) | (((high >> (3 * index)) & 7) << 8), 2)
    scale = half(short(block + AT.scale)) * low_byte(((high >> 11) & 14) | 1)
    return ((codes(entries), scale, scale * tl.where(high >= 0x8000, -1.125, -0.875)),)


@jit
def iq1_m(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout, book: tl.tensor) -> tl.tuple:
    """Decode as IQ1_S, with a shift for each entry and a sub-scale for every two."""
    low = words(matrix, block + AT.codes + piece * 4, 1, 4)[0]
    high = short(block + AT.high_bits + piece * 2)
    first, second = words(matrix, block + AT.sub_scales, 2, 8)
    low_half = ((first >> 12) & 15) | ((first >> 24) & 0xF0)
    block_scale = half(low_half | ((second >> 4) & 0xF00) | ((second >> 16) & 0xF000))
    sub_scales = tl.where(piece >= 4, second, first) >> ((piece & 2) * 8 + (piece & 1) * 6)
    runs = ()
    for index in tl.static_range(4):
        own = high >> (4 * index)
        entry = _entry(matrix, book, _byte_of(low, index) | ((own & 7) << 8), 2)
        scale = block_scale * low_byte(((sub_scales >> (index // 2 * 3)) & 7) * 2 + 1)
        runs += ((codes(entry), scale, scale * tl.where((own & 8) != 0, -1.125, -0.875)),)
    return runs


@jit
def iq2_xxs(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout, book: tl.tensor) -> tl.tuple:
    """Decode four entries of eight magnitudes, by indices of 8 bits."""
    indices, signs = words(matrix, block + AT.codes + piece * 8, 2, 2)
    entries = ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, _byte_of(indices, index), 2)
    scale = half(short(block + AT.scale)) * 0.25 * (low_byte(signs >> 28) + 0.5)
    return _one_run(_signed(matrix, entries, _four_sevens(signs)), scale)


@jit
def iq2_xs(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout, book: tl.tensor) -> tl.tuple:
    """Decode four entries of eight magnitudes, by indices of 9 bits."""
    packed = words(matrix, block + AT.codes + piece * 8, 2, 2)
    entries = ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, (packed[index // 2] >> (index % 2 * 16)) & 511, 2)
    low = ((packed[0] >> 9) & 0x7F) | ((packed[0] >> 17) & 0x7F00)
    signs = _with_parity(low | ((packed[1] << 7) & 0x7F0000) | ((packed[1] >> 1) & 0x7F000000))
    return _two_runs(_signed(matrix, entries, signs), block, piece, AT)


@jit
def iq2_s(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout, book: tl.tensor) -> tl.tuple:
    """Decode four entries of eight magnitudes, by indices of 10 bits."""
    low = words(matrix, block + AT.codes + piece * 4, 1, 2)[0]
    high = byte(block + AT.high_bits + piece)
    entries = ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, _byte_of(low, index) | (((high >> (2 * index)) & 3) << 8), 2)
    signs = words(matrix, block + AT.signs + piece * 4, 1, 2)[0]
    return _two_runs(_signed(matrix, entries, signs), block, piece, AT)


@jit
def iq3_xxs(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout, book: tl.tensor) -> tl.tuple:
    """Decode eight entries of four magnitudes, by indices of 8 bits."""
    indices = words(matrix, block + AT.codes + piece * 8, 2, 2)
    signs = words(matrix, block + AT.signs + piece * 4, 1, 2)[0]
    entries = ()
    for index in tl.static_range(8):
        entries += _entry(matrix, book, _byte_of(indices[index // 4], index % 4), 1)
    scale = half(short(block + AT.scale)) * 0.5 * (low_byte(signs >> 28) + 0.5)
    return _one_run(_signed(matrix, entries, _four_sevens(signs)), scale)


@jit
def iq3_s(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout, book: tl.tensor) -> tl.tuple:
    """Decode eight entries of four magnitudes, by indices of 9 bits."""
    low = words(matrix, block + AT.codes + piece * 8, 2, 2)
    high = byte(block + AT.high_bits + piece)
    entries = ()
    for index in tl.static_range(8):
        entries += _entry(
            matrix, book, _byte_of(low[index // 4], index % 4) | (((high >> index) & 1) << 8), 1
        )
    sub_scale = (byte(block + AT.sub_scales + piece // 2) >> (piece % 2 * 4)) & 15
    signs = words(matrix, block + AT.signs + piece * 4, 1, 2)[0]
    scale = half(short(block + AT.scale)) * low_byte(sub_scale * 2 + 1)
    return _one_run(_signed(matrix, entries, signs), scale)
