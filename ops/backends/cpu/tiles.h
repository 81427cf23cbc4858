// A tile is LANES neighbouring rows of one expert. The kernels take a table a tile at a time.
#pragma once
#include "views.h"

enum { GROUP = 32 };            // columns that the kernels take at once
enum { OVERREAD_BYTES = 128 };  // a kernel may read this far past the end of a row

// One thread's working memory. A function takes from its own copy, so all is given back when it returns.
typedef struct {
    uintptr_t free;
} Scratch;

INLINE void *take(Scratch *scratch, size_t bytes) {
    void *start = (void *)scratch->free;
    scratch->free += rounded_up(bytes, LINE_BYTES);
    return start;
}

// Where a tile is in its table.
typedef struct {
    int expert, first_row;
} Place;

// A tile's share of one tensor. Each row is contiguous.
typedef struct {
    const uint8_t *start;
    int64_t stride;
} Rows;

// The room that a copy of a row takes.
INLINE size_t copied_row_bytes(const View *view) {
    return rounded_up(view->row_bytes + OVERREAD_BYTES, LINE_BYTES);
}

INLINE void gather(const uint8_t *from, int64_t stride, int size, int count, uint8_t *to) {
    for (int i = 0; i < count; i++) memcpy(to + i * size, from + i * stride, size);
}

static void copy_row(const View *view, int expert, int row, uint8_t *to) {
    enum { SHUFFLED_ROWS = 16, SHUFFLED_BYTES = 16 };
    const int size = size_of(view->type);
    const uint8_t *from = row_of(view, expert, row);
    if (view->is_shuffled) {
        from = row_of(view, expert, row - row % SHUFFLED_ROWS) + row % SHUFFLED_ROWS * SHUFFLED_BYTES;
        gather(from, SHUFFLED_ROWS * SHUFFLED_BYTES, SHUFFLED_BYTES, view->row_bytes / SHUFFLED_BYTES, to);
    } else if (view->column_stride == size) {
        memcpy(to, from, view->row_bytes);
    } else if (size == 1) {
        gather(from, view->column_stride, 1, view->columns, to);
    } else if (size == 2) {
        gather(from, view->column_stride, 2, view->columns, to);
    } else {
        gather(from, view->column_stride, 4, view->columns, to);
    }
}

// Copies a tile, and pads it with zeros: after each row, and in place of any rows past the table's last.
NOT_INLINE Rows copied_rows(const Table *table, const View *view, Place place, Scratch *scratch) {
    const size_t stride = copied_row_bytes(view);
    uint8_t *start = take(scratch, LANES * stride);
    memset(start, 0, LANES * stride);
    for (int i = 0; i < LEAST(LANES, table->rows - place.first_row); i++)
        copy_row(view, place.expert, place.first_row + i, start + i * stride);
    return (Rows){start, stride};
}

// Gives a tile where it lies, if the kernels can read it there, or else a copy. Odd strides and a table's
// edges are dealt with here alone, so they cannot change a result's bits.
INLINE Rows rows_of(const Table *table, const View *view, Place place, Scratch *scratch) {
    const int is_plain =
        view->column_stride == size_of(view->type) && view->rows_each == 1 && !view->is_shuffled;
    // A row that ends within a group needs zeros after it, since zero times another row's NaN is NaN.
    const int is_whole = place.first_row + LANES <= table->rows && table->columns % GROUP == 0;
    if (is_plain && is_whole) {
        const uint8_t *start = row_of(view, place.expert, place.first_row);
        const uint8_t *last_row = start + (LANES - 1) * view->row_stride;
        if (view->end - last_row >= view->row_bytes + OVERREAD_BYTES) return (Rows){start, view->row_stride};
    }
    return copied_rows(table, view, place, scratch);
}
