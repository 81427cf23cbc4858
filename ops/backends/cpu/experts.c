// A layer's experts for one batch. The slots are sorted by expert, and then the threads go through four
// phases: prepare the tokens, multiply by gate and up, activate, and multiply by down and sum.
#include <stdlib.h>

#include "activation.h"
#include "phases.h"
#include "project.h"

enum { TOKENS_PHASE, UP_PHASE, ACTIVATION_PHASE, DOWN_PHASE, PHASES };
enum { MOST_CLAIMED_ROWS = 256, MOST_CLAIMED_TILES = MOST_CLAIMED_ROWS / LANES, MOST_CLAIMED_TOKENS = 8 };

// The tokens of one table, with the slots that use them.
typedef struct {
    Token *tokens;
    uint8_t *room;  // for each token's values
    Slot *slots;    // sorted by expert
} Inputs;

typedef struct {
    const Layer *layer;
    const Batch *batch;
    int threads;
    int hit_count;  // experts that any slot has chosen
    int *hit;       // which those are
    int *starts;    // where each one's slots start, and after them where the last one's end
    int *counts;    // of slots, for each of the layer's experts
    int *chosen;    // the expert of each of the batch's slots, or -1
    Inputs up[MOST_UP_TABLES], down;
    float *projected;  // for each sorted slot, the results of gate and up
    uint8_t *scratch;  // for each thread
    Share *shares;
    Phase phases[PHASES];
} Job;

INLINE int tiles_of(const Table *table) { return (table->rows + LANES - 1) / LANES; }
INLINE size_t slots_of(const Job *job) { return job->batch->tokens * job->batch->top_k; }
INLINE size_t projected_stride(const Layer *layer) { return layer->up_tables * tiles_of(layer->up) * LANES; }
INLINE size_t output_rows(const Job *job) {
    return job->layer->up_tables ? job->batch->tokens : slots_of(job);
}
INLINE size_t floats_bytes(const Table *table) { return groups_of(table) * GROUP * sizeof(float); }

// Memory

static size_t thread_scratch_bytes(const Job *job) {
    const Layer *layer = job->layer;
    size_t most = output_rows(job) * MOST_CLAIMED_ROWS * sizeof(float) + project_scratch_bytes(&layer->down);
    for (int i = 0; i < layer->up_tables; i++) most = MOST(most, project_scratch_bytes(layer->up + i));
    return most;  // preparing a token takes two rows of floats, which is less
}

static Inputs room_for_inputs(const Job *job, const Table *table, size_t tokens, Scratch *memory) {
    Inputs inputs;
    inputs.tokens = take(memory, tokens * sizeof(Token));
    inputs.slots = take(memory, slots_of(job) * sizeof(Slot));
    inputs.room = take(memory, tokens * token_bytes(table));
    return inputs;
}

// Points the job's arrays into memory at `start`, and gives the bytes that they take.
static size_t lay_out(Job *job, uint8_t *start) {
    const Layer *layer = job->layer;
    const size_t tokens = job->batch->tokens;
    Scratch memory = {(uintptr_t)start};
    job->shares = take(&memory, PHASES * job->threads * sizeof(Share));
    job->hit = take(&memory, layer->experts * sizeof(int));
    job->starts = take(&memory, (layer->experts + 1) * sizeof(int));
    job->counts = take(&memory, layer->experts * sizeof(int));
    job->chosen = take(&memory, slots_of(job) * sizeof(int));
    for (int i = 0; i < layer->up_tables; i++)
        job->up[i] = room_for_inputs(job, layer->up + i, tokens, &memory);
    job->down = room_for_inputs(job, &layer->down, layer->up_tables ? slots_of(job) : tokens, &memory);
    job->projected = take(&memory, slots_of(job) * projected_stride(layer) * sizeof(float));
    job->scratch = take(&memory, job->threads * thread_scratch_bytes(job));
    return memory.free - (uintptr_t)start;
}

// One call's memory is kept for the next, since a long batch would take thousands of page faults.
typedef struct {
    size_t bytes;
    _Alignas(LINE_BYTES) uint8_t start[];
} Workspace;

#ifndef MOST_KEPT_BYTES  // the address sanitiser sees more if none is kept
#define MOST_KEPT_BYTES (256 << 20)
#endif
static _Atomic(Workspace *) kept_workspace;

static Workspace *borrow_workspace(size_t bytes) {
    Workspace *workspace = atomic_exchange(&kept_workspace, NULL);
    if (workspace && workspace->bytes >= bytes) return workspace;
    free(workspace);
    workspace = aligned_alloc(LINE_BYTES, sizeof(Workspace) + bytes);
    if (workspace) workspace->bytes = bytes;
    return workspace;
}

static void return_workspace(Workspace *workspace) {
    free(workspace->bytes > MOST_KEPT_BYTES ? workspace : atomic_exchange(&kept_workspace, workspace));
}

// Sorting

static int expert_of(const Layer *layer, float id) {
    if (!(id >= 0 && id < layer->ids)) return -1;
    if (layer->expert_map.data) id = element(&layer->expert_map, 0, id, 0);
    return id >= 0 && id < layer->experts ? id : -1;
}

static void fill_slot(Job *job, size_t place, int token, int choice) {
    const Layer *layer = job->layer;
    if (!layer->up_tables) {
        job->down.slots[place] = (Slot){job->down.tokens + token, token * job->batch->top_k + choice, 1, 1};
        return;
    }
    const View weights = view_of(&job->batch->weights);
    const float weight = element(&weights, 0, token, choice);
    for (int i = 0; i < layer->up_tables; i++)
        job->up[i].slots[place] =
            (Slot){job->up[i].tokens + token, place, layer->weight_on_input ? weight : 1, 1};
    job->down.slots[place] = (Slot){job->down.tokens + place, token, 1, layer->weight_on_input ? 1 : weight};
}

static void sort_slots(Job *job) {
    const Layer *layer = job->layer;
    const View ids = view_of(&job->batch->ids);
    const int top_k = job->batch->top_k;
    memset(job->counts, 0, layer->experts * sizeof(int));
    for (int slot = 0; slot < slots_of(job); slot++) {
        job->chosen[slot] = expert_of(layer, element(&ids, 0, slot / top_k, slot % top_k));
        if (job->chosen[slot] >= 0) job->counts[job->chosen[slot]]++;
    }
    int *next_places = job->counts;
    job->starts[0] = 0;
    for (int expert = 0; expert < layer->experts; expert++) {
        if (!job->counts[expert]) continue;
        const int index = job->hit_count++;
        job->hit[index] = expert;
        job->starts[index + 1] = job->starts[index] + job->counts[expert];
        next_places[expert] = job->starts[index];
    }
    for (int slot = 0; slot < slots_of(job); slot++)
        if (job->chosen[slot] >= 0)
            fill_slot(job, next_places[job->chosen[slot]]++, slot / top_k, slot % top_k);
}

// The phases

static void keep_token(const Job *job, const Table *table, const Inputs *inputs, size_t index, float *values,
                       Scratch scratch) {
    void *room = inputs->room + index * token_bytes(table);
    inputs->tokens[index] = prepare_token(table, values, job->batch->precision, scratch, room);
}

// A unit is a token.
static void prepare_tokens(const Job *job, Units units, Scratch scratch) {
    const Layer *layer = job->layer;
    const Table *first_table = layer->up_tables ? layer->up : &layer->down;
    const View x = view_of(&job->batch->x);
    float *values = take(&scratch, floats_bytes(first_table));
    for (int token = units.first; token < units.end; token++) {
        widen(row_of(&x, 0, token), x.column_stride, x.type, first_table->columns, values);
        for (int i = 0; i < layer->up_tables; i++)
            keep_token(job, layer->up + i, job->up + i, token, values, scratch);
        if (!layer->up_tables) keep_token(job, &layer->down, &job->down, token, values, scratch);
    }
}

// A unit is a tile of one expert.
static void multiply_up(const Job *job, Units units, Scratch scratch) {
    const Layer *layer = job->layer;
    const int tiles = tiles_of(layer->up);
    for (int unit = units.first; unit < units.end;) {
        const int which_table = unit / tiles / job->hit_count;
        const int index = unit / tiles % job->hit_count;
        const int first_tile = unit % tiles;
        const int end_tile = LEAST(tiles, first_tile + units.end - unit);
        const Place first = {job->hit[index], first_tile * LANES};
        const Place next_expert = {job->hit[(index + 1) % job->hit_count], 0};
        const Place after = end_tile < tiles ? (Place){first.expert, end_tile * LANES} : next_expert;
        const Outputs outputs = {job->projected + which_table * tiles * LANES, projected_stride(layer)};
        const Slot *slots = job->up[which_table].slots + job->starts[index];
        const int count = job->starts[index + 1] - job->starts[index];
        project(layer->up + which_table, first, end_tile * LANES, after, slots, count, &outputs, scratch);
        unit += end_tile - first_tile;
    }
}

// A unit is a sorted slot.
static void activate_slots(const Job *job, Units units, Scratch scratch) {
    const Layer *layer = job->layer;
    const int width = layer->down.columns;
    const int alternate = layer->activation.interleaved && layer->up_tables == 1;
    const int first_up = layer->up_tables == 2 ? tiles_of(layer->up) * LANES : alternate ? 1 : width;
    float *values = take(&scratch, floats_bytes(&layer->down));
    for (int slot = units.first; slot < units.end; slot++) {
        const float *gate = job->projected + slot * projected_stride(layer);
        activate(layer->activation, gate, gate + first_up, alternate ? 2 : 1, width, values);
        keep_token(job, &layer->down, &job->down, slot, values, scratch);
    }
}

// A unit is a tile of every expert. So one thread sums a token's experts, always in the order of the table.
static void multiply_down(const Job *job, Units units, Scratch scratch) {
    const Table *down = &job->layer->down;
    const int first_row = units.first * LANES;
    const int end_row = units.end * LANES;
    const size_t bytes = output_rows(job) * (end_row - first_row) * sizeof(float);
    const Outputs sums = {memset(take(&scratch, bytes), 0, bytes), end_row - first_row, first_row,
                          .adds = 1};
    for (int index = 0; index < job->hit_count; index++) {
        const Place first = {job->hit[index], first_row};
        const int is_last = index + 1 == job->hit_count;
        const Place after = is_last ? (Place){job->hit[0], end_row < down->rows ? end_row : 0}
                                    : (Place){job->hit[index + 1], first_row};
        const int count = job->starts[index + 1] - job->starts[index];
        project(down, first, end_row, after, job->down.slots + job->starts[index], count, &sums, scratch);
    }
    const Type type = job->batch->x.type;
    for (size_t i = 0; i < output_rows(job); i++) {
        uint8_t *out = job->batch->out + (i * down->rows + first_row) * size_of(type);
        narrow(sums.start + i * sums.stride, LEAST(end_row, down->rows) - first_row, type, out);
    }
}

// Asks for the first tile of a unit, where no earlier tile has been there to do so.
static void prefetch_unit(const Job *job, int phase, int unit) {
    const Layer *layer = job->layer;
    if (!job->hit_count) return;
    if (phase == DOWN_PHASE) prefetch_start(&layer->down, (Place){job->hit[0], unit * LANES});
    if (phase != UP_PHASE || !layer->up_tables) return;
    const int tiles = tiles_of(layer->up);
    const Place place = {job->hit[unit / tiles % job->hit_count], unit % tiles * LANES};
    prefetch_start(layer->up + unit / tiles / job->hit_count, place);
}

static void work(Job *job, int thread) {
    static const struct {
        void (*compute)(const Job *job, Units units, Scratch scratch);
        int most_claimed;
    } kinds[PHASES] = {
        [TOKENS_PHASE] = {prepare_tokens, MOST_CLAIMED_TOKENS},
        [UP_PHASE] = {multiply_up, MOST_CLAIMED_TILES},
        [ACTIVATION_PHASE] = {activate_slots, MOST_CLAIMED_TOKENS},
        [DOWN_PHASE] = {multiply_down, MOST_CLAIMED_TILES},
    };
    const Scratch scratch = {(uintptr_t)(job->scratch + thread * thread_scratch_bytes(job))};
    for (int i = 0; i < PHASES; i++) {
        int done = 0;
        int expected = -1;
        for (;;) {
            const Units units = claim(job->phases + i, thread, kinds[i].most_claimed);
            if (units.first == units.end) break;
            if (units.first != expected) prefetch_unit(job, i, units.first);
            kinds[i].compute(job, units, scratch);
            done += units.end - units.first;
            expected = units.end;
        }
        finish_phase(job->phases + i, done);
    }
}

int run_experts(const Layer *layer, const Batch *batch, int threads) {
    Job job = {.layer = layer, .batch = batch, .threads = threads};
    Workspace *workspace = borrow_workspace(lay_out(&job, NULL));
    if (!workspace) return 1;
    lay_out(&job, workspace->start);
    sort_slots(&job);

    const int units[PHASES] = {
        [TOKENS_PHASE] = batch->tokens,
        [UP_PHASE] = layer->up_tables * job.hit_count * tiles_of(layer->up),
        [ACTIVATION_PHASE] = layer->up_tables ? job.starts[job.hit_count] : 0,
        [DOWN_PHASE] = tiles_of(&layer->down),
    };
    for (int i = 0; i < PHASES; i++)
        start_phase(job.phases + i, job.shares + i * threads, threads, units[i]);
    // OpenMP's threads are torch's too, so neither spins on a core that the other needs.
    atomic_int arrived = 0;
#pragma omp parallel num_threads(threads)
    work(&job, arrived++);

    return_workspace(workspace);
    return 0;
}
