// What a format tells the kernels.
//
// A quantised format says how its bytes become Groups of small integers, scales and offsets. One product,
// in integer_product.h, multiplies every such group by any number of tokens. A lane stands for a row
// throughout, so a decoder reads as if it worked on one row, and sums need no adding across lanes.
// Weights that are floats have a product of their own, in float_product.h.
#pragma once
#include "tiles.h"

// A panel is so many columns of a tile, which is one of ggml's largest blocks in each row.
enum { PANEL_COLUMNS = 256, PANEL_GROUPS = PANEL_COLUMNS / GROUP };

// GROUP columns of a tile, decoded. A run is the 16 or 32 columns under one scale.
typedef struct {
    Words codes[GROUP / 4];     // an unsigned byte for each column
    Floats scales[GROUP / 16];  // for each run
    Floats shifts[GROUP / 16];  // for each run, if the format has them
} Group;

// How a code becomes a weight.
typedef enum {
    SYMMETRIC,    // (code - the format's zero) * scale
    WITH_OFFSET,  // code * scale + shift
    WITH_ZERO,    // (code - shift) * scale
} Formula;

// What a decoder reads. Each array is transposed, with a row in each lane.
typedef struct {
    const Table *table;
    const Words *words;      // the panel's bytes: the `i`th vector has the `i`th word of every row
    int first_group;         // the panel's place in the row
    const Indices *indices;  // from `read_indices`, for the panel
    // From `read_scales`, for the whole row.
    const Words *scale_words;      // FP4's, as stored
    const Floats *scales, *zeros;  // the integers'
    uint64_t scales_per_16;        // columns, in units of 2^-32
} Source;

// Decodes one of a panel's groups.
typedef void Decoder(const Source *source, unsigned group, Group *out);

// A token as a product wants it, for one table.
typedef struct {
    const void *values;  // floats, or for a quantised format a TokenGroup for each GROUP columns
    int terms;           // see tokens.h
} Token;

// One tile and some tokens. The product of `tokens[i]` and each row goes to that row's lane of `results[i]`.
typedef struct {
    const Table *table;
    Place places[3];  // this tile, and the two that this thread will probably take next
    const Token *const *tokens;
    int token_count;
    Floats *results;
} Product;

struct Format {
    void (*multiply)(const Product *product, Scratch scratch);
    int evens_first;  // whether even columns come before the odd: in each 8 if quantised, else in each GROUP
    // The rest are for quantised formats.
    int run;  // 0 if the format is not quantised
    Formula formula;
    int zero;  // if SYMMETRIC
    int code_bits;
    int panel_bytes;  // of one row
    // The decoder is compiled for this many groups in a row. Further ones repeat their shifts and masks.
    // If it is PANEL_GROUPS, rows must hold whole panels.
    int unrolled;
    // With a codebook, this reads a panel's indices ahead, so that no look-up waits for them.
    void (*read_indices)(const Words *words, Indices *out);
    // Where the scales are a tensor of their own, this reads a tile's into the source.
    void (*read_scales)(Place place, Scratch *scratch, Source *source);
};

enum { MOST_TOKENS = 64 };  // in one Product

// Reading fields. `at` counts bytes from the start of the words.

INLINE Words word_at(const Words *words, unsigned at) {
    return at % 4 ? straddling(words[at / 4], words[at / 4 + 1], at % 4) : words[at / 4];
}

// `count` bits from bit `first` of the bytes at `at`, which must not run into the next word.
INLINE Words bits_of(const Words *words, unsigned at, unsigned first, unsigned count) {
    const unsigned bit = 8 * at + first;
    return words[bit / 32] >> bit % 32 & ((1u << count) - 1);
}

INLINE Floats half_at(const Words *words, unsigned at) { return from_halves(words[at / 4] >> at % 4 * 8); }

// `count` bits from bit `first` of each of four bytes, moved to bit `to`.
INLINE Words in_each_byte(Words word, int first, int count, int to) {
    const Words moved = first > to ? word >> (first - to) : word << (to - first);
    return moved & (((1u << count) - 1) << to) * EACH_BYTE;
}

#define FOR_EACH_WORD(i) UNROLLED for (int i = 0; i < GROUP / 4; i++)
#define FOR_EACH_HALF(half) UNROLLED for (int half = 0; half < 2; half++)

// The codes that the sixteen nibbles stand for. IQ4's zero is 128.
enum { FP4_ZERO = 12 };
INLINE __m128i fp4_codes(void) { return _mm_add_epi8(_mm_setr_epi8(FP4_LEVELS), _mm_set1_epi8(FP4_ZERO)); }
INLINE __m128i iq4_codes(void) { return _mm_add_epi8(_mm_setr_epi8(IQ4_LEVELS), _mm_set1_epi8(-128)); }

// The scale of FP4_LEVELS, which are doubled, from an exponent in E8M0. A subnormal scale is taken as 0.
INLINE Floats fp4_scale(Words exponent) { return (Floats)((exponent - 1) << 23 & (Words)(exponent != 0)); }
