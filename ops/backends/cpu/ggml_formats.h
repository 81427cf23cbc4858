// ggml's types, less those with a codebook. Macros such as Q4_K_CODES are the offsets in
// formats/gguf/blocks.py, and formats/gguf/decoders.py has each type in plain torch.
#pragma once
#include "integer_product.h"

#define GGML_FORMAT(name, decoder, ...) \
    QUANTISED_FORMAT(name, decoder, .panel_bytes = PANEL_COLUMNS / name##_VALUES * name##_SIZE, __VA_ARGS__)

// Types whose block is a group

// The `i`th four codes of a group whose 16 bytes hold all its low nibbles first. Any bits follow each.
INLINE Words nibbles_at(const Words *words, unsigned at, int i) {
    return word_at(words, at + i % 4 * 4) >> i / 4 * 4;
}

INLINE void four_bits(const Words *words, unsigned codes, Group *out) {
    FOR_EACH_WORD(i) out->codes[i] = in_each_byte(nibbles_at(words, codes, i), 0, 4, 0);
}

INLINE void five_bits(const Words *words, unsigned codes, unsigned high_bits, Group *out) {
    FOR_EACH_WORD(i) {
        const Words low = in_each_byte(nibbles_at(words, codes, i), 0, 4, 0);
        out->codes[i] = raised_by_bits(low, word_at(words, high_bits), 4 * i, 16);
    }
}

INLINE void four_bit_levels(const Words *words, unsigned codes, __m128i levels, Group *out) {
    FOR_EACH_WORD(i) out->codes[i] = levels_of(levels, nibbles_at(words, codes, i));
}

INLINE void q4_0(const Source *source, unsigned group, Group *out) {
    const unsigned block = group * Q4_0_SIZE;
    four_bits(source->words, block + Q4_0_CODES, out);
    out->scales[0] = half_at(source->words, block + Q4_0_SCALE);
}
GGML_FORMAT(Q4_0, q4_0, .code_bits = 4, .run = 32, .zero = 8, .unrolled = 2);

INLINE void q4_1(const Source *source, unsigned group, Group *out) {
    const unsigned block = group * Q4_1_SIZE;
    four_bits(source->words, block + Q4_1_CODES, out);
    out->scales[0] = half_at(source->words, block + Q4_1_SCALE);
    out->shifts[0] = half_at(source->words, block + Q4_1_MINIMUM);
}
GGML_FORMAT(Q4_1, q4_1, .code_bits = 4, .run = 32, .formula = WITH_OFFSET, .unrolled = 1);

INLINE void q5_0(const Source *source, unsigned group, Group *out) {
    const unsigned block = group * Q5_0_SIZE;
    five_bits(source->words, block + Q5_0_CODES, block + Q5_0_HIGH_BITS, out);
    out->scales[0] = half_at(source->words, block + Q5_0_SCALE);
}
GGML_FORMAT(Q5_0, q5_0, .code_bits = 5, .run = 32, .zero = 16, .unrolled = 2);

INLINE void q5_1(const Source *source, unsigned group, Group *out) {
    const unsigned block = group * Q5_1_SIZE;
    five_bits(source->words, block + Q5_1_CODES, block + Q5_1_HIGH_BITS, out);
    out->scales[0] = half_at(source->words, block + Q5_1_SCALE);
    out->shifts[0] = half_at(source->words, block + Q5_1_MINIMUM);
}
GGML_FORMAT(Q5_1, q5_1, .code_bits = 5, .run = 32, .formula = WITH_OFFSET, .unrolled = 1);

INLINE void q8_0(const Source *source, unsigned group, Group *out) {
    const unsigned block = group * Q8_0_SIZE;
    FOR_EACH_WORD(i) out->codes[i] = word_at(source->words, block + Q8_0_CODES + 4 * i) ^ 0x80808080;
    out->scales[0] = half_at(source->words, block + Q8_0_SCALE);
}
GGML_FORMAT(Q8_0, q8_0, .code_bits = 8, .run = 32, .zero = 128, .unrolled = 2);

INLINE void iq4_nl(const Source *source, unsigned group, Group *out) {
    const unsigned block = group * IQ4_NL_SIZE;
    four_bit_levels(source->words, block + IQ4_NL_CODES, iq4_codes(), out);
    out->scales[0] = half_at(source->words, block + IQ4_NL_SCALE);
}
GGML_FORMAT(IQ4_NL, iq4_nl, .code_bits = 8, .run = 32, .zero = 128, .unrolled = 2);

INLINE void mxfp4(const Source *source, unsigned group, Group *out) {
    const unsigned block = group * MXFP4_SIZE;
    four_bit_levels(source->words, block + MXFP4_CODES, fp4_codes(), out);
    out->scales[0] = fp4_scale(bits_of(source->words, block + MXFP4_EXPONENT, 0, 8));
}
GGML_FORMAT(MXFP4, mxfp4, .code_bits = 5, .run = 32, .zero = FP4_ZERO, .unrolled = 4);

// Types whose block is a panel

// Codes of `bits` bits, where each 32 bytes hold one group in their lowest bits, then the next group, and so
// on. Gives the `i`th four of a group, moved to bit `to`.
INLINE Words layered(const Words *words, unsigned at, int bits, unsigned group, int i, int to) {
    const int layers = 8 / bits;
    return in_each_byte(word_at(words, at + group / layers * GROUP + 4 * i), group % layers * bits, bits,
                        to);
}

INLINE void q2_k(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    FOR_EACH_WORD(i) out->codes[i] = layered(words, Q2_K_CODES, 2, group, i, 0);
    FOR_EACH_HALF(half) {
        const unsigned at = Q2_K_SUB_SCALES + 2 * group + half;
        out->scales[half] = half_at(words, Q2_K_SCALE) * to_floats(bits_of(words, at, 0, 4));
        out->shifts[half] = -half_at(words, Q2_K_MINIMUM) * to_floats(bits_of(words, at, 4, 4));
    }
}
GGML_FORMAT(Q2_K, q2_k, .code_bits = 2, .run = 16, .formula = WITH_OFFSET, .unrolled = 8);

INLINE void q3_k(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    FOR_EACH_WORD(i)
        out->codes[i] =
            layered(words, Q3_K_CODES, 2, group, i, 0) | layered(words, Q3_K_HIGH_BITS, 1, group, i, 2);
    // Two groups share a word of sub-scales.
    const int pair = group / 2;
    const Words sub_scales =
        in_each_byte(word_at(words, Q3_K_SUB_SCALES + pair % 2 * 4), pair / 2 * 4, 4, 0) |
        in_each_byte(word_at(words, Q3_K_HIGH_SUB_SCALES), 2 * pair, 2, 4);
    const Floats scale = half_at(words, Q3_K_SCALE);
    FOR_EACH_HALF(half)
        out->scales[half] =
            multiply_add(to_floats(bits_of(&sub_scales, group % 2 * 2 + half, 0, 8)), scale, -32 * scale);
}
GGML_FORMAT(Q3_K, q3_k, .code_bits = 3, .run = 16, .zero = 4, .unrolled = 8);

// Three words hold six bits of a scale (`which` is 0) and of a minimum (1) for each group. The last four
// groups have their low nibbles in the third word, and their top two bits above those of the first four.
INLINE Floats six_bits(const Words *words, unsigned at, int which, unsigned group) {
    const Words own = word_at(words, at + 4 * which);
    const Words late = in_each_byte(word_at(words, at + 8), 4 * which, 4, 0) | in_each_byte(own, 6, 2, 4);
    return to_floats(bits_of(group < 4 ? &own : &late, group % 4, 0, 6));
}

INLINE void q4_k(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    FOR_EACH_WORD(i) out->codes[i] = layered(words, Q4_K_CODES, 4, group, i, 0);
    out->scales[0] = half_at(words, Q4_K_SCALE) * six_bits(words, Q4_K_SUB_SCALES, 0, group);
    out->shifts[0] = -half_at(words, Q4_K_MINIMUM) * six_bits(words, Q4_K_SUB_SCALES, 1, group);
}
GGML_FORMAT(Q4_K, q4_k, .code_bits = 4, .run = 32, .formula = WITH_OFFSET, .unrolled = 8);

INLINE void q5_k(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    FOR_EACH_WORD(i)
        out->codes[i] =
            layered(words, Q5_K_CODES, 4, group, i, 0) | layered(words, Q5_K_HIGH_BITS, 1, group, i, 4);
    out->scales[0] = half_at(words, Q5_K_SCALE) * six_bits(words, Q5_K_SUB_SCALES, 0, group);
    out->shifts[0] = -half_at(words, Q5_K_MINIMUM) * six_bits(words, Q5_K_SUB_SCALES, 1, group);
}
GGML_FORMAT(Q5_K, q5_k, .code_bits = 5, .run = 32, .formula = WITH_OFFSET, .unrolled = 8);

INLINE void q6_k(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    FOR_EACH_WORD(i) {
        // The low bits are layered in spans of 64 bytes.
        const Words low = word_at(words, Q6_K_CODES + group / 4 * 64 + group % 2 * GROUP + 4 * i);
        out->codes[i] =
            in_each_byte(low, group / 2 % 2 * 4, 4, 0) | layered(words, Q6_K_HIGH_BITS, 2, group, i, 4);
    }
    FOR_EACH_HALF(half) {
        const unsigned at = Q6_K_SUB_SCALES + 2 * group + half;
        const SignedWords at_top = (SignedWords)(words[at / 4] << (24 - at % 4 * 8));
        out->scales[half] = half_at(words, Q6_K_SCALE) * to_floats((Words)(at_top >> 24));
    }
}
GGML_FORMAT(Q6_K, q6_k, .code_bits = 6, .run = 16, .zero = 32, .unrolled = 8);

INLINE void iq4_xs(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    four_bit_levels(words, IQ4_XS_CODES + 16 * group, iq4_codes(), out);
    const Words low = bits_of(words, IQ4_XS_SUB_SCALES, 4 * group, 4);
    const Words high = bits_of(words, IQ4_XS_HIGH_SUB_SCALES, 2 * group, 2);
    out->scales[0] = half_at(words, IQ4_XS_SCALE) * to_floats((low | high << 4) - 32);
}
GGML_FORMAT(IQ4_XS, iq4_xs, .code_bits = 8, .run = 32, .zero = 128, .unrolled = 1);
