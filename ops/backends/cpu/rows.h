// One row of a matrix, decoded 32 values at a time. Each piece is multiplied by a token, or stored.
#pragma once
#include "views.h"

enum { PIECE = 32, PREFETCH_BYTES = 4096 };

typedef struct {
    const int stores;
    const float *input;
    float *output;
    Vector sums[4];
} Sink;

// The sums take turns, so that none waits for its last addition.
INLINE void emit(Sink *sink, Piece piece) {
    if (sink->stores) {
        store(sink->output, piece.first), store(sink->output + 16, piece.second);
        sink->output += PIECE;
        return;
    }
    Vector first = multiply_add(piece.first, load(sink->input), sink->sums[0]);
    Vector second = multiply_add(piece.second, load(sink->input + 16), sink->sums[1]);
    sink->sums[0] = sink->sums[2], sink->sums[1] = sink->sums[3];
    sink->sums[2] = first, sink->sums[3] = second;
    sink->input += PIECE;
}

INLINE void prefetch(const uint8_t *at, int bytes) {
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(at + i + PREFETCH_BYTES);
}

INLINE Piece scaled(Piece piece, Vector scale) {
    return (Piece){times(piece.first, scale), times(piece.second, scale)};
}

// 32 signed bytes. Each half has a scale and an offset, `step` floats apart.
INLINE Piece from_bytes(__m256i codes, const float *scale, const float *offset, int step) {
    Vector first = from_int8(_mm256_castsi256_si128(codes)),
           second = from_int8(_mm256_extracti128_si256(codes, 1));
    if (!offset) return (Piece){times(first, splat(scale[0])), times(second, splat(scale[step]))};
    return (Piece){
        multiply_add(first, splat(scale[0]), splat(offset[0])),
        multiply_add(second, splat(scale[step]), splat(offset[step])),
    };
}

// Which column a place in a piece holds. The tokens are put in that order too.
INLINE int column_at(Format format, int place) {
    if (format == MX || format == MXFP4) place = mxfp4_nibble(place);
    const int evens_first = format == BF16 || format == INT4 || format == MX || format == NVFP4;
    return evens_first ? place % 16 * 2 + place / 16 : place;
}

INLINE int bits_of(Format format) {
    return format == F32 ? 32 : format <= BF16 ? 16 : format == INT4 || format == NVFP4 ? 4 : 8;
}

INLINE Piece piece_at(Format format, const uint8_t *at, const float *scale, const float *offset,
                      int is_signed) {
    switch (format) {
    case F32: return (Piece){load(at), load(at + 64)};
    case F16: return (Piece){from_float16(load32(at)), from_float16(load32(at + 32))};
    case BF16: return from_bfloat16(at);
    case FP8: return from_e4m3(at);
    case FP8_BLOCKS: return scaled(from_e4m3(at), splat(*scale));
    case INT4: return from_nibbles(at, INT4_LEVELS, splat(*scale), offset);
    case INT8: return from_bytes(load32(at) ^ _mm256_set1_epi8(is_signed ? 0 : -128), scale, offset, 0);
    default: return scaled(from_nibbles(at, FP4_LEVELS, splat(1), NULL), halves(scale[0], scale[1]));
    }
}

// What to add to code * scale, for each group of an integer row. INT8's codes are read less 128.
INLINE void offsets_of(const Table *table, int bits, int expert, int row, int count, const float *scales,
                       float *restrict out) {
    const View *zero = &table->zero;
    if (!zero->data) {
        for (int i = 0; i < count; i++) out[i] = bits == 4 ? -8 * scales[i] : 0;
        return;
    }
    prefetch(row_of(zero, expert, row), 1);
    const int place = zero->rows_each == 1 ? 0 : row % zero->rows_each * bits, mask = (1 << bits) - 1;
    const uint8_t *at = row_of(zero, expert, row) + place / 8;
    const int64_t stride = zero->column;
    for (int i = 0; i < count; i++)
        out[i] = ((bits == 8 ? 128 : 0) - (at[i * stride] >> place % 8 & mask)) * scales[i];
}

INLINE void mx_row(const Table *table, int expert, int row, Sink *sink) {
    const uint8_t *at = row_of(&table->codes, expert, row), *exponent = row_of(&table->scale, expert, row);
    const int64_t stride = table->scale.column;
    prefetch(exponent, 1);
#pragma GCC unroll 4
    for (int left = table->columns / PIECE; left; left--, at += 16, exponent += stride) {
        prefetch(at, 16);
        emit(sink, from_mxfp4(at, *exponent));
    }
}

// `scratch` has room for two floats for each 16 columns, and two more.
INLINE void plain_row(Format format, const Table *table, int expert, int row, float *scratch, Sink *sink) {
    const int columns = table->columns, bytes = bits_of(format) * PIECE / 8, is_signed = table->is_signed;
    const int group = format == NVFP4 ? 16 : table->group;
    const int groups = format <= FP8 ? 0 : (columns + group - 1) / group;
    float *scale = scratch, *offset = scratch + groups + 1;
    if (groups) {
        prefetch(row_of(&table->scale, expert, row), 1);
        widen(&table->scale, expert, row, groups, scale);
        scale[groups] = 0;
    }
    if (format == INT4 || format == INT8)
        offsets_of(table, bits_of(format), expert, row, groups, scale, offset);

    const uint8_t *at = row_of(&table->codes, expert, row);
    int left = columns / PIECE;
    if (format <= FP8 || group <= PIECE) {
#pragma GCC unroll 2
        for (; left; left--, at += bytes) {
            prefetch(at, bytes);
            emit(sink, piece_at(format, at, scale, offset, is_signed));
            if (groups) scale += format == NVFP4 ? 2 : 1, offset++;
        }
    } else {
        for (const int each = (group + PIECE - 1) / PIECE; left; scale++, offset++) {
            const int count = each < left ? each : left;
            const float own_scale = *scale, own_offset = format == FP8_BLOCKS ? 0 : *offset;
            int i = 0;
            for (; i + 4 <= count; i += 4, at += 4 * bytes) {  // the usual group
                prefetch(at, 4 * bytes);
                for (int j = 0; j < 4; j++)
                    emit(sink, piece_at(format, at + j * bytes, &own_scale, &own_offset, is_signed));
            }
            for (; i < count; i++, at += bytes) {
                prefetch(at, bytes);
                emit(sink, piece_at(format, at, &own_scale, &own_offset, is_signed));
            }
            left -= count;
        }
    }
    if (columns % PIECE) {  // the tokens are padded with zeros
        const int last = groups ? groups - 1 : 0;
        uint8_t tail[4 * PIECE] = {0};
        memcpy(tail, at, columns % PIECE * bits_of(format) / 8);
        emit(sink, piece_at(format, tail, scratch + last, scratch + groups + 1 + last, is_signed));
    }
}
