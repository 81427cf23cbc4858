// The vector operations in AVX-512 with VNNI, VBMI and BITALG: Ice Lake, Zen 4 and later.
// avx2.h has their twins.
#pragma once

// A block of floats has as many sums as leave registers for their operands.
enum { FLOAT_ROWS = 4, FLOAT_TOKENS = 4 };
// Up to this many terms, keeping a decoded panel costs more than it saves.
enum { FEW_TERMS = 7 };

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float total(Floats values) { return _mm512_reduce_add_ps(values); }

// Packs the low 16 bits of each lane together.
INLINE __m256i low_halves(Words words) { return _mm512_cvtepi32_epi16((__m512i)words); }

// Converts sixteen fp16 values, which fill 16 / LANES vectors, and gives one of those vectors.
INLINE Floats widened_halves(__m256i halves, int which) { return _mm512_cvtph_ps(halves); }

// Converts LANES fp16 values in memory.
INLINE Floats loaded_halves(const void *at) { return _mm512_cvtph_ps(load32(at)); }

// Moving bytes and bits within each lane

// The word that starts `bytes` into `low`, and ends in `high`.
INLINE Words straddling(Words low, Words high, int bytes) {
    return (Words)_mm512_shrdv_epi32((__m512i)low, (__m512i)high, _mm512_set1_epi32(8 * bytes));
}

// Each byte of `order` says which of the lane's bytes to put there.
INLINE Words reordered(Words words, uint32_t order) {
    const __m512i lane_starts = _mm512_set4_epi32(12 * EACH_BYTE, 8 * EACH_BYTE, 4 * EACH_BYTE, 0);
    return (Words)_mm512_shuffle_epi8((__m512i)words, (__m512i)((Words)lane_starts + order));
}

INLINE __m512i bit_places(int first, int step) {
    const uint64_t places = first * EACH_BYTE + step * 0x03020100u;
    return _mm512_set1_epi64(places | (places + 32 * EACH_BYTE) << 32);
}

// Puts four numbers, which start at bit `first` and lie `step` bits apart, at the low ends of the four
// bytes. Any bits may follow them there.
INLINE Words spread(Words words, int first, int step) {
    return (Words)_mm512_multishift_epi64_epi8(bit_places(first, step), (__m512i)words);
}

// Gives each of the four bytes one bit of `bits`, from bit `first`, which is a multiple of 4.
INLINE __mmask64 own_bits(Words bits, int first) {
    return _mm512_bitshuffle_epi64_mask((__m512i)bits, bit_places(first, 1));
}

// These change the bytes whose own bits are set.
INLINE Words raised_by_bits(Words codes, Words bits, int first, uint8_t amount) {
    return (Words)_mm512_mask_add_epi8((__m512i)codes, own_bits(bits, first), (__m512i)codes,
                                       _mm512_set1_epi8(amount));
}

INLINE Words negated_by_bits(Words codes, Words bits, int first) {
    return (Words)_mm512_mask_sub_epi8((__m512i)codes, own_bits(bits, first), _mm512_setzero_si512(),
                                       (__m512i)codes);
}

// Replaces each byte by the one of 16 levels that its low nibble names.
INLINE Words levels_of(__m128i levels, Words nibbles) {
    return (Words)_mm512_permutexvar_epi8((__m512i)nibbles, _mm512_broadcast_i32x4(levels));
}

// Codebooks

// Four indices for each lane, into a codebook of `count` entries.
typedef struct {
    Words low, high;
} Indices;

// Each byte of `low` has an index's first eight bits. That of `high` has the rest, and then any bits.
INLINE void set_indices(Indices *out, int count, Words low, Words high) { *out = (Indices){low, high}; }

// Looks each index up in a table of `count` bytes.
INLINE __m512i looked_up(const uint8_t *table, int count, const Indices *indices) {
    const __m512i low = (__m512i)indices->low;
    const __m512i high = (__m512i)indices->high;
    __m512i found[8];
    const __mmask64 eighth_bit = _mm512_movepi8_mask(low);
    UNROLLED for (int i = 0; i < count / 256; i++) {
        const __m512i *quarters = (const __m512i *)(table + 256 * i);
        const __m512i first = _mm512_permutex2var_epi8(quarters[0], low, quarters[1]);
        const __m512i second = _mm512_permutex2var_epi8(quarters[2], low, quarters[3]);
        found[i] = _mm512_mask_mov_epi8(first, eighth_bit, second);
    }
    UNROLLED for (int bit = 0; bit < 3; bit++) {
        const __mmask64 set = _mm512_test_epi8_mask(high, _mm512_set1_epi8(1 << bit));
        UNROLLED for (int i = 0; i < count / 512 >> bit; i++)
            found[i] = _mm512_mask_mov_epi8(found[2 * i], set, found[2 * i + 1]);
    }
    return found[0];
}

// Writes the four entries that each lane's indices name, of `width` values each, to `width` vectors.
// A look-up in registers takes a fraction of a gather's time.
INLINE void read_entries(const Codebook *book, int count, int width, const Indices *indices, Words *out) {
    const __m512i low_bytes = looked_up(book->low_bytes, count, indices);
    const __m512i high_bytes = looked_up(book->high_bytes, count, indices);
    const Words lane_starts = lane_numbers() * (4 * EACH_BYTE);
    const __m512i levels = _mm512_loadu_si512(book->levels);
    UNROLLED for (int half = 0; half < 2; half++) {
        // Each low byte, then its high byte, which is 64 places on.
        const Words order = lane_starts + 0x41014000 + 2 * half * EACH_BYTE;
        const Words two_entries = (Words)_mm512_permutex2var_epi8(low_bytes, (__m512i)order, high_bytes);
        const int bits = 16 / width;
        UNROLLED for (int i = 0; i < width / 2; i++)
            *out++ =
                (Words)_mm512_permutexvar_epi8((__m512i)spread(two_entries, 4 * bits * i, bits), levels);
    }
}

// FP8

// Whether `from_fp8` gives true values, with e4m3's NaN. If not, it gives a code's bits as those of an fp16,
// less the exponent's highest. Values are then too small by a power of two, and NaN is a number.
enum { LOOKS_UP_FP8 = 1 };

// Decodes 32 codes in each of two rows. Gives the `i`th vector of one row, with the even columns first.
// The codebook has each magnitude as a bfloat16.
INLINE Floats from_fp8(const Codebook *book, const uint8_t *const *two_rows, size_t at, int row, int i) {
    const __m512i first = _mm512_castsi256_si512(load32(two_rows[0] + at));
    const __m512i second = _mm512_castsi256_si512(load32(two_rows[1] + at));
    // The rows take turns by eight bytes, so that unpacking parts them again.
    const __m512i codes = _mm512_permutex2var_epi64(first, _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11), second);
    const __m512i *lows = (const __m512i *)book->low_bytes;
    const __m512i *highs = (const __m512i *)book->high_bytes;
    const __m512i low = _mm512_permutex2var_epi8(lows[0], codes, lows[1]);
    const __m512i signs = codes & _mm512_set1_epi8(-128);
    const __m512i high = _mm512_permutex2var_epi8(highs[0], codes, highs[1]) | signs;
    return from_bfloat16((Words)(row ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high)), i);
}

// Transposing

enum { TRANSPOSED_WORDS = 8 };

// Reads TRANSPOSED_WORDS words from each of LANES rows, so that `out[i]` has the `i`th word of every row.
INLINE void transpose(const uint8_t *at, int64_t stride, Words *out) {
    __m512i quads[2][4];
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i rows[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const uint8_t *row = at + (8 * half + i) * stride;
            rows[i] = _mm512_inserti64x4(_mm512_castsi256_si512(load32(row)), load32(row + 4 * stride), 1);
        }
        const __m512i early[] = {_mm512_unpacklo_epi32(rows[0], rows[1]),
                                 _mm512_unpacklo_epi32(rows[2], rows[3])};
        const __m512i late[] = {_mm512_unpackhi_epi32(rows[0], rows[1]),
                                _mm512_unpackhi_epi32(rows[2], rows[3])};
        quads[half][0] = _mm512_unpacklo_epi64(early[0], early[1]);
        quads[half][1] = _mm512_unpackhi_epi64(early[0], early[1]);
        quads[half][2] = _mm512_unpacklo_epi64(late[0], late[1]);
        quads[half][3] = _mm512_unpackhi_epi64(late[0], late[1]);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        out[i] = (Words)_mm512_shuffle_i32x4(quads[0][i], quads[1][i], 0x88);
        out[4 + i] = (Words)_mm512_shuffle_i32x4(quads[0][i], quads[1][i], 0xDD);
    }
}

// Products of unsigned bytes and 16-bit integers

// Whether codes of so many bits are multiplied by a token's bytes. Its integer is then taken as
// 256 * high + low, both signed.
INLINE int multiplies_bytes(int code_bits) { return 1; }

typedef struct {
    __m512i high, low;
} Sum;

INLINE Sum sum_from(int32_t start) { return (Sum){_mm512_setzero_si512(), _mm512_set1_epi32(start)}; }
INLINE Words value_of(Sum sum) { return ((Words)sum.high << 8) + (Words)sum.low; }

// Adds the products of each lane's four codes and the four values. In assembly, since GCC would spend an
// instruction on each broadcast.
INLINE Sum add_products(Sum sum, int code_bits, Words codes, const FourValues *values) {
    __asm__("vpdpbusd %3%{1to16%}, %2, %0\n\tvpdpbusd %4%{1to16%}, %2, %1"
            : "+&v"(sum.high), "+&v"(sum.low)
            : "v"(codes), "m"(values->first), "m"(values->second));
    return sum;
}
