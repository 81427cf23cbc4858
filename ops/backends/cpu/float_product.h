// The product of a tile of floats and some tokens. Here a lane stands for a column, not a row.
#pragma once
#include "prefetch.h"
#include "tokens.h"

typedef enum { AS_F32, AS_F16, AS_BF16, AS_E4M3, AS_E4M3_FNUZ } Encoding;

enum { GROUP_VECTORS = GROUP / LANES };

INLINE int is_fp8(Encoding encoding) { return encoding == AS_E4M3 || encoding == AS_E4M3_FNUZ; }
INLINE int group_bytes(Encoding encoding) {
    return GROUP * (encoding == AS_F32 ? 4 : is_fp8(encoding) ? 1 : 2);
}

// The `i`th vector of the group that starts `at` bytes into one of the rows. BF16 and FP8 give the even
// columns first. FP8 needs an even number of rows.
INLINE Floats weights_at(Encoding encoding, const Codebook *book, const uint8_t *const *rows, size_t at,
                         int row, int i) {
    enum { EVEN_VECTORS = GROUP_VECTORS / 2 };
    const uint8_t *group = rows[row] + at;
    switch (encoding) {
    case AS_F32: return (Floats)load_words(group + i * VECTOR_BYTES);
    case AS_F16: return loaded_halves(group + i * VECTOR_BYTES / 2);
    case AS_BF16: return from_bfloat16(load_words(group + i % EVEN_VECTORS * VECTOR_BYTES), i / EVEN_VECTORS);
    default: return from_fp8(book, rows + row / 2 * 2, at, row % 2, i);
    }
}

// What the values from `weights_at` are too small by.
INLINE float gain_of(Encoding encoding) {
    if (!is_fp8(encoding) || LOOKS_UP_FP8) return 1;
    return encoding == AS_E4M3 ? 256 : 128;
}

// Whether `weights_at` gives a number for NaN. FNUZ's NaN is a sign without a magnitude.
INLINE int hides_nan(Encoding encoding) {
    return encoding == AS_E4M3_FNUZ || (encoding == AS_E4M3 && !LOOKS_UP_FP8);
}

// Keeps NaN's code in any byte that has met it. With its sign set, e4m3's NaN is the greatest unsigned byte,
// and FNUZ's is the least signed one.
INLINE __m256i watch_for_nan(Encoding encoding, __m256i seen, const uint8_t *group) {
    if (encoding == AS_E4M3) return _mm256_max_epu8(seen, load32(group) | _mm256_set1_epi8(-128));
    return _mm256_min_epi8(seen, load32(group));
}

INLINE int has_met_nan(Encoding encoding, __m256i seen) {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(seen, _mm256_set1_epi8(encoding == AS_E4M3 ? -1 : -128)));
}

// A tile, as the loops below want it.
typedef struct {
    const Product *product;
    Rows rows;
    const float *scales;       // for each block of columns
    int groups, block_groups;  // in a row, and in a block
    Prefetcher ahead;
    int pace;  // of the prefetching, for each group that `multiply_block` takes
} FloatTile;

// Multiplies `row_count` rows by `count` tokens, with all their sums in registers.
INLINE void multiply_block(Encoding encoding, int row_count, int count, FloatTile *tile, int first_row,
                           int first_token) {
    // A small block's sums would wait for their last additions, so each is kept in several parts.
    const int ways = MOST(1, LEAST(GROUP_VECTORS, LANES / 2 / (row_count * count)));
    const uint8_t *rows[FLOAT_ROWS];
    const Floats *tokens[FLOAT_TOKENS];
    int which[FLOAT_TOKENS];
    UNROLLED for (int r = 0; r < row_count; r++)
        rows[r] = tile->rows.start + (first_row + r) * tile->rows.stride;
    UNROLLED for (int t = 0; t < count; t++) {
        which[t] = LEAST(first_token + t, tile->product->token_count - 1);
        tokens[t] = tile->product->tokens[which[t]]->values;
    }

    Floats totals[FLOAT_ROWS][FLOAT_TOKENS] = {0};
    __m256i seen[FLOAT_ROWS] = {0};
    const float *scale = tile->scales;
    const Codebook book = tile->product->table->codebook;
    Prefetcher ahead = {tile->ahead.next};  // in a register
    const int pace = tile->pace;
    const size_t groups = tile->groups;
    const size_t block_groups = tile->block_groups;
    size_t group = 0;
    do {
        Floats sums[FLOAT_ROWS][FLOAT_TOKENS][GROUP_VECTORS] = {0};
        const size_t end = LEAST(group + block_groups, groups);
        do {
            const size_t at = group * group_bytes(encoding);
            prefetch_next(&ahead, row_count * group_bytes(encoding), pace);
            UNROLLED for (int r = 0; r < row_count; r++)
                if (hides_nan(encoding)) seen[r] = watch_for_nan(encoding, seen[r], rows[r] + at);
            UNROLLED for (int i = 0; i < GROUP_VECTORS; i++)
                UNROLLED for (int r = 0; r < row_count; r++) {
                    const Floats weights = weights_at(encoding, &book, rows, at, r, i);
                    UNROLLED for (int t = 0; t < count; t++)
                        sums[r][t][i % ways] = multiply_add(weights, tokens[t][group * GROUP_VECTORS + i],
                                                            sums[r][t][i % ways]);
                }
        } while (++group < end);
        UNROLLED for (int r = 0; r < row_count; r++)
            UNROLLED for (int t = 0; t < count; t++) {
                UNROLLED for (int i = 1; i < ways; i++) sums[r][t][0] += sums[r][t][i];
                totals[r][t] = multiply_add(sums[r][t][0], splat(*scale), totals[r][t]);
            }
        scale++;
    } while (is_fp8(encoding) && group < groups);  // only FP8 has blocks
    tile->ahead.next = ahead.next;

    UNROLLED for (int r = 0; r < row_count; r++) {
        const float gain = has_met_nan(encoding, seen[r]) ? NAN : gain_of(encoding);
        UNROLLED for (int t = 0; t < count; t++)
            tile->product->results[which[t]][first_row + r] = total(totals[r][t]) * gain;
    }
    keep_in_span(&tile->ahead);
}

INLINE void multiply_rows(Encoding encoding, const Product *product, Rows rows, Scratch scratch) {
    const Table *table = product->table;
    const int count = product->token_count;
    FloatTile tile = {product, rows, (const float[]){1}, groups_of(table), groups_of(table)};
    if (is_fp8(encoding) && table->scale.data) {  // a block has at least 32 rows, so a tile lies within one
        const View *view = &table->scale;
        float *scales = take(&scratch, view->columns * sizeof(float));
        const uint8_t *stored = row_of(view, product->places[0].expert, product->places[0].first_row);
        widen(stored, view->column_stride, view->type, view->columns, scales);
        tile.scales = scales;
        tile.block_groups = table->group / GROUP;
    }

    // Memory is fastest when one row is read at a time, but FP8 is decoded two rows at a time.
    const int few_rows = is_fp8(encoding) ? 2 : 1;
    const int rows_at_once = count <= 2 ? few_rows : FLOAT_ROWS;
    const int64_t lead = 2 * LEAD_BYTES + (rows_at_once - 1) * table->codes.row_bytes;
    tile.ahead = prefetcher_of(&table->codes, product->places[0], product->places[1], lead);
    if (count <= 2) {
        tile.pace = few_rows * group_bytes(encoding);
        for (int row = 0; row < LANES; row += few_rows) {
            if (count == 1) multiply_block(encoding, few_rows, 1, &tile, row, 0);
            else multiply_block(encoding, few_rows, 2, &tile, row, 0);
        }
        return;
    }
    // One token that is left over has a pass of its own. Two or three are filled up by repeating the last.
    const int passes = (count + FLOAT_TOKENS - 1) / FLOAT_TOKENS;
    tile.pace = (FLOAT_ROWS * group_bytes(encoding) + passes - 1) / passes;
    for (int row = 0; row < LANES; row += FLOAT_ROWS)
        for (int first = 0; first < count; first += FLOAT_TOKENS) {
            if (count - first == 1) multiply_block(encoding, FLOAT_ROWS, 1, &tile, row, first);
            else multiply_block(encoding, FLOAT_ROWS, FLOAT_TOKENS, &tile, row, first);
        }
}

#define FLOAT_FORMAT(name, ...) \
    NOT_INLINE void multiply_rows_##name(const Product *product, Rows rows, Scratch scratch) { \
        multiply_rows(AS_##name, product, rows, scratch); \
    } \
    static void multiply_##name(const Product *product, Scratch scratch) { \
        const Rows rows = rows_of(product->table, &product->table->codes, product->places[0], &scratch); \
        multiply_rows_##name(product, rows, scratch); \
    } \
    const Format format_##name = {.multiply = multiply_##name, __VA_ARGS__}
FLOAT_FORMAT(F32);
FLOAT_FORMAT(F16);
FLOAT_FORMAT(BF16, .evens_first = 1);
FLOAT_FORMAT(E4M3, .evens_first = 1);
FLOAT_FORMAT(E4M3_FNUZ, .evens_first = 1);

// Integers in groups that are no multiple of 16 have no runs, so each tile is first decoded to floats.

INLINE size_t decoded_tile_bytes(const Table *table) {
    return LANES * groups_of(table) * GROUP * sizeof(float);
}

static void decode_row(const Table *table, int bits, const uint8_t *codes, int expert, int row,
                       float *restrict out) {
    const int flip = table->is_signed ? 128 : 0;
    if (bits == 8) {
        for (int i = 0; i < table->columns; i++) out[i] = codes[i] ^ flip;
    } else {
        for (int i = 0; i < table->columns / 2; i++) {
            out[2 * i] = codes[i] & 15;
            out[2 * i + 1] = codes[i] >> 4;
        }
    }
    const uint8_t *scales = row_of(&table->scale, expert, row);
    const uint8_t *zeros = table->zero.data ? row_of(&table->zero, expert, row) : NULL;
    const int own_bit = zeros ? row % table->zero.rows_each * bits : 0;
    for (int group = 0; group < table->scale.columns; group++, out += table->group) {
        const float scale = value_at(scales + group * table->scale.column_stride, table->scale.type);
        int zero = 1 << (bits - 1);
        if (zeros)
            zero = zeros[group * table->zero.column_stride + own_bit / 8] >> own_bit % 8 & ((1 << bits) - 1);
        for (int i = 0; i < table->group; i++) out[i] = (out[i] - zero) * scale;
    }
}

static void multiply_decoded(const Product *product, Scratch scratch, int bits) {
    const Table *table = product->table;
    const Place place = product->places[0];
    const Rows codes = rows_of(table, &table->codes, place, &scratch);
    const size_t bytes = decoded_tile_bytes(table);
    uint8_t *decoded = memset(take(&scratch, bytes), 0, bytes);
    for (int i = 0; i < LEAST(LANES, table->rows - place.first_row); i++)
        decode_row(table, bits, codes.start + i * codes.stride, place.expert, place.first_row + i,
                   (float *)(decoded + i * bytes / LANES));
    multiply_rows_F32(product, (Rows){decoded, bytes / LANES}, scratch);
}

static void multiply_int4_by_1(const Product *product, Scratch scratch) {
    multiply_decoded(product, scratch, 4);
}
static void multiply_int8_by_1(const Product *product, Scratch scratch) {
    multiply_decoded(product, scratch, 8);
}
const Format format_INT4_BY_1 = {.multiply = multiply_int4_by_1};
const Format format_INT8_BY_1 = {.multiply = multiply_int8_by_1};
