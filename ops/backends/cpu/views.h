// Reading tensors of any type and strides as floats, and writing floats in any type.
#pragma once
#include <math.h>

#include "vector.h"

INLINE int size_of(Type type) {
    static const uint8_t sizes[] = {
        [FLOAT32] = 4, [FLOAT16] = 2, [BFLOAT16] = 2, [E8M0] = 1, [BYTE] = 1, [INT32] = 4, [INT64] = 8,
    };
    return sizes[type];
}

INLINE uint32_t bits_at(const void *at, int bytes) {
    uint32_t bits = 0;
    memcpy(&bits, at, bytes);
    return bits;
}

INLINE float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float value_at(const uint8_t *at, Type type) {
    switch (type) {
    case FLOAT32: return as_float(bits_at(at, 4));
    case FLOAT16: return _cvtsh_ss(bits_at(at, 2));
    case BFLOAT16: return as_float(bits_at(at, 2) << 16);
    case E8M0: return *at == 255 ? NAN : ldexpf(1, *at - 127);
    case INT32: return *(const int32_t *)at;
    case INT64: return *(const int64_t *)at;
    default: return *at;
    }
}

INLINE const uint8_t *row_of(const View *view, int expert, int row) {
    const int own_row = view->rows_each == 1 ? row : row / view->rows_each;
    return view->data + expert * view->expert_stride + own_row * view->row_stride;
}

INLINE float element(const View *view, int expert, int row, int column) {
    return value_at(row_of(view, expert, row) + column * view->column_stride, view->type);
}

static View view_of(const Matrix *matrix) {
    const int size = size_of(matrix->type);
    return (View){
        .data = matrix->data,
        .row_stride = matrix->row_stride * size,
        .column_stride = matrix->column_stride * size,
        .type = matrix->type,
        .rows_each = 1,
    };
}

// Reads `count` values that lie `stride` bytes apart. The contiguous cases become vector instructions.
static void widen(const uint8_t *at, int64_t stride, Type type, int count, float *restrict out) {
    int i = 0;
    if (type == FLOAT32 && stride == 4) {
        for (; i < count; i++) out[i] = ((const float *)at)[i];
    } else if (type == BFLOAT16 && stride == 2) {
        for (; i < count; i++) out[i] = as_float((uint32_t)((const uint16_t *)at)[i] << 16);
    } else if (type == FLOAT16 && stride == 2) {
        for (; i + 8 <= count; i += 8) _mm256_storeu_ps(out + i, _mm256_cvtph_ps(load16(at + 2 * i)));
    }
    for (; i < count; i++) out[i] = value_at(at + i * stride, type);
}

// The first column of up to LANES rows, with a row in each lane.
static Floats column_of(const View *view, int expert, int first_row, int rows) {
    const uint8_t *first = row_of(view, expert, first_row);
    if (first == row_of(view, expert, first_row + rows - 1)) return splat(value_at(first, view->type));
    float values[LANES] = {0};
    if (view->rows_each == 1) {
        widen(first, view->row_stride, view->type, rows, values);
    } else {
        for (int i = 0; i < rows; i++) values[i] = element(view, expert, first_row + i, 0);
    }
    return (Floats)load_words(values);
}

// Rounds to the nearest, and a tie to the even one.
INLINE uint16_t as_bfloat16(float value) {
    const uint32_t bits = bits_at(&value, 4);
    return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static void narrow(const float *values, int count, Type type, void *restrict out) {
    uint16_t *shorts = out;
    if (type == FLOAT32) {
        memcpy(out, values, count * sizeof(float));
    } else if (type == BFLOAT16) {
        for (int i = 0; i < count; i++) shorts[i] = as_bfloat16(values[i]);
    } else {
        int i = 0;
        for (; i + 8 <= count; i += 8)
            _mm_storeu_si128((__m128i *)(shorts + i), _mm256_cvtps_ph(_mm256_loadu_ps(values + i), 0));
        for (; i < count; i++) shorts[i] = _cvtss_sh(values[i], 0);
    }
}
