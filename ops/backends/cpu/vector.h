// Sixteen floats, in one AVX-512 register or two of AVX2. Nothing else depends on which.
#pragma once
#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define INT4_LEVELS _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define FP4_LEVELS _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  // doubled

// It stays finite, so that a block of zeros is zero under any scale.
static float mxfp4_scale(int exponent) {
    return __builtin_ldexpf(1, (exponent < 254 ? exponent : 254) - 127);
}

INLINE __m128i load16(const void *at) { return _mm_loadu_si128(at); }
INLINE __m256i load32(const void *at) { return _mm256_loadu_si256(at); }
INLINE __m256i twice(const void *at) { return _mm256_broadcastsi128_si256(load16(at)); }

INLINE float total_of_eight(__m256 eight) {
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

#ifdef __AVX512F__

enum { TILE_ROWS = 4, TILE_TOKENS = 4 };  // as many sums as leave registers for their operands
enum { INTEGERS_PAY = 0 };
typedef __m512 Vector;
typedef struct {
    Vector first, second;
} Piece;

INLINE Vector splat(float value) { return _mm512_set1_ps(value); }
INLINE Vector halves(float low, float high) { return _mm512_mask_mov_ps(splat(low), 0xFF00, splat(high)); }
INLINE Vector load(const void *at) { return _mm512_loadu_ps(at); }
INLINE void store(float *at, Vector v) { _mm512_storeu_ps(at, v); }
INLINE Vector add(Vector a, Vector b) { return a + b; }
INLINE Vector times(Vector a, Vector b) { return a * b; }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float total(Vector v) { return _mm512_reduce_add_ps(v); }
INLINE Vector from_int8(__m128i bytes) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes)); }
INLINE Vector from_float16(__m256i halves) { return _mm512_cvtph_ps(halves); }

// The even columns of 32, then the odd.
INLINE Piece from_bfloat16(const void *at) {
    __m512i pairs = _mm512_loadu_si512(at);
    return (Piece){(Vector)_mm512_slli_epi32(pairs, 16), (Vector)(pairs & _mm512_set1_epi32(~0xFFFF))};
}

// Values 256 times too small: the bits of an e4m3 are those of a float16, less the exponent's highest.
INLINE Piece from_e4m3(const void *at) {
    __m512i halves = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load32(at)), 7) & _mm512_set1_epi16(~0x4000);
    return (Piece){from_float16(_mm512_castsi512_si256(halves)),
                   from_float16(_mm512_extracti64x4_epi64(halves, 1))};
}

INLINE Piece looked_up(const void *at, Vector table) {
    __m512i bytes = _mm512_cvtepu8_epi32(load16(at));
    return (Piece){_mm512_permutexvar_ps(bytes, table),
                   _mm512_permutexvar_ps(_mm512_srli_epi32(bytes, 4), table)};
}

// The low nibbles of 16 bytes, then the high. Each is levels[nibble] * scale + offset.
INLINE Piece from_nibbles(const void *at, __m128i levels, Vector scale, const float *offset) {
    if (!offset) return looked_up(at, from_int8(levels) * scale);
    return looked_up(at, multiply_add(from_int8(levels), scale, splat(*offset)));
}

static Vector MXFP4_VALUES[256];  // FP4_LEVELS, under each scale

__attribute__((constructor)) static void fill_mxfp4_values(void) {
    for (int i = 1; i < 256; i++) MXFP4_VALUES[i] = from_int8(FP4_LEVELS) * mxfp4_scale(i);
}

INLINE Piece from_mxfp4(const void *at, uint8_t exponent) { return looked_up(at, MXFP4_VALUES[exponent]); }

// Which nibble each place of that piece holds: a byte's number, plus 16 for its high one.
INLINE int mxfp4_nibble(int place) { return place; }

// The low or the high nibbles of 32 bytes. Each is nibble * scale + offset.
INLINE Piece nibbles_of(const uint8_t *at, int high, float scale, float offset) {
    Piece first = from_nibbles(at, INT4_LEVELS, splat(scale), &offset);
    Piece second = from_nibbles(at + 16, INT4_LEVELS, splat(scale), &offset);
    return high ? (Piece){first.second, second.second} : (Piece){first.first, second.first};
}

#else

enum { TILE_ROWS = 2, TILE_TOKENS = 3 };
enum { INTEGERS_PAY = 1 };
typedef struct {
    __m256 low, high;
} Vector;
typedef struct {
    Vector first, second;
} Piece;

INLINE Vector halves(float low, float high) { return (Vector){_mm256_set1_ps(low), _mm256_set1_ps(high)}; }
INLINE Vector splat(float value) { return halves(value, value); }
INLINE Vector load(const void *at) {
    return (Vector){(__m256)load32(at), (__m256)load32((const char *)at + 32)};
}
INLINE void store(float *at, Vector v) { _mm256_storeu_ps(at, v.low), _mm256_storeu_ps(at + 8, v.high); }
INLINE Vector add(Vector a, Vector b) { return (Vector){a.low + b.low, a.high + b.high}; }
INLINE Vector times(Vector a, Vector b) { return (Vector){a.low * b.low, a.high * b.high}; }

INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return (Vector){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

INLINE float total(Vector v) { return total_of_eight(v.low + v.high); }

INLINE Vector from_int8(__m128i bytes) {
    __m256i low = _mm256_cvtepi8_epi32(bytes), high = _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8));
    return (Vector){_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)};
}

INLINE Vector from_float16(__m256i halves) {
    __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    return (Vector){_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)};
}

INLINE Piece from_bfloat16(const void *at) {
    __m256i low = load32(at), high = load32((const char *)at + 32), mask = _mm256_set1_epi32(~0xFFFF);
    return (Piece){
        {(__m256)_mm256_slli_epi32(low, 16), (__m256)_mm256_slli_epi32(high, 16)},
        {(__m256)(low & mask), (__m256)(high & mask)},
    };
}

INLINE Piece from_nibbles(const void *at, __m128i levels, Vector scale, const float *offset) {
    __m128i bytes = load16(at), mask = _mm_set1_epi8(15);
    Vector low = from_int8(_mm_shuffle_epi8(levels, bytes & mask));
    Vector high = from_int8(_mm_shuffle_epi8(levels, _mm_srli_epi16(bytes, 4) & mask));
    if (!offset) return (Piece){times(low, scale), times(high, scale)};
    return (Piece){multiply_add(low, scale, splat(*offset)), multiply_add(high, scale, splat(*offset))};
}

// FP4_LEVELS under each scale, as the low and high bytes of a bfloat16.
static uint8_t MXFP4_BYTES[256][2][16];

__attribute__((constructor)) static void fill_mxfp4_bytes(void) {
    for (int i = 1; i < 256; i++) {
        union {
            float values[16];
            uint8_t bytes[16][4];
        } all;
        store(all.values, times(from_int8(FP4_LEVELS), splat(mxfp4_scale(i))));
        for (int code = 0; code < 16; code++)
            MXFP4_BYTES[i][0][code] = all.bytes[code][2], MXFP4_BYTES[i][1][code] = all.bytes[code][3];
    }
}

INLINE Piece from_mxfp4(const void *at, uint8_t exponent) {
    __m256i codes = _mm256_srlv_epi64(twice(at), _mm256_setr_epi64x(0, 0, 4, 4)) & _mm256_set1_epi8(15);
    __m256i low = _mm256_shuffle_epi8(twice(MXFP4_BYTES[exponent][0]), codes);
    __m256i high = _mm256_shuffle_epi8(twice(MXFP4_BYTES[exponent][1]), codes);
    __m256i values[] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    return from_bfloat16(values);
}

INLINE int mxfp4_nibble(int place) { return place / 16 + place % 4 * 2 + (place & 8) + (place & 4) * 4; }

INLINE Vector sixteen_e4m3(const void *at) {
    return from_float16(_mm256_slli_epi16(_mm256_cvtepi8_epi16(load16(at)), 7) & _mm256_set1_epi16(~0x4000));
}

INLINE Piece from_e4m3(const void *at) {
    return (Piece){sixteen_e4m3(at), sixteen_e4m3((const char *)at + 16)};
}

// A high nibble is left where it is, and its scale makes up for that.
INLINE __m256 eight_nibbles(const uint8_t *at, int high) {
    __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)at));
    return _mm256_cvtepi32_ps(bytes & _mm256_set1_epi32(high ? 0xF0 : 15));
}

INLINE Piece nibbles_of(const uint8_t *at, int high, float scale, float offset) {
    Vector first = {eight_nibbles(at, high), eight_nibbles(at + 8, high)};
    Vector second = {eight_nibbles(at + 16, high), eight_nibbles(at + 24, high)};
    Vector step = times(splat(scale), splat(high ? 0.0625f : 1));
    return (Piece){multiply_add(first, step, splat(offset)), multiply_add(second, step, splat(offset))};
}

#endif
