// Four-bit rows times tokens in 16-bit integers, a span of 64 columns at a time. Without AVX-512's look-up of
// floats, making a float of each weight takes longer than reading it.
#pragma once
#include <math.h>

#include "ggml_rows.h"

enum { SPAN = 2 * PIECE, INTEGER_TOKENS = 4 };

// Each half of a vector belongs to one of a span's two pieces.
typedef struct {
    __m256i parts[4];
} Words;

// A token's values are word * step. Each piece has its own step, so an outlier coarsens no other.
typedef struct {
    Words words;
    __m256 step, sums;  // what the weights' offsets multiply
} TokenSpan;

// Each weight is word * scale + offset. The first of a Q4_K block's spans has all eight of its offsets.
typedef struct {
    Words words;
    __m256 scale, offset;
} WeightSpan;

typedef struct {
    const uint8_t *codes, *exponents;
    const float *scales, *offsets;
} Row;

#define EACH_INTEGER_FORMAT(DO) DO(INT4) DO(MX) DO(NVFP4) DO(MXFP4) DO(Q4_K)
#define OR_IS(name) || table->format == name

// The steps are finer than either 16-bit type, but not than float32.
INLINE int multiplies_integers(const Table *table, Type tokens) {
    if (!INTEGERS_PAY || tokens == FLOAT32 || table->columns % SPAN) return 0;
    if (table->format == INT4) return __builtin_popcount(table->group) == 1 || table->group == table->columns;
    if (table->format == MX) return table->scale.column == 1;
    return 0 EACH_INTEGER_FORMAT(OR_IS);
}

// A level lands in a word's high byte, so it is 256 times too large.
INLINE Words fp4_words(__m256i bytes) {
    const __m256i levels = _mm256_broadcastsi128_si256(FP4_LEVELS), nibble = _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(levels, bytes & nibble), odd = _mm256_set1_epi16(~255);
    const __m256i high = _mm256_shuffle_epi8(levels, _mm256_srli_epi16(bytes, 4) & nibble);
    return (Words){{_mm256_slli_epi16(low, 8), _mm256_slli_epi16(high, 8), low & odd, high & odd}};
}

INLINE Words words_at(Format format, const uint8_t *at) {
    if (format == MXFP4) return fp4_words(_mm256_set_m128i(load16(at + 18), load16(at + 1)));
    if (format == Q4_K) {  // the second piece is the high nibbles, left 16 times too large
        const __m256i mask = _mm256_set_m128i(_mm_set1_epi16(0xF0), _mm_set1_epi16(15));
        const __m256i first = twice(at), second = twice(at + 16);
        return (Words){{first & mask, _mm256_srli_epi16(first, 8) & mask, second & mask,
                        _mm256_srli_epi16(second, 8) & mask}};
    }
    const __m256i bytes = load32(at), mask = _mm256_set1_epi16(15);
    if (format != INT4) return fp4_words(bytes);
    return (Words){{bytes & mask, _mm256_srli_epi16(bytes, 4) & mask, _mm256_srli_epi16(bytes, 8) & mask,
                    _mm256_srli_epi16(bytes, 12)}};
}

// Which column of its piece one of a part's eight words holds.
INLINE int column_of_word(Format format, int part, int word) {
    if (format == MXFP4) return 2 * word + part / 2 + part % 2 * 16;
    if (format == Q4_K) return 2 * word + part % 2 + part / 2 * 16;
    return 4 * word + part;
}

static void round_token(const float *values, const Table *table, TokenSpan *out) {
    const Format format = table->format;
    for (int piece = 0; piece < table->columns / PIECE; piece++, values += PIECE) {
        float largest = 0, zero_or_nan = 0;
        for (int i = 0; i < PIECE; i++)
            largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest, zero_or_nan += 0 * values[i];
        const float step = largest / INT16_MAX + zero_or_nan, inverse = step > 1e-37f ? 1 / step : 0;
        const int half = piece % 2, excess = format == INT4 ? 1 : format != Q4_K ? 256 : half ? 16 : 1;
        TokenSpan *span = out + piece / 2;
        int sum = 0;
        for (int part = 0; part < 4; part++) {
            int16_t words[8];
            for (int i = 0; i < 8; i++)
                sum += words[i] =
                    _mm_cvt_ss2si(_mm_set_ss(values[column_of_word(format, part, i)] * inverse));
            memcpy((__m128i *)&span->words.parts[part] + half, words, sizeof words);
        }
        for (int i = 4 * half; i < 4 * half + 4; i++) span->step[i] = step / excess, span->sums[i] = 0;
        if (format == Q4_K) out[piece / 8 * 4].sums[piece % 8] = step * sum;
        else span->sums[4 * half] = step * sum;
    }
}

// `scratch` has room for a float for each 16 columns.
INLINE Row open_row(Format format, const Table *table, int expert, int row, float *scratch) {
    const uint8_t *codes = row_of(&table->codes, expert, row);
    if (format == MXFP4) return (Row){codes, codes};
    if (format == Q4_K) {
        for (int block = 0; block < table->columns / 256; block++)
            block_scales(Q4_K, codes + block * block_bytes(Q4_K), scratch + 16 * block);
        return (Row){codes, .scales = scratch, scratch + 8};
    }
    prefetch(row_of(&table->scale, expert, row), 1);
    if (format == MX) return (Row){codes, row_of(&table->scale, expert, row)};
    const int group = format == NVFP4 ? 16 : table->group, groups = (table->columns + group - 1) / group;
    widen(&table->scale, expert, row, groups, scratch);
    if (format == INT4) offsets_of(table, 4, expert, row, groups, scratch, scratch + groups);
    return (Row){codes, .scales = scratch, scratch + groups};
}

static float MXFP4_SCALES[256];

__attribute__((constructor)) static void fill_mxfp4_scales(void) {
    for (int i = 1; i < 256; i++) MXFP4_SCALES[i] = mxfp4_scale(i);
}

INLINE __m256 one_for_each_piece(const float *two) {
    const __m256i places = _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1);
    return _mm256_permutevar_ps((__m256)_mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)two)), places);
}

// The `i`th span of a block of 256 columns.
INLINE WeightSpan span_of(Format format, const Table *table, Row row, size_t block, int i) {
    const size_t span = 4 * block + i;
    const uint8_t *at = format == Q4_K ? row.codes + block * block_bytes(Q4_K) + 16 + 32 * i
                                       : row.codes + span * (format == MXFP4 ? 2 * block_bytes(MXFP4) : 32);
    if (i % 2 == 0 || (i == 3 && format >= Q4_0)) prefetch(at, 1);
    const Words words = words_at(format, at);
    if (format == Q4_K)
        return (WeightSpan){words, one_for_each_piece(row.scales + 16 * block + 2 * i),
                            (__m256)load32(row.offsets + 16 * block)};
    if (format == NVFP4) {
        const __m256i places = _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3);
        return (WeightSpan){words, _mm256_permutevar_ps((__m256)twice(row.scales + 4 * span), places)};
    }
    if (format != INT4) {
        const int stride = format == MX ? 1 : block_bytes(MXFP4);
        const float first = MXFP4_SCALES[row.exponents[2 * span * stride]];
        const float second = MXFP4_SCALES[row.exponents[(2 * span + 1) * stride]];
        return (WeightSpan){words, _mm256_blend_ps(_mm256_set1_ps(first), _mm256_set1_ps(second), 0xF0)};
    }
    if (table->group == PIECE)
        return (WeightSpan){words, one_for_each_piece(row.scales + 2 * span),
                            one_for_each_piece(row.offsets + 2 * span)};
    const size_t group = span >> (26 - __builtin_clz(table->group - 1));  // span * SPAN / group
    return (WeightSpan){words, _mm256_set1_ps(row.scales[group]), _mm256_set1_ps(row.offsets[group])};
}

// The row times each of `count` tokens.
INLINE void integer_row(Format format, const Table *table, Row row, const TokenSpan **tokens, int count,
                        float *out) {
    const size_t spans = table->columns / SPAN;
    __m256 products[INTEGER_TOKENS] = {0}, offsets[INTEGER_TOKENS] = {0};
    for (size_t block = 0; 4 * block < spans; block++) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            if (format != Q4_K && 4 * block + i == spans) break;
            const WeightSpan weights = span_of(format, table, row, block, i);
            for (int t = 0; t < count; t++) {
                const TokenSpan *token = tokens[t] + 4 * block + i;
                __m256i sum = _mm256_setzero_si256();
                for (int part = 0; part < 4; part++)
                    sum = _mm256_add_epi32(
                        sum, _mm256_madd_epi16(weights.words.parts[part], token->words.parts[part]));
                products[t] =
                    _mm256_fmadd_ps(_mm256_cvtepi32_ps(sum), weights.scale * token->step, products[t]);
                if (format == INT4 || (format == Q4_K && i == 0))
                    offsets[t] = _mm256_fmadd_ps(weights.offset, token->sums, offsets[t]);
            }
        }
    }
    for (int t = 0; t < count; t++) out[t] = total_of_eight(products[t] + offsets[t]);
}
