// Integers and FP4, whose scales and zero points are tensors of their own.
#pragma once
#include "integer_product.h"

// A byte has an even column in its low nibble, and the next in its high. So a word gives the even columns
// of eight and then the odd, and the tokens are put in that order.
#define NIBBLE_FORMAT(name, decoder, ...) \
    QUANTISED_FORMAT(name, decoder, .panel_bytes = PANEL_COLUMNS / 2, .evens_first = 1, __VA_ARGS__)
#define BYTE_FORMAT(name, decoder, ...) \
    QUANTISED_FORMAT(name, decoder, .panel_bytes = PANEL_COLUMNS, __VA_ARGS__)

// The `i`th four codes of a group. Any bits follow each.
INLINE Words paired_nibbles(const Source *source, unsigned group, int i) {
    return source->words[4 * group + i / 2] >> i % 2 * 4;
}

static void read_fp4_scales(Place place, Scratch *scratch, Source *source) {
    source->scale_words = transposed_rows(source->table, &source->table->scale, place, scratch);
}

INLINE void mx(const Source *source, unsigned group, Group *out) {
    FOR_EACH_WORD(i) out->codes[i] = levels_of(fp4_codes(), paired_nibbles(source, group, i));
    const Words exponent = bits_of(source->scale_words, source->first_group + group, 0, 8);
    out->scales[0] = (Floats)((Words)fp4_scale(exponent) | (Words)(exponent == 255));  // E8M0's NaN
}
NIBBLE_FORMAT(MX, mx, .code_bits = 5, .run = 32, .zero = FP4_ZERO, .unrolled = 1,
              .read_scales = read_fp4_scales);

// Turns the e4m3 in the high byte of each 16 bits into an fp16 that is 256 times too small.
INLINE Words e4m3_as_halves(Words word) {
    const Words bits = (word & 0x80008000) | (word >> 1 & 0x3F803F80);
    return bits | ((bits + 0x00800080) & 0x40004000);  // only NaN's seven ones carry into the exponent
}

INLINE void nvfp4(const Source *source, unsigned group, Group *out) {
    FOR_EACH_WORD(i) out->codes[i] = levels_of(fp4_codes(), paired_nibbles(source, group, i));
    const Words stored = source->scale_words[(source->first_group + group) / 2];
    FOR_EACH_HALF(half) {
        const Words halves = e4m3_as_halves(half ? stored : stored << 8);
        out->scales[half] = from_halves(halves >> group % 2 * 16) * 128;  // the levels are doubled
    }
}
NIBBLE_FORMAT(NVFP4, nvfp4, .code_bits = 5, .run = 16, .zero = FP4_ZERO, .unrolled = 2,
              .read_scales = read_fp4_scales);

// The room for a tile's scales as floats. Whole words are widened, so there may be three too many.
INLINE size_t widened_bytes(const Table *table) {
    return rounded_up((table->scale.columns + 3) * sizeof(Floats), LINE_BYTES);
}

INLINE void widen_scales(const Words *stored, Type type, int count, Floats *out) {
    if (type == FLOAT32) {
        for (int i = 0; i < count; i++) out[i] = (Floats)stored[i];
        return;
    }
    for (int i = 0; i < count; i += 2) {
        const Words two = stored[i / 2];
        FOR_EACH_HALF(half)
            out[i + half] = type == FLOAT16 ? from_halves(two >> 16 * half) : from_bfloat16(two, half);
    }
}

// Rows that share an element each have a copy of it, and take their own bits.
INLINE void widen_zeros(const Words *stored, View view, int bits, Floats *out) {
    const Words own_bits = (lane_numbers() & (view.rows_each - 1)) * bits;
    const uint32_t mask = (1 << bits) - 1;
    if (view.type == INT32) {
        for (int i = 0; i < view.columns; i++) out[i] = to_floats(stored[i] >> own_bits & mask);
        return;
    }
    for (int i = 0; i < view.columns; i += 4) {
        const Words four = stored[i / 4] >> own_bits;
        UNROLLED for (int j = 0; j < 4; j++) out[i + j] = to_floats(four >> 8 * j & mask);
    }
}

// Widens a tile's scales and zero points to floats.
static void read_integer_scales(Place place, Scratch *scratch, Source *source) {
    const Table *table = source->table;
    const int count = table->scale.columns;
    const int bits = 8 * table->format->panel_bytes / PANEL_COLUMNS;
    Floats *scales = take(scratch, widened_bytes(table));
    Floats *zeros = take(scratch, widened_bytes(table));
    widen_scales(transposed_rows(table, &table->scale, place, scratch), table->scale.type, count, scales);
    if (table->zero.data) {
        widen_zeros(transposed_rows(table, &table->zero, place, scratch), table->zero, bits, zeros);
    } else {
        for (int i = 0; i < count; i++) zeros[i] = splat(1 << (bits - 1));
    }
    scales[count] = zeros[count] = splat(0);  // for a row that ends in half a group
    source->scales = scales;
    source->zeros = zeros;
    source->scales_per_16 = UINT32_MAX / (table->group / 16) + UINT64_C(1);
}

INLINE void integer_scales(const Source *source, unsigned group, Group *out) {
    FOR_EACH_HALF(half) {
        const uint64_t sixteens = 2 * (source->first_group + group) + half;
        const size_t index = sixteens * source->scales_per_16 >> 32;
        out->scales[half] = source->scales[index];
        out->shifts[half] = source->zeros[index];
    }
}

#define INTEGER_FIELDS .formula = WITH_ZERO, .unrolled = 1, .read_scales = read_integer_scales

INLINE void int4(const Source *source, unsigned group, Group *out) {
    FOR_EACH_WORD(i) out->codes[i] = in_each_byte(paired_nibbles(source, group, i), 0, 4, 0);
    integer_scales(source, group, out);
}
NIBBLE_FORMAT(INT4, int4, .code_bits = 4, .run = 32, INTEGER_FIELDS);
NIBBLE_FORMAT(INT4_BY_16, int4, .code_bits = 4, .run = 16, INTEGER_FIELDS);

INLINE void int8(const Source *source, unsigned group, Group *out) {
    const uint32_t flip = source->table->is_signed * 0x80808080;  // adds 128
    FOR_EACH_WORD(i) out->codes[i] = source->words[8 * group + i] ^ flip;
    integer_scales(source, group, out);
}
BYTE_FORMAT(INT8, int8, .code_bits = 8, .run = 32, INTEGER_FIELDS);
BYTE_FORMAT(INT8_BY_16, int8, .code_bits = 8, .run = 16, INTEGER_FIELDS);
