// Vectors of 32-bit lanes. avx512.h and avx2.h have all that differs between the two instruction sets.
#pragma once
#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "experts.h"

#define INLINE static inline __attribute__((always_inline))
#define NOT_INLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 32")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif
enum { VECTOR_BYTES = 4 * LANES, LINE_BYTES = 64, EACH_BYTE = 0x01010101 };

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t SignedWords __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));

INLINE size_t rounded_up(size_t count, size_t multiple) {
    return (count + multiple - 1) / multiple * multiple;
}

INLINE __m128i load16(const void *at) { return _mm_loadu_si128(at); }
INLINE __m256i load32(const void *at) { return _mm256_loadu_si256(at); }
INLINE Words each_lane(uint32_t word) { return (Words){0} + word; }
INLINE Floats to_floats(Words integers) { return __builtin_convertvector((SignedWords)integers, Floats); }

// The first or the second of the two bfloat16 values in each lane.
INLINE Floats from_bfloat16(Words pairs, int which) {
    return (Floats)(which ? pairs & 0xFFFF0000 : pairs << 16);
}

INLINE Words load_words(const void *at) {
    Words words;
    memcpy(&words, at, sizeof words);
    return words;
}

INLINE Words lane_numbers(void) {
    return load_words((const uint32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
}

INLINE float total_of_eight(__m256 eight) {
    const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

// Four 16-bit integers of a token: their high bytes and their low, or else the even two and the odd two.
typedef struct {
    int32_t first, second;
} FourValues;

#ifdef __AVX512F__
#include "avx512.h"
#else
#include "avx2.h"
#endif

// The floats whose fp16 bits are the low half of each lane.
INLINE Floats from_halves(Words halves) { return widened_halves(low_halves(halves), 0); }
