// What Python passes to the kernels. structs.py repeats these, field for field.
#pragma once
#include <stdint.h>

typedef enum { NONE, FLOAT32, FLOAT16, BFLOAT16, E8M0, E4M3, UINT8, INT32, INT64 } Type;

// A tensor of up to three dimensions. Strides are in bytes.
typedef struct {
    const uint8_t *data;
    int64_t expert, row, column;
    Type type;
    int32_t rows_each;  // rows of the matrix that share one of this tensor's
} View;

// Those before Q4_0 keep their scales in tensors of their own. The rest are ggml's types.
#define EACH_FORMAT(DO) \
    DO(F32) DO(F16) DO(BF16) DO(FP8) DO(FP8_BLOCKS) DO(INT4) DO(INT8) DO(MX) DO(NVFP4) \
    DO(Q4_0) DO(Q4_1) DO(Q5_0) DO(Q5_1) DO(Q8_0) DO(IQ4_NL) DO(MXFP4) \
    DO(Q2_K) DO(Q3_K) DO(Q4_K) DO(Q5_K) DO(Q6_K) DO(IQ4_XS)
#define LISTED(name) name,
typedef enum { EACH_FORMAT(LISTED) } Format;

// One matrix for each expert. A value is (code - zero) * scale * row_scale * gain.
typedef struct {
    View codes, scale, zero, row_scale, bias;
    Format format;
    int32_t rows, columns;
    int32_t group;      // columns under one scale
    int32_t is_signed;  // INT8's codes
    float gain;
} Table;

typedef enum { SILU, GELU, GELU_TANH, RELU2, SWIGLUOAI, SWIGLUSTEP, SITU } Function;

// A limit that is not set is infinite.
typedef struct {
    Function function;
    int32_t gated, interleaved;
    float limit, alpha, up_offset, up_limit;
} Activation;

typedef struct {
    Table up, down;  // with no rows in `down`, the result is each slot's first projection
    View expert_map;
    Activation activation;
    int32_t experts, ids, weight_on_input;
} Layer;

typedef struct {
    View x, weights, ids;  // a row for each token
    float *out;
    int32_t tokens, top_k;
} Batch;

// Gives 0, or 1 if there is no memory. The result does not depend on the number of threads.
int run_experts(const Layer *layer, const Batch *batch, int threads);
