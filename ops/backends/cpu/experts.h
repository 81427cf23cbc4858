// What Python passes to the kernels. structs.py repeats these, field for field.
#pragma once
#include <stdint.h>

typedef enum { FLOAT32, FLOAT16, BFLOAT16, E8M0, BYTE, INT32, INT64 } Type;

// A tensor as [experts, rows, columns]. Strides are in bytes. `data` is null if there is no such tensor.
typedef struct {
    const uint8_t *data;
    const uint8_t *end;  // just past its last byte
    int64_t expert_stride, row_stride, column_stride;
    Type type;
    int32_t columns;
    int32_t row_bytes;    // without any gaps
    int32_t rows_each;    // rows of the matrix that share one of this tensor's
    int32_t is_shuffled;  // into AITER's tiles of 16 rows by 16 bytes
} View;

// The entries that an IQ type's codes name, of 4 or 8 values each, in two forms.
// FP8 has only `low_bytes` and `high_bytes`, which hold its 128 magnitudes in bfloat16.
typedef struct {
    const uint8_t *values;  // a byte for each value
    // In the second form an entry has 16 bits, of which each value takes an equal share to name its level.
    // These are aligned to 64 bytes.
    const uint8_t *low_bytes, *high_bytes;
    const uint8_t *levels;  // repeated to fill 64 bytes
} Codebook;

// How to read one format. The library exports each as `format_NAME`.
typedef struct Format Format;

// One matrix for each expert. The format gives a value from the codes, and from `scale` and `zero` if it
// has them. That is then multiplied by `row_scale`.
typedef struct {
    const Format *format;
    View codes, scale, zero, row_scale, bias;
    Codebook codebook;
    int32_t rows, columns;
    int32_t group;      // columns under one value of `scale`
    int32_t is_signed;  // of 8-bit integers
} Table;

typedef enum { SILU, GELU, GELU_TANH, RELU2, SWIGLUOAI, SWIGLUSTEP, SITU } Function;

// A limit that is not set is infinite.
typedef struct {
    Function function;
    int32_t gated, interleaved;
    float limit, alpha, up_offset, up_limit;
} Activation;

enum { MOST_UP_TABLES = 2 };

// Gate and up are one table, or two if they are in different formats. A layer with no such table is a
// projection: its result has a row for each slot, which is the product of the slot's token and `down`.
typedef struct {
    Table up[MOST_UP_TABLES], down;
    View expert_map;  // a row for each id
    Activation activation;
    int32_t up_tables, experts, ids, weight_on_input;
} Layer;

// A tensor with a row for each token. Strides are in elements.
typedef struct {
    const uint8_t *data;
    int64_t row_stride, column_stride;
    int64_t type;
} Matrix;

// A slot is one of a token's `top_k` choices. An id that names no expert contributes nothing.
typedef struct {
    Matrix x, weights, ids;
    uint8_t *out;  // contiguous, and of x's type
    int64_t tokens, top_k;
    int64_t precision;  // the Type whose precision the result must have
} Batch;

// Gives 0, or 1 if there is no memory. The result does not depend on the number of threads.
int run_experts(const Layer *layer, const Batch *batch, int threads);
