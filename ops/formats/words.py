"""Unpack four codes at a time: one mask isolates a field in each byte of a 32-bit word."""

from __future__ import annotations

from .device import INTERPRETED, Matrix, constexpr, jit, tl
from .loads import split_columns

EACH_BYTE = constexpr(0x01010101)
# What `nibble_pair` adds to a code. It is the least that makes every code a normal fp16 of one exponent.
NIBBLE_BIAS = constexpr(16.0)


@jit
def words(matrix: Matrix, at: tl.tensor, COUNT: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """Load COUNT 32-bit words, at most 4, from each lane's address, a multiple of ALIGNED bytes."""
    if COUNT > 1 and (matrix.AMD or ALIGNED >= 4 * COUNT):
        each = at.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, COUNT)[None, :]
        if matrix.AMD:
            each = tl.multiple_of(each, (16, 16))  # untrue, but only then does Triton load them at once
        # Shorter loads are of headers and codebooks, which other lanes read again.
        return split_columns(tl.load(each, cache_modifier=matrix.CACHE if COUNT == 4 else ""))
    else:
        found = ()
        for index in tl.static_range(COUNT):
            if matrix.AMD or ALIGNED >= 4:
                found += (tl.load(at.to(tl.pointer_type(tl.uint32)) + index),)
            elif ALIGNED == 2:
                found += (short(at + 4 * index) | (short(at + 4 * index + 2) << 16),)
            else:
                low = byte(at + 4 * index) | (byte(at + 4 * index + 1) << 8)
                found += (low | (byte(at + 4 * index + 2) << 16) | (byte(at + 4 * index + 3) << 24),)
        return found


@jit
def short(at: tl.tensor) -> tl.tensor:
    """Load 16 bits into the low half of a word."""
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.uint32)


@jit
def byte(at: tl.tensor) -> tl.tensor:
    """Load 8 bits into the low byte of a word."""
    return tl.load(at.to(tl.pointer_type(tl.uint8))).to(tl.uint32)


@jit
def half(word: tl.tensor) -> tl.tensor:
    """Return the fp16 in a word's low half, as fp32."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def low_byte(word: tl.tensor) -> tl.tensor:
    """Return the unsigned number in a word's low byte, as fp32."""
    return (word & 255).to(tl.float32)


@jit
def opaque_word(matrix: Matrix, WORD: tl.constexpr) -> tl.tensor:
    """Return WORD in a register, in a way that the compiler cannot see through.

    It would fold a known mask into each byte's shift, at twice the cost.
    """
    return tl.cast(matrix.zero, tl.uint32) | tl.full((), WORD, tl.uint32)


@jit
def fields(matrix: Matrix, packed: tl.tuple, shift: tl.tensor, MASK: tl.constexpr) -> tl.tuple:
    """Shift each word down, and keep the bits of MASK in each of its bytes."""
    found = ()
    for index in tl.static_range(len(packed)):
        found += ((packed[index] >> shift) & opaque_word(matrix, MASK * EACH_BYTE),)
    return found


@jit
def merged(low: tl.tuple, high: tl.tuple, SHIFT: tl.constexpr) -> tl.tuple:
    """Join each word of `low` with its word of `high`, which is shifted up by SHIFT bits."""
    found = ()
    for index in tl.static_range(len(low)):
        found += (low[index] | (high[index] << SHIFT),)
    return found


@jit
def codes(packed: tl.tuple) -> tl.tuple:
    """Return every byte of some words as fp32, in order. AMD converts any byte in one instruction."""
    found = ()
    for index in tl.static_range(4 * len(packed)):
        found += (low_byte(packed[index // 4] >> (index % 4 * 8)),)
    return found


@jit
def nibble_pair(matrix: Matrix, word: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Turn the nibble at bit SHIFT of each half of a word into an fp16, which is NIBBLE_BIAS too large."""
    in_mantissa = word << (6 - SHIFT) if SHIFT < 6 else word >> (SHIFT - 6)
    if INTERPRETED:
        return (in_mantissa & 0x03C003C0) | 0x4C004C00
    else:  # the compiler would spend two instructions, because only one constant fits in each
        operands = [in_mantissa, opaque_word(matrix, 0x03C003C0), opaque_word(matrix, 0x4C004C00)]
        return tl.inline_asm_elementwise(
            "v_and_or_b32 $0, $1, $2, $3", "=v,v,v,v", operands, tl.uint32, is_pure=True, pack=1
        )


@jit
def nibble_pairs(matrix: Matrix, packed: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """Apply `nibble_pair` to each word, at bit FIRST and at every STEP bits after it."""
    found = ()
    for index in tl.static_range(len(packed)):
        for shift in tl.static_range(FIRST, 16, STEP):
            found += (nibble_pair(matrix, packed[index], shift),)
    return found


@jit
def alternating(evens: tl.tuple, odds: tl.tuple) -> tl.tuple:
    """Interleave two tuples, starting with the first of `evens`."""
    found = ()
    for index in tl.static_range(len(evens)):
        found += (evens[index], odds[index])
    return found


@jit
def permute(matrix: Matrix, high: tl.tensor, low: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Pick four bytes from two words, as AMD's v_perm_b32 does.

    Each byte of `choices` is 0 to 3 for a byte of `low`, or 4 to 7 for a byte of `high`.
    """
    if matrix.AMD and not INTERPRETED:
        return tl.inline_asm_elementwise(
            "v_perm_b32 $0, $1, $2, $3", "=v,v,v,v", [high, low, choices], tl.uint32, is_pure=True, pack=1
        )
    else:
        both = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
        found = tl.zeros_like(choices)
        for place in tl.static_range(0, 32, 8):
            choice = (choices >> place) & 7
            chosen = (both >> (choice * 8).to(tl.uint64)).to(tl.uint32) & 255
            found |= chosen << place
        return found


@jit
def looked_up(matrix: Matrix, packed: tl.tuple, SHIFT: tl.constexpr, TABLE: tl.constexpr) -> tl.tuple:
    """Replace each byte by the entry of TABLE that its nibble at bit SHIFT names.

    TABLE is from `table_of`: 16 bytes, held in four registers.
    """
    found = ()
    for index in tl.static_range(len(packed)):
        nibbles = packed[index] >> SHIFT
        choices = nibbles & 0x07070707
        low = permute(matrix, opaque_word(matrix, TABLE[1]), opaque_word(matrix, TABLE[0]), choices)
        high = permute(matrix, opaque_word(matrix, TABLE[3]), opaque_word(matrix, TABLE[2]), choices)
        # A nibble's top bit chooses between the table's two halves.
        which_half = ((nibbles >> 1) & 0x04040404) | 0x03020100
        found += (permute(matrix, high, low, which_half),)
    return found


def table_of(entries: bytes) -> tl.constexpr:
    """Pack 16 bytes into the four words that `looked_up` takes."""
    return constexpr(tuple(int.from_bytes(entries[at : at + 4], "little") for at in range(0, 16, 4)))
