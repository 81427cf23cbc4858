// The vector operations in AVX2. avx512.h says what each one does.
#pragma once

enum { FLOAT_ROWS = 2, FLOAT_TOKENS = 4 };
enum { FEW_TERMS = 1 };

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE float total(Floats values) { return total_of_eight(values); }

INLINE __m256i low_halves(Words words) {
    const __m256i packed = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi64x(0x0D0C090805040100));
    return _mm256_permute4x64_epi64(packed, 0x08);
}

INLINE Floats widened_halves(__m256i halves, int which) {
    return _mm256_cvtph_ps(which ? _mm256_extracti128_si256(halves, 1) : _mm256_castsi256_si128(halves));
}

INLINE Floats loaded_halves(const void *at) { return _mm256_cvtph_ps(load16(at)); }

// Moving bytes and bits within each lane

INLINE Words straddling(Words low, Words high, int bytes) {
    return low >> 8 * bytes | high << (32 - 8 * bytes);
}

INLINE Words reordered(Words words, uint32_t order) {
    const Words lane_starts = (Words){0, 4, 8, 12, 0, 4, 8, 12} * EACH_BYTE;
    return (Words)_mm256_shuffle_epi8((__m256i)words, (__m256i)(lane_starts + order));
}

INLINE Words spread(Words words, int first, int step) {
    words >>= first;
    const Words pairs = (Words)_mm256_blend_epi16((__m256i)words, (__m256i)(words << (16 - 2 * step)), 0xAA);
    return (pairs & 0x00FF00FF) | (pairs << (8 - step) & 0xFF00FF00);
}

// Leaves each byte its own one of the four bits, in any place.
INLINE Bytes own_bits(Words bits, int first) {
    return (Bytes)(reordered(bits, first / 8 * EACH_BYTE) & 0x08040201u << first % 8);
}

INLINE Words raised_by_bits(Words codes, Words bits, int first, uint8_t amount) {
    return codes + (Words)((Bytes)(own_bits(bits, first) != 0) & amount);
}

INLINE Words negated_by_bits(Words codes, Words bits, int first) {
    return (Words)_mm256_sign_epi8((__m256i)codes, (__m256i)(own_bits(bits, first) + 127));
}

INLINE Words levels_of(__m128i levels, Words nibbles) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(levels), (__m256i)(nibbles & 0x0F0F0F0F));
}

// Codebooks

INLINE __m256i repeated_entry(const uint8_t *values, int width, int index) {
    if (width == 4) return (__m256i)_mm256_broadcast_ss((const float *)values + index);
    return (__m256i)_mm256_broadcast_sd((const double *)values + index);
}

// Four of 16 bits for each lane. Unpacking puts the lanes in the order 0, 1, 4, 5, 2, 3, 6, 7.
typedef struct {
    _Alignas(VECTOR_BYTES) uint64_t lanes[LANES];
} Indices;

INLINE void set_indices(Indices *out, int count, Words low, Words high) {
    high &= (count / 256 - 1) * EACH_BYTE;
    _mm256_store_si256((__m256i *)out, _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
    _mm256_store_si256((__m256i *)out + 1, _mm256_unpackhi_epi8((__m256i)low, (__m256i)high));
}

// A load for each entry. A gather is slower on AMD, and far slower on Intel since the fix for Downfall.
INLINE void read_entries(const Codebook *book, int count, int width, const Indices *indices, Words *out) {
    UNROLLED for (int entry = 0; entry < 4; entry++) {
        __m256 fours[2];
        UNROLLED for (int i = 0; i < 2; i++) {
            __m256i found[4];
            UNROLLED for (int j = 0; j < 4; j++)
                found[j] =
                    repeated_entry(book->values, width, (uint16_t)(indices->lanes[4 * i + j] >> 16 * entry));
            const __m256i lower = _mm256_blend_epi32(found[0], found[1], 0xCC);
            const __m256i upper = _mm256_blend_epi32(found[2], found[3], 0xCC);
            fours[i] = (__m256)_mm256_blend_epi32(lower, upper, 0xF0);
        }
        *out++ = (Words)_mm256_shuffle_ps(fours[0], fours[1], 0x88);
        if (width == 8) *out++ = (Words)_mm256_shuffle_ps(fours[0], fours[1], 0xDD);
    }
}

// FP8

enum { LOOKS_UP_FP8 = 0 };

INLINE Floats from_fp8(const Codebook *book, const uint8_t *const *two_rows, size_t at, int row, int i) {
    const __m256i codes = load32(two_rows[row] + at);
    const __m256i moved =
        i / 2 ? _mm256_srai_epi16(codes, 1) : _mm256_maddubs_epi16(_mm256_set1_epi16(128), codes);
    return widened_halves(moved & _mm256_set1_epi16((int16_t)0xBF80), i % 2);
}

// Transposing

enum { TRANSPOSED_WORDS = 4 };

INLINE void transpose(const uint8_t *at, int64_t stride, Words *out) {
    __m256i rows[4];
    UNROLLED for (int i = 0; i < 4; i++)
        rows[i] = _mm256_set_m128i(load16(at + (4 + i) * stride), load16(at + i * stride));
    const __m256i early[] = {_mm256_unpacklo_epi32(rows[0], rows[1]),
                             _mm256_unpacklo_epi32(rows[2], rows[3])};
    const __m256i late[] = {_mm256_unpackhi_epi32(rows[0], rows[1]),
                            _mm256_unpackhi_epi32(rows[2], rows[3])};
    out[0] = (Words)_mm256_unpacklo_epi64(early[0], early[1]);
    out[1] = (Words)_mm256_unpackhi_epi64(early[0], early[1]);
    out[2] = (Words)_mm256_unpacklo_epi64(late[0], late[1]);
    out[3] = (Words)_mm256_unpackhi_epi64(late[0], late[1]);
}

// Products of unsigned bytes and 16-bit integers. AVX2's product of bytes adds up in 16 bits, which is room
// for narrow codes only. Others are widened to 16 bits: the even ones, and the odd.

INLINE int multiplies_bytes(int code_bits) { return code_bits <= 5; }

typedef struct {
    Words total;
    __m256i high, low;  // 16-bit sums that are not yet in the total
    int pending;        // products in each of those
} Sum;

INLINE Sum sum_from(int32_t start) { return (Sum){each_lane(start)}; }

INLINE Words value_of(Sum sum) {
    if (!sum.pending) return sum.total;
    const Words high = (Words)_mm256_madd_epi16(sum.high, _mm256_set1_epi16(256));
    const Words low = (Words)_mm256_madd_epi16(sum.low, _mm256_set1_epi16(1));
    return sum.total + high + low;
}

// Fixes the order of a sum. The compiler would keep every product until the end, and run out of registers.
#define SETTLE(sum) __asm__ volatile("" : "+x"(sum))

INLINE Sum add_products(Sum sum, int code_bits, Words codes, const FourValues *values) {
    const __m256i first = _mm256_set1_epi32(values->first);
    const __m256i second = _mm256_set1_epi32(values->second);
    if (!multiplies_bytes(code_bits)) {
        Words both = (Words)_mm256_madd_epi16((__m256i)(codes & 0x00FF00FF), first);
        both += (Words)_mm256_madd_epi16(_mm256_srli_epi16((__m256i)codes, 8), second);
        SETTLE(both);
        sum.total += both;
        SETTLE(sum.total);
        return sum;
    }
    if (sum.pending == 256 >> code_bits) sum = (Sum){value_of(sum)};
    sum.high = _mm256_add_epi16(sum.high, _mm256_maddubs_epi16((__m256i)codes, first));
    SETTLE(sum.high);
    sum.low = _mm256_add_epi16(sum.low, _mm256_maddubs_epi16((__m256i)codes, second));
    SETTLE(sum.low);
    sum.pending += 2;
    return sum;
}
