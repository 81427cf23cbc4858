// Some rows of one expert's matrix, times the tokens that chose that expert.
#pragma once
#include "codebook_formats.h"
#include "float_product.h"
#include "grouped_formats.h"

// One token's use of one expert, in one table. Its result for a row is
// `weight * (factor * product + bias)`.
typedef struct {
    const Token *token;
    size_t output;  // which row of the Outputs
    float factor, weight;
} Slot;

// Where results go: `start[slot.output * stride + row - first_row]`, in whole tiles.
typedef struct {
    float *start;
    size_t stride;
    int first_row;
    int adds;  // to what is there
} Outputs;

// The most that `project` takes of its scratch memory.
static size_t project_scratch_bytes(const Table *table) {
    const size_t codes = LANES * copied_row_bytes(&table->codes) + decoded_tile_bytes(table);
    // Scales and zero points may each be copied, transposed and widened.
    const size_t sides = 2 * LANES * (copied_row_bytes(&table->scale) + copied_row_bytes(&table->zero));
    return codes + sides + 2 * widened_bytes(table);
}

// Asks for what the prefetching along a run of tiles takes for granted at its start.
static void prefetch_start(const Table *table, Place place) {
    const uintptr_t start = (uintptr_t)row_of(&table->codes, place.expert, place.first_row);
    const int rows = table->format->run ? LANES : 0;  // floats are read in order
    prefetch_range(start, rows * LEAST(table->codes.row_stride, 2 * table->codes.row_bytes) + LEAD_BYTES);
    prefetch_tile(&table->scale, place);
    prefetch_tile(&table->zero, place);
}

static void write_results(const Product *product, const Slot *slots, const Outputs *outputs) {
    const Table *table = product->table;
    const Place place = product->places[0];
    const int rows = LEAST(LANES, table->rows - place.first_row);
    const Floats scale =
        table->row_scale.data ? column_of(&table->row_scale, place.expert, place.first_row, rows) : splat(1);
    const Floats bias =
        table->bias.data ? column_of(&table->bias, place.expert, place.first_row, rows) : splat(0);
    float *start = outputs->start + (place.first_row - outputs->first_row);
    for (int i = 0; i < product->token_count; i++) {
        Floats *out = (Floats *)(start + slots[i].output * outputs->stride);
        const Floats result = multiply_add(product->results[i] * scale, splat(slots[i].factor), bias);
        *out = outputs->adds ? multiply_add(result, splat(slots[i].weight), *out) : result;
    }
}

// Computes the rows from `first`, which starts a tile, up to `end_row`. The caller will go on at `after`.
static void project(const Table *table, Place first, int end_row, Place after, const Slot *slots, int count,
                    const Outputs *outputs, Scratch scratch) {
    const Token *tokens[MOST_TOKENS];
    Floats results[MOST_TOKENS];
    Product product = {.table = table, .tokens = tokens, .results = results};
    for (int done = 0; done < count; done += product.token_count) {
        product.token_count = LEAST(MOST_TOKENS, count - done);
        for (int i = 0; i < product.token_count; i++) tokens[i] = slots[done + i].token;
        for (int row = first.first_row; row < end_row; row += LANES) {
            UNROLLED for (int i = 0; i < 3; i++) {
                const int beyond = row + i * LANES - end_row;
                product.places[i] = beyond < 0 ? (Place){first.expert, row + i * LANES}
                                               : (Place){after.expert, after.first_row + beyond};
            }
            prefetch_tile(&table->row_scale, product.places[2]);
            prefetch_tile(&table->bias, product.places[2]);
            table->format->multiply(&product, scratch);
            write_results(&product, slots + done, outputs);
        }
    }
}
