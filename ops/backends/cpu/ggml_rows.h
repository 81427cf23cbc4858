// Rows of ggml's types. formats/gguf/decoders.py has each layout in plain torch.
#pragma once
#include "rows.h"

#define IQ4_LEVELS _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

INLINE int block_values(Format format) { return format >= Q2_K ? 256 : 32; }

INLINE int block_bytes(Format format) {
    const uint8_t sizes[] = {
        [Q4_0] = 18, [Q4_1] = 20,  [Q5_0] = 22,  [Q5_1] = 24,  [Q8_0] = 34,  [IQ4_NL] = 18,  [MXFP4] = 17,
        [Q2_K] = 84, [Q3_K] = 110, [Q4_K] = 144, [Q5_K] = 176, [Q6_K] = 210, [IQ4_XS] = 136,
    };
    return sizes[format];
}

// `bits` bits of each of 32 bytes, from bit `from`, moved to bit `to`.
INLINE __m256i field(const uint8_t *at, int from, int bits, int to) {
    __m256i moved =
        from > to ? _mm256_srli_epi16(load32(at), from - to) : _mm256_slli_epi16(load32(at), to - from);
    return moved & _mm256_set1_epi8(((1 << bits) - 1) << to);
}

// A word of fifth bits, then 16 bytes of nibbles.
INLINE __m256i five_bits(const uint8_t *at) {
    const __m256i spread = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    const __m256i bit = _mm256_set1_epi64x(0x8040201008040201);
    __m256i set =
        _mm256_cmpeq_epi8(_mm256_shuffle_epi8(_mm256_set1_epi32(bits_at(at, 4)), spread) & bit, bit);
    __m256i nibbles = _mm256_set_m128i(_mm_srli_epi16(load16(at + 4), 4), load16(at + 4));
    return (nibbles & _mm256_set1_epi8(15)) | (set & _mm256_set1_epi8(16));
}

INLINE Piece small_block(Format format, const uint8_t *at) {
    if (format == MXFP4) return from_mxfp4(at + 1, *at);
    const float scale = half_at(at), offset = format == Q4_1 || format == Q5_1 ? half_at(at + 2) : 0;
    switch (format) {
    case Q4_0: return from_nibbles(at + 2, _mm_sub_epi8(INT4_LEVELS, _mm_set1_epi8(8)), splat(scale), NULL);
    case Q4_1: return from_nibbles(at + 4, INT4_LEVELS, splat(scale), &offset);
    case Q5_0: return from_bytes(_mm256_sub_epi8(five_bits(at + 2), _mm256_set1_epi8(16)), &scale, NULL, 0);
    case Q5_1: return from_bytes(five_bits(at + 4), &scale, &offset, 0);
    case Q8_0: return from_bytes(load32(at + 2), &scale, NULL, 0);
    default: return from_nibbles(at + 2, IQ4_LEVELS, splat(scale), NULL);
    }
}

// Sixteen scales, or eight scales and eight offsets. Q2_K has sixteen of each.
INLINE void block_scales(Format format, const uint8_t *at, float *out) {
    const __m128i nibble = _mm_set1_epi8(15);
    if (format == Q2_K) {
        store(out, times(from_int8(load16(at) & nibble), splat(half_at(at + 80))));
        store(out + 16, times(from_int8(_mm_srli_epi16(load16(at), 4) & nibble), splat(-half_at(at + 82))));
    } else if (format == Q3_K) {
        __m128i low = _mm_loadl_epi64((const void *)(at + 96));
        __m128i high = _mm_srlv_epi32(_mm_set1_epi32(bits_at(at + 104, 4)), _mm_setr_epi32(0, 2, 4, 6));
        __m128i six = (_mm_unpacklo_epi64(low, _mm_srli_epi16(low, 4)) & nibble) |
                      _mm_slli_epi16(high & _mm_set1_epi8(3), 4);
        store(out, times(from_int8(_mm_sub_epi8(six, _mm_set1_epi8(32))), splat(half_at(at + 108))));
    } else if (format == Q6_K) {
        store(out, times(from_int8(load16(at + 192)), splat(half_at(at + 208))));
    } else if (format == IQ4_XS) {
        for (int i = 0; i < 8; i++) {
            int six = (bits_at(at + 4, 4) >> 4 * i & 15) | (bits_at(at + 2, 2) >> 2 * i & 3) << 4;
            out[i] = half_at(at) * (six - 32);
        }
    } else {
        const uint64_t scales = bits_at(at + 4, 4), minimums = bits_at(at + 8, 4), rest = bits_at(at + 12, 4);
        const uint64_t six = 0x3F3F3F3F, four = 0x0F0F0F0F, top = 0x30303030;
        __m128i all = _mm_set_epi64x((minimums & six) | ((rest >> 4 & four) | (minimums >> 2 & top)) << 32,
                                     (scales & six) | ((rest & four) | (scales >> 2 & top)) << 32);
        __m128 outer = _mm_cvtph_ps(_mm_cvtsi32_si128(bits_at(at, 4)));
        store(out, times(from_int8(all), halves(outer[0], -outer[1])));
    }
}

// The `i`th piece of a block of 256.
INLINE Piece block_piece(Format format, const uint8_t *at, int i, const float *scales) {
    __m256i codes;
    switch (format) {
    case Q2_K:
        return from_bytes(field(at + 16 + i / 4 * 32, i % 4 * 2, 2, 0), scales + 2 * i, scales + 16 + 2 * i,
                          1);
    case Q3_K:
        codes = field(at + 32 + i / 4 * 32, i % 4 * 2, 2, 0) | field(at, i, 1, 2);
        return from_bytes(_mm256_sub_epi8(codes, _mm256_set1_epi8(4)), scales + 2 * i, NULL, 1);
    case Q4_K: return nibbles_of(at + 16 + i / 2 * 32, i % 2, scales[i], scales[8 + i]);
    case Q5_K:
        codes = field(at + 48 + i / 2 * 32, i % 2 * 4, 4, 0) | field(at + 16, i, 1, 4);
        return from_bytes(codes, scales + i, scales + 8 + i, 0);
    case Q6_K:
        codes = field(at + i / 4 * 64 + i % 2 * 32, i / 2 % 2 * 4, 4, 0) |
                field(at + 128 + i / 4 * 32, i % 4 * 2, 2, 4);
        return from_bytes(_mm256_sub_epi8(codes, _mm256_set1_epi8(32)), scales + 2 * i, NULL, 1);
    default: return from_nibbles(at + 8 + 16 * i, IQ4_LEVELS, splat(scales[i]), NULL);
    }
}

INLINE void ggml_row(Format format, const Table *table, int expert, int row, float *scales, Sink *sink) {
    const uint8_t *at = row_of(&table->codes, expert, row);
    if (block_values(format) == PIECE) {
#pragma GCC unroll 4
        for (int left = table->columns / PIECE; left; left--, at += block_bytes(format)) {
            prefetch(at, 1);
            emit(sink, small_block(format, at));
        }
        return;
    }
    // All the scales first, so that they are broadcast from memory, which is free.
    const int blocks = table->columns / 256;
    for (int block = 0; block < blocks; block++)
        block_scales(format, at + block * block_bytes(format), scales + 32 * block);
    for (int block = 0; block < blocks; block++, at += block_bytes(format), scales += 32) {
        prefetch(at, block_bytes(format));
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) emit(sink, block_piece(format, at, i, scales));
    }
}
