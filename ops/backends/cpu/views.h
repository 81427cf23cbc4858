// Reading tensors of any type and strides as floats.
#pragma once
#include <string.h>

#include "experts.h"
#include "vector.h"

INLINE uint32_t bits_at(const uint8_t *at, int bytes) {
    uint32_t bits = 0;
    memcpy(&bits, at, bytes);
    return bits;
}

INLINE float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE float half_at(const uint8_t *at) { return _cvtsh_ss(bits_at(at, 2)); }

INLINE float value_at(const uint8_t *at, Type type) {
    switch (type) {
    case FLOAT32: return as_float(bits_at(at, 4));
    case FLOAT16: return half_at(at);
    case BFLOAT16: return as_float(bits_at(at, 2) << 16);
    case E8M0: return as_float((uint32_t)*at << 23);
    case E4M3: return 256 * _cvtsh_ss((*at & 128) << 8 | (*at & 127) << 7);
    case INT32: return *(const int32_t *)at;
    case INT64: return *(const int64_t *)at;
    default: return *at;
    }
}

INLINE const uint8_t *row_of(const View *view, int expert, int row) {
    return view->data + expert * view->expert +
           (view->rows_each == 1 ? row : row / view->rows_each) * view->row;
}

INLINE float element(const View *view, int expert, int row, int column) {
    return value_at(row_of(view, expert, row) + column * view->column, view->type);
}

// The contiguous cases are apart so that they are compiled to vector instructions.
INLINE void widen(const View *view, int expert, int row, int count, float *restrict out) {
    const uint8_t *at = row_of(view, expert, row);
    const Type type = view->type;
    const int64_t stride = view->column;
    int i = 0;
    if (type == FLOAT32 && stride == 4)
        for (; i < count; i++) out[i] = ((const float *)at)[i];
    else if (type == BFLOAT16 && stride == 2)
        for (; i < count; i++) out[i] = as_float((uint32_t)((const uint16_t *)at)[i] << 16);
    else if (type == FLOAT16 && stride == 2)
        for (; i + 16 <= count; i += 16) store(out + i, from_float16(load32(at + 2 * i)));
    else if (type == E4M3 && stride == 1)
        for (; i + 16 <= count; i += 16) {
            const __m256i codes = _mm256_castsi128_si256(load16(at + i));
            store(out + i, times(from_e4m3(&codes).first, splat(256)));
        }
    for (; i < count; i++) out[i] = value_at(at + i * stride, type);
}
