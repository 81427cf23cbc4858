// The product of a tile in any quantised format and some tokens. It goes along the tile a panel at a time:
// it transposes the panel's bytes, has the format decode each group, and multiplies that by every term.
#pragma once
#include "prefetch.h"
#include "tokens.h"

enum { TERMS_AT_ONCE = 4 };  // more are no faster
enum { TRANSPOSED_BYTES = 4 * TRANSPOSED_WORDS };
enum { MOST_PANEL_WORDS = PANEL_COLUMNS / 4 + 2 * TRANSPOSED_WORDS };  // 8-bit codes, and their scales

// A tile's work in progress.
typedef struct {
    Source source;
    Rows codes;
    Prefetcher ahead;
    int term_count;
    const TokenGroup *terms[MOST_TOKENS * MOST_TERMS];
    Floats sums[MOST_TOKENS * MOST_TERMS];  // for each term
} Work;

// What the product of a group depends on. It is a constant wherever it is used.
typedef struct {
    int run;
    Formula formula;
    int code_bits;
} Kind;

// Sums one run's products with each of `count` terms, which share each load of its codes.
INLINE void multiply_run(Kind kind, const Group *weights, int run, int count, const TokenGroup *const *terms,
                         Floats *products) {
    Sum sums[TERMS_AT_ONCE];
    UNROLLED for (int t = 0; t < count; t++)
        sums[t] = sum_from(kind.formula == SYMMETRIC ? terms[t]->corrections[run].start : 0);
    UNROLLED for (int i = run * kind.run / 4; i < (run + 1) * kind.run / 4; i++)
        UNROLLED for (int t = 0; t < count; t++)
            sums[t] = add_products(sums[t], kind.code_bits, weights->codes[i], &terms[t]->integers[i]);
    UNROLLED for (int t = 0; t < count; t++) {
        products[t] = to_floats(value_of(sums[t]));
        // Before any scaling, so that a weight of zero cancels exactly, whatever value it meets.
        if (kind.formula == WITH_ZERO)
            products[t] =
                multiply_add(-weights->shifts[run], splat(terms[t]->corrections[run].sum), products[t]);
    }
}

// Adds the products of a group and `count` terms to the terms' sums.
INLINE void multiply_group(Kind kind, const Group *weights, int count, const TokenGroup *const *terms,
                           Floats *sums) {
    Floats products[TERMS_AT_ONCE];
    if (kind.run == GROUP && kind.formula != WITH_OFFSET) {
        multiply_run(kind, weights, 0, count, terms, products);
        UNROLLED for (int t = 0; t < count; t++)  // the step comes first, or FP4's scale could overflow
            sums[t] = multiply_add(products[t], weights->scales[0] * splat(terms[t]->step), sums[t]);
        return;
    }
    Floats scaled[TERMS_AT_ONCE];
    UNROLLED for (int run = 0; run < GROUP / kind.run; run++) {
        multiply_run(kind, weights, run, count, terms, products);
        UNROLLED for (int t = 0; t < count; t++) {
            const Floats scale = weights->scales[run];
            scaled[t] = run == 0 ? products[t] * scale : multiply_add(products[t], scale, scaled[t]);
            if (kind.formula == WITH_OFFSET)
                scaled[t] =
                    multiply_add(weights->shifts[run], splat(terms[t]->corrections[run].sum), scaled[t]);
        }
    }
    UNROLLED for (int t = 0; t < count; t++)
        sums[t] = multiply_add(scaled[t], splat(terms[t]->step), sums[t]);
}

// With many terms, a whole panel is decoded first, and several terms at a time go along it.

typedef struct {
    Group groups[PANEL_GROUPS];
    int first_group, count;  // its place in the row
    int prefetched;          // bytes, for each group in each pass
} Panel;

INLINE void multiply_some_terms(Kind kind, const Panel *panel, Work *work, int first, int count) {
    const TokenGroup *terms[TERMS_AT_ONCE];
    Floats sums[TERMS_AT_ONCE];
    UNROLLED for (int t = 0; t < count; t++) {
        terms[t] = work->terms[first + t] + panel->first_group;
        sums[t] = work->sums[first + t];
    }
    for (const Group *group = panel->groups; group < panel->groups + panel->count; group++) {
        prefetch_range(work->ahead.next, panel->prefetched);
        work->ahead.next += panel->prefetched;
        multiply_group(kind, group, count, terms, sums);
        UNROLLED for (int t = 0; t < count; t++) terms[t]++;
    }
    UNROLLED for (int t = 0; t < count; t++) work->sums[first + t] = sums[t];
}

INLINE void multiply_every_term(Kind kind, const Panel *panel, Work *work) {
    int done = 0;
    for (; done + TERMS_AT_ONCE <= work->term_count; done += TERMS_AT_ONCE)
        multiply_some_terms(kind, panel, work, done, TERMS_AT_ONCE);
    for (; done < work->term_count; done++) multiply_some_terms(kind, panel, work, done, 1);
}

INLINE void multiply_by_formula(const Format *format, int run, int code_bits, const Panel *panel,
                                Work *work) {
    switch (format->formula) {
    case SYMMETRIC: return multiply_every_term((Kind){run, SYMMETRIC, code_bits}, panel, work);
    case WITH_OFFSET: return multiply_every_term((Kind){run, WITH_OFFSET, code_bits}, panel, work);
    case WITH_ZERO: return multiply_every_term((Kind){run, WITH_ZERO, code_bits}, panel, work);
    }
}

// Formats of one kind share this code, since a copy for each would be slow to compile.
NOT_INLINE void multiply_panel(const Format *format, const Panel *panel, Work *work) {
    const int is_narrow = multiplies_bytes(format->code_bits);
    if (format->run == GROUP) {
        if (is_narrow) multiply_by_formula(format, GROUP, 5, panel, work);
        else multiply_by_formula(format, GROUP, 8, panel, work);
    } else {
        if (is_narrow) multiply_by_formula(format, 16, 5, panel, work);
        else multiply_by_formula(format, 16, 8, panel, work);
    }
}

NOT_INLINE void transpose_panel(Rows codes, int first_byte, int end_byte, Words *out) {
    for (int at = first_byte; at < end_byte; at += TRANSPOSED_BYTES, out += TRANSPOSED_WORDS)
        transpose(codes.start + at, codes.stride, out);
}

// Transposes whole rows of a tensor of scales or zero points.
static const Words *transposed_rows(const Table *table, const View *view, Place place, Scratch *scratch) {
    Words *words = take(scratch, LANES * copied_row_bytes(view));
    const Rows rows = rows_of(table, view, place, scratch);
    for (int at = 0; at < view->row_bytes; at += TRANSPOSED_BYTES)
        transpose(rows.start + at, rows.stride, words + at / 4);
    return words;
}

NOT_INLINE void start_work(Work *work, const Product *product, Scratch *scratch) {
    const Table *table = product->table;
    int count = 0;
    for (int i = 0; i < product->token_count; i++)
        for (int term = 0; term < product->tokens[i]->terms; term++, count++) {
            work->terms[count] = (const TokenGroup *)product->tokens[i]->values + term * groups_of(table);
            work->sums[count] = splat(0);
        }
    work->term_count = count;
    work->ahead = prefetcher_of(&table->codes, product->places[1], product->places[2], LEAD_BYTES);
    work->codes = rows_of(table, &table->codes, product->places[0], scratch);
    work->source.table = table;
    if (table->scale.data) {
        prefetch_tile(&table->scale, product->places[2]);
        prefetch_tile(&table->zero, product->places[2]);
        table->format->read_scales(product->places[0], scratch, &work->source);
    }
}

INLINE void sum_terms(const Work *work, const Product *product) {
    const Floats *sum = work->sums;
    for (int i = 0; i < product->token_count; i++) {
        Floats result = *sum++;
        for (int term = 1; term < product->tokens[i]->terms; term++) result += *sum++;
        product->results[i] = result;
    }
}

INLINE void keep_group(const Format *format, const Group *group, Group *kept) {
    FOR_EACH_WORD(i) kept->codes[i] = group->codes[i];
    UNROLLED for (int part = 0; part < GROUP / format->run; part++) {
        kept->scales[part] = group->scales[part];
        if (format->formula != SYMMETRIC) kept->shifts[part] = group->shifts[part];
    }
}

// The bytes of a tile that one group uses up, which set the pace of the prefetching.
INLINE int tile_bytes_each_group(const Format *format) { return LANES * format->panel_bytes / PANEL_GROUPS; }

// What becomes of a decoded group. With one term or a few, it is multiplied while it is in registers.
typedef enum { FOR_ONE_TERM, FOR_FEW_TERMS, INTO_PANEL } Use;

INLINE void decode_groups(const Format *format, Decoder *decode, const Source *source, unsigned count,
                          Work *work, Use use, Panel *panel) {
    const int prefetched = tile_bytes_each_group(format);
    const Kind kind = {format->run, format->formula, format->code_bits};
    const int term_count = work->term_count;
    const TokenGroup *only_term = work->terms[0] + source->first_group;
    Floats only_sum = work->sums[0];
    for (unsigned turn = 0; turn * format->unrolled < count; turn++) {
        UNROLLED for (unsigned i = 0; i < format->unrolled; i++) {
            const unsigned group = turn * format->unrolled + i;
            if (group == count) break;
            if (use != INTO_PANEL) prefetch_next(&work->ahead, prefetched, prefetched);
            Group weights;
            decode(source, group, &weights);
            if (use == FOR_ONE_TERM) {
                const TokenGroup *term = only_term + group;
                multiply_group(kind, &weights, 1, &term, &only_sum);
            } else if (use == FOR_FEW_TERMS) {
                for (int t = 0; t < term_count; t++) {
                    const TokenGroup *term = work->terms[t] + source->first_group + group;
                    multiply_group(kind, &weights, 1, &term, work->sums + t);
                }
            } else {
                keep_group(format, &weights, panel->groups + group);
            }
        }
    }
    if (use == FOR_ONE_TERM) work->sums[0] = only_sum;
}

// This is compiled once for each format, whose fields are then constants.
INLINE void multiply_integers(const Format *format, Decoder *decode, const Product *product,
                              Scratch scratch) {
    const int row_bytes = product->table->codes.row_bytes;
    const int groups = groups_of(product->table);
    Work work;
    start_work(&work, product, &scratch);
    const int has_few_terms = work.term_count <= FEW_TERMS;
    const int passes = work.term_count / TERMS_AT_ONCE + work.term_count % TERMS_AT_ONCE;

    Words words[MOST_PANEL_WORDS];
    Indices indices[2 * PANEL_GROUPS];
    Source source = work.source;
    source.words = words;
    source.indices = indices;
    Panel panel;
    for (int first_group = 0; first_group < groups; first_group += PANEL_GROUPS) {
        const int first_byte = first_group / PANEL_GROUPS * format->panel_bytes;
        const int end_byte = LEAST(first_byte + format->panel_bytes, row_bytes);
        transpose_panel(work.codes, first_byte, end_byte, words);
        keep_in_span(&work.ahead);
        if (format->read_indices) format->read_indices(words, indices);
        source.first_group = first_group;
        const int is_whole = format->unrolled == PANEL_GROUPS || first_group + PANEL_GROUPS <= groups;
        const unsigned count = is_whole ? PANEL_GROUPS : groups - first_group;
        if (work.term_count == 1) {
            decode_groups(format, decode, &source, count, &work, FOR_ONE_TERM, NULL);
        } else if (FEW_TERMS > 1 && has_few_terms) {
            decode_groups(format, decode, &source, count, &work, FOR_FEW_TERMS, NULL);
        } else {
            decode_groups(format, decode, &source, count, &work, INTO_PANEL, &panel);
            panel.first_group = first_group;
            panel.count = count;
            panel.prefetched = tile_bytes_each_group(format) / passes;
            multiply_panel(format, &panel, &work);
        }
    }
    sum_terms(&work, product);
}

// Defines a quantised format, from its decoder and the rest of its fields.
#define QUANTISED_FORMAT(name, decoder, ...) \
    static void multiply_##name(const Product *product, Scratch scratch) { \
        static const Format constants = {__VA_ARGS__}; \
        multiply_integers(&constants, decoder, product, scratch); \
    } \
    const Format format_##name = {.multiply = multiply_##name, __VA_ARGS__}
