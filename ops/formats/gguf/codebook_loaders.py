"""In-kernel decoders for the types whose codes name entries of a codebook. They follow loaders.py."""

from __future__ import annotations

from ..device import Matrix, jit, tl
from ..words import EACH_BYTE, byte, codes, half, low_byte, opaque_word, permute, short, words


@jit
def _entry(matrix: Matrix, book: tl.tensor, index: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    return words(matrix, book + (index * (4 * WORDS)).to(tl.int32), WORDS, 4 * WORDS)


@jit
def _signed(matrix: Matrix, entries: tl.tuple, signs: tl.tensor) -> tl.tuple:
    """Entries are 128 + value. Each takes the next four bits of `signs`, where 1 is negative."""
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
    """Each byte holds seven signs. The eighth makes its negatives even."""
    parity = sevens ^ (sevens << 4)
    parity ^= parity << 2
    return sevens | ((parity ^ (parity << 1)) & 0x80808080)


@jit
def _four_sevens(word: tl.tensor) -> tl.tensor:
    low = (word & 0x7F) | ((word << 1) & 0x7F00)
    return _with_parity(low | ((word << 2) & 0x7F0000) | ((word << 3) & 0x7F000000))


@jit
def _one_run(values: tl.tuple, scale: tl.tensor) -> tl.tuple:
    return ((codes(values), scale, scale * -128),)


@jit
def _two_runs(values: tl.tuple, block: tl.tensor, nibbles: tl.tensor) -> tl.tuple:
    outer = half(short(block)) * 0.25
    first, second = outer * (low_byte(nibbles & 15) + 0.5), outer * (low_byte(nibbles >> 4) + 0.5)
    return _one_run(values[:4], first) + _one_run(values[4:], second)


@jit
def iq1_s(matrix: Matrix, block: tl.tensor, piece: tl.tensor, book: tl.tensor) -> tl.tuple:
    low, high, entries = words(matrix, block + 2 + piece * 4, 1, 2)[0], short(block + 34 + piece * 2), ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, ((low >> (8 * index)) & 255) | (((high >> (3 * index)) & 7) << 8), 2)
    scale = half(short(block)) * low_byte(((high >> 11) & 14) | 1)
    return ((codes(entries), scale, scale * tl.where(high >= 0x8000, -1.125, -0.875)),)


@jit
def iq1_m(matrix: Matrix, block: tl.tensor, piece: tl.tensor, book: tl.tensor) -> tl.tuple:
    low, high = words(matrix, block + piece * 4, 1, 4)[0], short(block + 32 + piece * 2)
    first, second = words(matrix, block + 48, 2, 8)
    # The block's fp16 scale is the top nibbles of four shorts.
    outer = half(
        ((first >> 12) & 15) | ((first >> 24) & 0xF0) | ((second >> 4) & 0xF00) | ((second >> 16) & 0xF000)
    )
    threes, runs = tl.where(piece >= 4, second, first) >> ((piece & 2) * 8 + (piece & 1) * 6), ()
    for index in tl.static_range(4):
        own = high >> (4 * index)
        entry = _entry(matrix, book, ((low >> (8 * index)) & 255) | ((own & 7) << 8), 2)
        scale = outer * low_byte(((threes >> (index // 2 * 3)) & 7) * 2 + 1)
        runs += ((codes(entry), scale, scale * tl.where((own & 8) != 0, -1.125, -0.875)),)
    return runs


@jit
def iq2_xxs(matrix: Matrix, block: tl.tensor, piece: tl.tensor, book: tl.tensor) -> tl.tuple:
    indices, rest = words(matrix, block + 2 + piece * 8, 2, 2)
    entries = ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, (indices >> (8 * index)) & 255, 2)
    scale = half(short(block)) * 0.25 * (low_byte(rest >> 28) + 0.5)
    return _one_run(_signed(matrix, entries, _four_sevens(rest)), scale)


@jit
def iq2_xs(matrix: Matrix, block: tl.tensor, piece: tl.tensor, book: tl.tensor) -> tl.tuple:
    packed, entries = words(matrix, block + 2 + piece * 8, 2, 2), ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, (packed[index // 2] >> (index % 2 * 16)) & 511, 2)
    low = ((packed[0] >> 9) & 0x7F) | ((packed[0] >> 17) & 0x7F00)
    signs = _with_parity(low | ((packed[1] << 7) & 0x7F0000) | ((packed[1] >> 1) & 0x7F000000))
    return _two_runs(_signed(matrix, entries, signs), block, byte(block + 66 + piece))


@jit
def iq2_s(matrix: Matrix, block: tl.tensor, piece: tl.tensor, book: tl.tensor) -> tl.tuple:
    low, high, entries = words(matrix, block + 2 + piece * 4, 1, 2)[0], byte(block + 66 + piece), ()
    for index in tl.static_range(4):
        entries += _entry(matrix, book, ((low >> (8 * index)) & 255) | (((high >> (2 * index)) & 3) << 8), 2)
    signs = words(matrix, block + 34 + piece * 4, 1, 2)[0]
    return _two_runs(_signed(matrix, entries, signs), block, byte(block + 74 + piece))


@jit
def iq3_xxs(matrix: Matrix, block: tl.tensor, piece: tl.tensor, book: tl.tensor) -> tl.tuple:
    indices, rest = words(matrix, block + 2 + piece * 8, 2, 2), words(matrix, block + 66 + piece * 4, 1, 2)[0]
    entries = ()
    for index in tl.static_range(8):
        entries += _entry(matrix, book, (indices[index // 4] >> (index % 4 * 8)) & 255, 1)
    scale = half(short(block)) * 0.5 * (low_byte(rest >> 28) + 0.5)
    return _one_run(_signed(matrix, entries, _four_sevens(rest)), scale)


@jit
def iq3_s(matrix: Matrix, block: tl.tensor, piece: tl.tensor, book: tl.tensor) -> tl.tuple:
    low, high, entries = words(matrix, block + 2 + piece * 8, 2, 2), byte(block + 66 + piece), ()
    for index in tl.static_range(8):
        own = (low[index // 4] >> (index % 4 * 8)) & 255
        entries += _entry(matrix, book, own | (((high >> index) & 1) << 8), 1)
    nibble = (byte(block + 106 + piece // 2) >> (piece % 2 * 4)) & 15
    signs = words(matrix, block + 74 + piece * 4, 1, 2)[0]
    return _one_run(_signed(matrix, entries, signs), half(short(block)) * low_byte(nibble * 2 + 1))
