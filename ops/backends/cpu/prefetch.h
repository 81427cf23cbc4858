// Asking for weights before they are needed.
//
// The hardware does not foresee a tile whose rows are read side by side, and memory is fastest when it is
// read in order. So while the kernels compute, they prefetch later rows line by line, as fast as they use
// lines up.
#pragma once
#include "tiles.h"

enum { LEAD_BYTES = 4096 };  // covers the latency of memory

// Walks through one tile and then another. Its addresses are numbers, as they may lie outside the table.
typedef struct {
    uintptr_t next;
    uintptr_t span_end;  // a span is a whole tile, or a row if there are gaps between the rows
    uintptr_t first_tile_end, second_tile;
    int64_t span_bytes, span_stride;
} Prefetcher;

// Fetches a line into the second cache. Fetching into the first makes 4-bit formats a third slower on Zen 4.
INLINE void prefetch_line(uintptr_t address) {
    enum { FOR_READING = 0, SECOND_CACHE = 2 };
    __builtin_prefetch((const void *)address, FOR_READING, SECOND_CACHE);
}

INLINE void prefetch_range(uintptr_t start, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += LINE_BYTES) prefetch_line(start + i);
}

// Goes on in the following spans, by as much as the last was overrun.
NOT_INLINE void leave_span(Prefetcher *ahead) {
    while (ahead->next >= ahead->span_end) {
        const int64_t overrun = ahead->next - ahead->span_end;
        uintptr_t start = ahead->span_end - ahead->span_bytes + ahead->span_stride;
        if (start == ahead->first_tile_end) {
            start = ahead->second_tile;
            ahead->first_tile_end = 0;
        }
        if (start != ahead->span_end) prefetch_range(start, LEAST(overrun, ahead->span_bytes));
        ahead->next = start + overrun;
        ahead->span_end = start + ahead->span_bytes;
    }
}

// Starts `lead` bytes into the first tile, since those have been asked for already.
INLINE Prefetcher prefetcher_of(const View *view, Place first, Place second, int64_t lead) {
    const uintptr_t start = (uintptr_t)row_of(view, first.expert, first.first_row);
    const int64_t tile_bytes = LANES * view->row_stride;
    const int has_gaps = view->row_stride != view->row_bytes;
    Prefetcher ahead = {
        .first_tile_end = start + tile_bytes,
        .second_tile = (uintptr_t)row_of(view, second.expert, second.first_row),
        .span_bytes = has_gaps ? view->row_bytes : tile_bytes,
        .span_stride = has_gaps ? view->row_stride : tile_bytes,
    };
    const int whole_spans = has_gaps ? LEAST(lead / view->row_bytes, LANES - 1) : 0;
    const uintptr_t span = start + whole_spans * ahead.span_stride;
    ahead.span_end = span + ahead.span_bytes;
    ahead.next = LEAST(span + lead - whole_spans * ahead.span_bytes, ahead.span_end);
    return ahead;
}

// Prefetches `bytes`, which should be a constant. It moves on by `pace`, which may be less.
INLINE void prefetch_next(Prefetcher *ahead, int bytes, int pace) {
    UNROLLED for (int i = 0; i < bytes; i += LINE_BYTES) prefetch_line(ahead->next + i);
    ahead->next += pace;
}

// Call this now and then. What is prefetched between a span's end and the call is wasted.
INLINE void keep_in_span(Prefetcher *ahead) {
    if (__builtin_expect(ahead->next >= ahead->span_end, 0)) leave_span(ahead);
}

// Prefetches a tile of scales, zero points or biases at once, since those are small.
INLINE void prefetch_tile(const View *view, Place place) {
    if (!view->data) return;
    const int rows = view->rows_each == 1 ? LANES : (LANES + view->rows_each - 1) / view->rows_each;
    const int64_t bytes = rows * LEAST(view->row_stride, 2 * view->row_bytes);
    prefetch_range((uintptr_t)row_of(view, place.expert, place.first_row), bytes);
}
