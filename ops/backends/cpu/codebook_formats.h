// ggml's types whose codes name entries of a codebook. Macros such as IQ2_S_ENTRIES give its shape.
// A value of IQ2 or IQ3 comes from it with 128 added, and one of IQ1 with 1.
#pragma once
#include "ggml_formats.h"

#define CODEBOOK_FORMAT(name, decoder, ...) \
    GGML_FORMAT(name, decoder, .read_indices = decoder##_indices, .unrolled = 1, __VA_ARGS__)
// A word of indices gives a group of 8-wide entries, or half a group of 4-wide ones.
#define FOR_EACH_INDEX_WORD(name, i) UNROLLED for (unsigned i = 0; i < PANEL_COLUMNS / 4 / name##_WIDTH; i++)
#define READ_GROUP(name, source, group, out) read_group(source, name##_ENTRIES, name##_WIDTH, group, out)

INLINE void read_group(const Source *source, int entries, int width, unsigned group, Group *out) {
    const int words = GROUP / 4 / width;
    UNROLLED for (int i = 0; i < words; i++)
        read_entries(&source->table->codebook, entries, width, source->indices + words * group + i,
                     out->codes + width * i);
}

// Modulo 256, the negative of 128 + value is 128 - value.
INLINE void apply_signs(Words signs, Group *out) {
    FOR_EACH_WORD(i) out->codes[i] = negated_by_bits(out->codes[i], signs, 4 * i);
}

// Each byte starts with seven signs. Gives it an eighth, which makes its negatives even.
INLINE Words with_eighth_signs(Words sevens) {
    sevens = in_each_byte(sevens, 0, 7, 0);
    const __m128i odd =
        _mm_setr_epi8(0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0);
    return sevens | levels_of(odd, sevens ^ sevens >> 4);
}

// A sub-scale stands for an odd multiple of the block's scale.
INLINE Floats odd_multiple(Floats scale, Words sub_scale) {
    return multiply_add(to_floats(sub_scale), scale + scale, scale);
}

// IQ2_XXS and IQ3_XXS have a word of four sevens of signs, and a sub-scale.
INLINE void signs_and_scale(Words word, Floats scale, Group *out) {
    apply_signs(with_eighth_signs(spread(word, 0, 7)), out);
    out->scales[0] = odd_multiple(scale, word >> 28);
}

// IQ2_XS and IQ2_S have a nibble for each run of 16.
INLINE void nibble_scales(const Words *words, unsigned scale_at, unsigned nibbles_at, Group *out) {
    FOR_EACH_HALF(half)
        out->scales[half] =
            odd_multiple(half_at(words, scale_at) / 8, bits_of(words, nibbles_at, 4 * half, 4));
}

NOT_INLINE void iq2_xxs_indices(const Words *words, Indices *out) {
    FOR_EACH_INDEX_WORD(IQ2_XXS, i)
        set_indices(out + i, IQ2_XXS_ENTRIES, word_at(words, IQ2_XXS_CODES + 8 * i), each_lane(0));
}

INLINE void iq2_xxs(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    READ_GROUP(IQ2_XXS, source, group, out);
    signs_and_scale(word_at(words, IQ2_XXS_CODES + 8 * group + 4), half_at(words, IQ2_XXS_SCALE) / 8, out);
}
CODEBOOK_FORMAT(IQ2_XXS, iq2_xxs, .code_bits = 8, .run = 32, .zero = 128);

// A group of IQ2_XS is four shorts. Gives their low bytes (`which` is 0), or their high.
INLINE Words bytes_of_shorts(const Words *words, unsigned group, int which) {
    const Words first = word_at(words, IQ2_XS_CODES + 8 * group) >> 8 * which;
    const Words second = word_at(words, IQ2_XS_CODES + 8 * group + 4) << 8 * (1 - which);
    return reordered((first & 0x00FF00FF) | (second & 0xFF00FF00), 0x03010200);
}

NOT_INLINE void iq2_xs_indices(const Words *words, Indices *out) {
    FOR_EACH_INDEX_WORD(IQ2_XS, i)
        set_indices(out + i, IQ2_XS_ENTRIES, bytes_of_shorts(words, i, 0), bytes_of_shorts(words, i, 1));
}

INLINE void iq2_xs(const Source *source, unsigned group, Group *out) {
    READ_GROUP(IQ2_XS, source, group, out);
    apply_signs(with_eighth_signs(bytes_of_shorts(source->words, group, 1) >> 1), out);
    nibble_scales(source->words, IQ2_XS_SCALE, IQ2_XS_SUB_SCALES + group, out);
}
CODEBOOK_FORMAT(IQ2_XS, iq2_xs, .code_bits = 8, .run = 16, .zero = 128);

NOT_INLINE void iq2_s_indices(const Words *words, Indices *out) {
    FOR_EACH_INDEX_WORD(IQ2_S, i) {
        const Words high = spread(bits_of(words, IQ2_S_HIGH_BITS + i, 0, 8), 0, 2);
        set_indices(out + i, IQ2_S_ENTRIES, word_at(words, IQ2_S_CODES + 4 * i), high);
    }
}

INLINE void iq2_s(const Source *source, unsigned group, Group *out) {
    READ_GROUP(IQ2_S, source, group, out);
    apply_signs(word_at(source->words, IQ2_S_SIGNS + 4 * group), out);
    nibble_scales(source->words, IQ2_S_SCALE, IQ2_S_SUB_SCALES + group, out);
}
CODEBOOK_FORMAT(IQ2_S, iq2_s, .code_bits = 8, .run = 16, .zero = 128);

NOT_INLINE void iq3_xxs_indices(const Words *words, Indices *out) {
    FOR_EACH_INDEX_WORD(IQ3_XXS, i)
        set_indices(out + i, IQ3_XXS_ENTRIES, word_at(words, IQ3_XXS_CODES + 4 * i), each_lane(0));
}

INLINE void iq3_xxs(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    READ_GROUP(IQ3_XXS, source, group, out);
    signs_and_scale(word_at(words, IQ3_XXS_SIGNS + 4 * group), half_at(words, IQ3_XXS_SCALE) / 4, out);
}
CODEBOOK_FORMAT(IQ3_XXS, iq3_xxs, .code_bits = 8, .run = 32, .zero = 128);

NOT_INLINE void iq3_s_indices(const Words *words, Indices *out) {
    FOR_EACH_INDEX_WORD(IQ3_S, i) {
        const Words high = spread(bits_of(words, IQ3_S_HIGH_BITS, 4 * i, 4), 0, 1);
        set_indices(out + i, IQ3_S_ENTRIES, word_at(words, IQ3_S_CODES + 4 * i), high);
    }
}

INLINE void iq3_s(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    READ_GROUP(IQ3_S, source, group, out);
    apply_signs(word_at(words, IQ3_S_SIGNS + 4 * group), out);
    out->scales[0] =
        odd_multiple(half_at(words, IQ3_S_SCALE), bits_of(words, IQ3_S_SUB_SCALES, 4 * group, 4));
}
CODEBOOK_FORMAT(IQ3_S, iq3_s, .code_bits = 8, .run = 32, .zero = 128);

// A weight of IQ1 is (value + 1/8) * scale, or (value - 1/8) * scale if the shift's sign is set.

NOT_INLINE void iq1_s_indices(const Words *words, Indices *out) {
    FOR_EACH_INDEX_WORD(IQ1_S, i) {
        const Words high = spread(bits_of(words, IQ1_S_HIGH_BITS + 2 * i, 0, 16), 0, 3);
        set_indices(out + i, IQ1_S_ENTRIES, word_at(words, IQ1_S_CODES + 4 * i), high);
    }
}

INLINE void iq1_s(const Source *source, unsigned group, Group *out) {
    READ_GROUP(IQ1_S, source, group, out);
    const Words high = bits_of(source->words, IQ1_S_HIGH_BITS + 2 * group, 0, 16);
    out->scales[0] = odd_multiple(half_at(source->words, IQ1_S_SCALE), high >> 12 & 7);
    out->shifts[0] = out->scales[0] * (-0.875f - 0.25f * to_floats(high >> 15));
}
CODEBOOK_FORMAT(IQ1_S, iq1_s, .code_bits = 2, .run = 32, .formula = WITH_OFFSET);

INLINE Words iq1_m_nibbles(const Words *words, unsigned group) {
    return spread(bits_of(words, IQ1_M_HIGH_BITS + 2 * group, 0, 16), 0, 4);
}

NOT_INLINE void iq1_m_indices(const Words *words, Indices *out) {
    FOR_EACH_INDEX_WORD(IQ1_M, i)
        set_indices(out + i, IQ1_M_ENTRIES, word_at(words, IQ1_M_CODES + 4 * i), iq1_m_nibbles(words, i));
}

// Each entry has a shift of its own, so a code counts eighths: 8 * (value + 1), and 2 more for a shift up.
INLINE void iq1_m(const Source *source, unsigned group, Group *out) {
    const Words *words = source->words;
    READ_GROUP(IQ1_M, source, group, out);
    const Words shifts = in_each_byte(~iq1_m_nibbles(words, group), 3, 1, 1);
    FOR_EACH_WORD(i) out->codes[i] = out->codes[i] << 3 | reordered(shifts, i / 2 * EACH_BYTE);

    Words scale_bits = each_lane(0);
    UNROLLED for (int i = 0; i < 4; i++)
        scale_bits |= bits_of(words, IQ1_M_SUB_SCALES + 2 * i, 12, 4) << 4 * i;
    FOR_EACH_HALF(half) {
        const Words sub_scale =
            bits_of(words, IQ1_M_SUB_SCALES + group / 2 * 2, group % 2 * 6 + 3 * half, 3);
        out->scales[half] = odd_multiple(from_halves(scale_bits) / 8, sub_scale);
    }
}
CODEBOOK_FORMAT(IQ1_M, iq1_m, .code_bits = 5, .run = 16, .zero = 9);
