"""Products of 4-bit codes and activations, two at a time, by AMD's `v_dot2_f32_f16`.

It is the one packed dot that every target has, so the activations become fp16. That loses nothing: fp16 has
as many mantissa bits as either 16-bit type, and each piece is first scaled by a power of two, which leaves
exact every value within 2 ** 28 of the piece's largest. Products are summed in fp32.
"""

import triton
import triton.language as tl

from ....formats.device import INTERPRETED, Matrix
from ....formats.loads import e8m0_value
from ....formats.words import half, opaque_word

PAIRS = tl.constexpr(8)  # that one block of assembly multiplies
# The compiler inserts no wait for an instruction in assembly. On Instinct cards, other instructions may read
# a dot's result only after three wait states, and a dot may read a half-written register only after one.
DOTS = tl.constexpr(
    "\n".join(
        [
            "s_nop 0",
            "v_dot2_f32_f16 $0, $1, $9, 0",
            *(f"v_dot2_f32_f16 $0, ${1 + pair}, ${9 + pair}, $0" for pair in range(1, 8)),
            "s_nop 2",
        ]
    )
)
OPERANDS = tl.constexpr("=&v" + ",v" * 16)


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        low_bits = low.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
        high_bits = high.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
        return low_bits | (high_bits << 16)
    else:
        return tl.inline_asm_elementwise(
            "v_cvt_pkrtz_f16_f32 $0, $1, $2", "=v,v,v", [low, high], tl.uint32, is_pure=True, pack=1
        )


@triton.jit
def as_pairs(matrix: Matrix, values: tl.tuple) -> tl.tuple:
    """Pack a piece's fp32 activations as its codes are packed. Also return what undoes their scaling."""
    largest = tl.abs(values[0])
    for index in tl.static_range(1, len(values)):
        largest = tl.maximum(largest, tl.abs(values[index]))
    # The largest comes to lie just under 2 ** 15. The floor keeps both factors normal numbers.
    exponent = tl.maximum(largest.to(tl.uint32, bitcast=True) >> 23, 15)
    factor = e8m0_value(268 - exponent)

    GAP: tl.constexpr = matrix.PAIR_GAP
    pairs = ()
    for start in tl.static_range(0, len(values), 2 * GAP):
        for column in tl.static_range(start, start + GAP):
            pairs += (_pair(values[column] * factor, values[column + GAP] * factor),)
    return pairs, e8m0_value(exponent - 14)


@triton.jit
def _dot_of_eight(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    if INTERPRETED:
        total = half(a[0]) * half(b[0]) + half(a[0] >> 16) * half(b[0] >> 16)
        for index in tl.static_range(1, PAIRS):
            total += half(a[index]) * half(b[index]) + half(a[index] >> 16) * half(b[index] >> 16)
        return total
    else:
        return tl.inline_asm_elementwise(DOTS, OPERANDS, a + b, tl.float32, is_pure=True, pack=1)


@triton.jit
def dot_of_pairs(codes: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    """Sum the products of a run's codes and its activations, both in pairs."""
    total = _dot_of_eight(codes[:PAIRS], inputs[:PAIRS])
    for first in tl.static_range(PAIRS, len(codes), PAIRS):
        total += _dot_of_eight(codes[first : first + PAIRS], inputs[first : first + PAIRS])
    return total


@triton.jit
def sum_of_pairs(matrix: Matrix, inputs: tl.tuple) -> tl.tensor:
    """Sum a run's activations."""
    one_and_one = opaque_word(matrix, 0x3C003C00) + tl.zeros_like(inputs[0])
    ones = ()
    for _ in tl.static_range(len(inputs)):
        ones += (one_and_one,)
    return dot_of_pairs(ones, inputs)
