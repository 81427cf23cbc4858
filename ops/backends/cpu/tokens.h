// Preparing a token for a table.
//
// For a quantised table, a token is rounded to 16-bit integers, with a step for each GROUP columns. If the
// steps are too coarse for the token's type, as when an outlier sets that of its neighbours, what is left
// over is rounded in turn. That gives a further term, which is multiplied like another token. Tokens in
// bfloat16 seldom take two terms, those in float16 often, and those in float32 always. Each term takes 24
// bits off an outlier, so MOST_TERMS are enough for one that is 1e20 times its neighbours.
#pragma once
#include <float.h>

#include "format.h"

enum { MOST_TERMS = 4 };
enum { LARGEST_INTEGER = 127 * 256 + 127 };  // that two signed bytes can stand for

// What a run's codes need beside their products, by the format's Formula.
typedef union {
    int32_t start;  // SYMMETRIC: the integers' sum times minus the format's zero
    float sum;      // otherwise: the integers' sum
} Correction;

typedef struct {
    FourValues integers[GROUP / 4];
    float step;
    Correction corrections[GROUP / 16];  // for each run
} TokenGroup;

INLINE int groups_of(const Table *table) { return (table->columns + GROUP - 1) / GROUP; }

// The room that a prepared token takes.
static size_t token_bytes(const Table *table) {
    const size_t each_group = table->format->run ? MOST_TERMS * sizeof(TokenGroup) : GROUP * sizeof(float);
    return rounded_up(groups_of(table) * each_group, LINE_BYTES);
}

// The step that makes a group's largest value LARGEST_INTEGER. It is NaN if a value is not finite, and 0 if
// all are zero.
INLINE float step_of(const float *values) {
    __m256i eight = _mm256_setzero_si256();  // magnitudes, which compare as their bits do
    UNROLLED for (int i = 0; i < GROUP; i += 8)
        eight = _mm256_max_epi32(eight, load32(values + i) & _mm256_set1_epi32(INT32_MAX));
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    const uint32_t largest = _mm_cvtsi128_si32(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xB1)));
    if (largest == 0) return 0;
    if (largest >= 0x7F800000) return NAN;
    return MOST(as_float(largest) / LARGEST_INTEGER, FLT_MIN);
}

INLINE float inverse_of(float step) { return step > 0 ? 1 / step : 0; }

INLINE Correction correction_of(const Format *format, int32_t integer_sum) {
    if (format->formula == SYMMETRIC) return (Correction){.start = -format->zero * integer_sum};
    return (Correction){.sum = integer_sum};
}

// Arranges sixteen integers as four FourValues.
INLINE __m256i as_four_values(const Format *format, __m256i integers) {
    if (!multiplies_bytes(format->code_bits)) {
        const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
        return _mm256_shuffle_epi8(integers, _mm256_broadcastsi128_si256(order));
    }
    const __m256i bytes = _mm256_add_epi16(integers, _mm256_set1_epi16(128)) ^ _mm256_set1_epi16(128);
    const __m128i order = _mm_setr_epi8(1, 3, 5, 7, 0, 2, 4, 6, 9, 11, 13, 15, 8, 10, 12, 14);
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
}

// Rounds a group by the step that it has been given.
INLINE void round_group(const Format *format, const float *values, TokenGroup *group) {
    const float inverse = inverse_of(group->step);
    __m256i pair_sums[2];
    FOR_EACH_HALF(half) {
        const __m256i first = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 16 * half) * inverse);
        const __m256i second = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 16 * half + 8) * inverse);
        __m256i integers = _mm256_permute4x64_epi64(_mm256_packs_epi32(first, second), 0xD8);
        if (format->evens_first) {
            const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            integers = _mm256_shuffle_epi8(integers, _mm256_broadcastsi128_si256(order));
        }
        _mm256_storeu_si256((__m256i *)group->integers + half, as_four_values(format, integers));
        pair_sums[half] = _mm256_madd_epi16(integers, _mm256_set1_epi16(1));
    }
    const __m256i eight = _mm256_add_epi32(_mm256_unpacklo_epi32(pair_sums[0], pair_sums[1]),
                                           _mm256_unpackhi_epi32(pair_sums[0], pair_sums[1]));
    const __m128i four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    const __v4si sums = (__v4si)_mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
    group->corrections[0] = correction_of(format, format->run == GROUP ? sums[0] + sums[1] : sums[0]);
    group->corrections[1] = correction_of(format, sums[1]);
}

// Rounds the values to one term. Gives the root mean square of its steps, less those of 0.
static float round_term(const Table *table, const float *values, TokenGroup *term) {
    const Format format = *table->format;
    const int groups = groups_of(table);
    double squares = 0;
    int nonzero = 0;
    for (int i = 0; i < groups; i++) {
        term[i].step = step_of(values + i * GROUP);
        squares += (double)term[i].step * term[i].step;
        nonzero += term[i].step != 0;
    }
    for (int i = 0; i < groups; i++) round_group(&format, values + i * GROUP, term + i);
    return sqrt(squares / MOST(nonzero, 1));
}

// Gives what a term lacks of the values that it was rounded from.
static void left_over(const Table *table, const float *values, const TokenGroup *term, float *out) {
    for (int group = 0; group < groups_of(table); group++) {
        const float step = term[group].step;
        for (int i = group * GROUP; i < (group + 1) * GROUP; i++)
            out[i] = __builtin_fmaf(-__builtin_rintf(values[i] * inverse_of(step)), step, values[i]);
    }
}

// Whether a step is small beside most of the values that are not zero. Their length would be no measure,
// since an outlier that sets it may meet weights of zero, and then the rest are all that counts.
static int is_fine_enough(const float *values, int count, float step, Type precision) {
    if (!(step > 0)) return 1;  // nothing was left to round, or the result is NaN whatever is done
    // A step is then finer than either 16-bit type's own, and for float32 far within its tolerance.
    const float limit = step * (precision == BFLOAT16 ? 0x1p8f : precision == FLOAT16 ? 0x1p12f : 0x1p20f);
    Words balance = each_lane(0);
    for (int i = 0; i < count; i += LANES) {
        const Floats magnitudes = (Floats)(load_words(values + i) & INT32_MAX);
        balance += (Words)(magnitudes > 0) - 2 * (Words)(magnitudes > limit);  // true is -1
    }
    return total(to_floats(balance)) > 0;
}

static void copy_in_order(const Format *format, const float *values, int count, float *restrict out) {
    if (!format->evens_first) {
        memcpy(out, values, count * sizeof(float));
        return;
    }
    for (int start = 0; start < count; start += GROUP)
        for (int i = 0; i < GROUP / 2; i++) {
            out[start + i] = values[start + 2 * i];
            out[start + GROUP / 2 + i] = values[start + 2 * i + 1];
        }
}

// `values` has room for whole groups. `out` has room for `token_bytes`.
static Token prepare_token(const Table *table, float *values, Type precision, Scratch scratch, void *out) {
    const int count = groups_of(table) * GROUP;
    memset(values + table->columns, 0, (count - table->columns) * sizeof(float));
    if (!table->format->run) {
        copy_in_order(table->format, values, count, out);
        return (Token){out, 1};
    }
    float *room = take(&scratch, count * sizeof(float));
    const float *rest = values;
    for (int terms = 1;; terms++) {
        TokenGroup *term = (TokenGroup *)out + (terms - 1) * groups_of(table);
        const float step = round_term(table, rest, term);
        if (terms == MOST_TERMS || is_fine_enough(values, count, step, precision))
            return (Token){out, terms};
        left_over(table, rest, term, room);
        rest = room;
    }
}
