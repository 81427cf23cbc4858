// Some rows of one expert's matrix, times the tokens that chose it.
#pragma once
#include "integer_rows.h"

enum { FEW_TOKENS = 2 };    // up to this many, decoding a row again costs less than storing it
enum { CACHED_ROWS = 32 };  // of 4 bits, which one tile of tokens after another reads

typedef struct {
    const float *input;  // padded, and in the order of the table's pieces
    float *output;       // one for each row
    float factor;        // applied before the bias
} Slot;

INLINE int padded(int columns) { return (columns + PIECE - 1) / PIECE * PIECE; }

// Floats that one thread needs.
INLINE int scratch_size(const Table *table) { return (TILE_ROWS + 1) * padded(table->columns); }

INLINE void any_row(Format format, const Table *table, int expert, int row, float *scratch, Sink *sink) {
    if (format == MX) mx_row(table, expert, row, sink);
    else if (format < Q4_0) plain_row(format, table, expert, row, scratch, sink);
    else ggml_row(format, table, expert, row, scratch, sink);
}

// Each row's product with `input`; or with none, each row's values, padded.
INLINE void some_rows(Format format, const Table table, int expert, int first, int end, float *scratch,
                      const float *input, float *output) {
    for (int row = first; !input && row < end; row++, output += padded(table.columns))
        any_row(format, &table, expert, row, scratch, &(Sink){.stores = 1, .output = output});
    for (int row = first; input && row < end; row++) {
        Sink sink = {.input = input};
        any_row(format, &table, expert, row, scratch, &sink);
        *output++ = total(add(add(sink.sums[0], sink.sums[1]), add(sink.sums[2], sink.sums[3])));
    }
}

// Compiled once for each format.
#define ROWS_OF(name) \
    static void rows_##name(const Table *table, int expert, int first, int end, float *scratch, \
                            const float *input, float *output) { \
        some_rows(name, *table, expert, first, end, scratch, input, output); \
    }
#define NAMED(name) rows_##name,
EACH_FORMAT(ROWS_OF)
static __typeof__(rows_F32) *const ROWS[] = {EACH_FORMAT(NAMED)};

// Decoded rows times tokens. Where either runs short, the last is computed again.
static void multiply_tile(const float *rows, int width, int first, int row_count, const Slot *slots,
                          int count) {
    Vector sums[TILE_ROWS][TILE_TOKENS] = {0};
    const float *weights[TILE_ROWS], *inputs[TILE_TOKENS];
    for (int r = 0; r < TILE_ROWS; r++) weights[r] = rows + (r < row_count ? r : row_count - 1) * width;
    for (int t = 0; t < TILE_TOKENS; t++) inputs[t] = slots[t < count ? t : count - 1].input;
    for (int k = 0; k < width; k += 16)
        for (int r = 0; r < TILE_ROWS; r++)
            for (int t = 0; t < TILE_TOKENS; t++)
                sums[r][t] = multiply_add(load(weights[r] + k), load(inputs[t] + k), sums[r][t]);
    for (int r = 0; r < TILE_ROWS; r++)
        for (int t = 0; t < TILE_TOKENS; t++)
            if (r < row_count && t < count) slots[t].output[first + r] = total(sums[r][t]);
}

// `tile` tokens share each decoded span. Where they run short, the first is computed again.
INLINE void integer_tile(Format format, int tile, const Table table, int expert, int first, int end,
                         const Slot *slots, int count, float *scratch) {
    const TokenSpan *tokens[INTEGER_TOKENS];
    float products[INTEGER_TOKENS];
    for (int t = 0; t < tile; t++) tokens[t] = (const TokenSpan *)slots[t < count ? t : 0].input;
    for (int row = first; row < end; row++) {
        integer_row(format, &table, open_row(format, &table, expert, row, scratch), tokens, tile, products);
        for (int t = 0; t < tile; t++)
            if (t < count) slots[t].output[row] = products[t];
    }
}

#define INTEGER_ROWS_OF(name) \
    static void integer_rows_##name(const Table *table, int expert, int first, int end, const Slot *slots, \
                                    int count, float *scratch) { \
        if (count == 1) integer_tile(name, 1, *table, expert, first, end, slots, 1, scratch); \
        else if (count == 2) integer_tile(name, 2, *table, expert, first, end, slots, 2, scratch); \
        else integer_tile(name, INTEGER_TOKENS, *table, expert, first, end, slots, count, scratch); \
    }
#define INTEGER_NAMED(name) [name] = integer_rows_##name,
EACH_INTEGER_FORMAT(INTEGER_ROWS_OF)
static __typeof__(integer_rows_MX) *const INTEGER_ROWS[] = {EACH_INTEGER_FORMAT(INTEGER_NAMED)};

static void project(const Table *table, Type tokens, int expert, int first, int end, const Slot *slots,
                    int count, float *scratch) {
    const int width = padded(table->columns);
    if (multiplies_integers(table, tokens)) {
        for (int start = first, step = count <= INTEGER_TOKENS ? end : CACHED_ROWS; start < end;
             start += step)
            for (int t = 0; t < count; t += INTEGER_TOKENS)
                INTEGER_ROWS[table->format](table, expert, start, start + step < end ? start + step : end,
                                            slots + t, count - t, scratch);
    } else if (count <= FEW_TOKENS) {
        for (int start = first, step = count == 1 ? end : TILE_ROWS; start < end; start += step)
            for (int t = 0; t < count; t++)
                ROWS[table->format](table, expert, start, start + step < end ? start + step : end, scratch,
                                    slots[t].input, slots[t].output + start);
    } else {
        for (int start = first; start < end; start += TILE_ROWS) {
            const int rows = end - start < TILE_ROWS ? end - start : TILE_ROWS;
            ROWS[table->format](table, expert, start, start + rows, scratch, NULL, scratch + width);
            for (int t = 0; t < count; t += TILE_TOKENS)
                multiply_tile(scratch + width, width, start, rows, slots + t, count - t);
        }
    }
    for (int r = first; r < end; r++) {
        const float scale =
            table->gain * (table->row_scale.data ? element(&table->row_scale, expert, r, 0) : 1);
        const float bias = table->bias.data ? element(&table->bias, expert, r, 0) : 0;
        for (int t = 0; t < count; t++)
            slots[t].output[r] = slots[t].output[r] * scale * slots[t].factor + bias;
    }
}
