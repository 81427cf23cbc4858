// A layer's experts for one batch: group the slots by expert, two projections, and the weighted sum.
#include <stdatomic.h>
#include <stdlib.h>

#include "activation.h"
#include "project.h"

enum { TASKS_PER_THREAD = 8, LEAST_TASK_ROWS = 16 };

typedef struct {
    const Layer *layer;
    const Batch *batch;
    int threads, live, hit;
    int *place;             // of each of the batch's slots in `up` and `down`, or -1
    int *experts, *starts;  // those that are hit, and where each one's slots start
    Slot *up, *down;
    float *inputs, *middles, *outputs, *scratch;
    int scratch_each;
    // The projection in progress.
    const Table *table;
    const Slot *slots;
    int task_rows, tasks_each;
} Job;

typedef void Task(const Job *job, int index, float *scratch);

// OpenMP's threads are torch's too, so neither spins on a core that the other needs.
static void in_parallel(const Job *job, Task *task, int count) {
    atomic_int next = 0, joined = 0;
#pragma omp parallel num_threads(job->threads) if (count > 1)
    {
        float *scratch = job->scratch + (size_t)job->scratch_each * joined++;
        for (int index; (index = next++) < count;) task(job, index, scratch);
    }
}

static void arrange(const Job *job, float *values, const Table *table, float *restrict out) {
    if (multiplies_integers(table, job->batch->x.type)) return round_token(values, table, (TokenSpan *)out);
    const int width = padded(table->columns);
    memset(values + table->columns, 0, (width - table->columns) * sizeof(float));
    int columns[PIECE];
    for (int place = 0; place < PIECE; place++) columns[place] = column_at(table->format, place);
    for (int start = 0; start < width; start += PIECE)
        for (int place = 0; place < PIECE; place++) out[start + place] = values[start + columns[place]];
}

static void read_token(const Job *job, int token, float *scratch) {
    const Table *up = &job->layer->up;
    widen(&job->batch->x, 0, token, up->columns, scratch);
    arrange(job, scratch, up, job->inputs + (size_t)token * padded(up->columns));
}

static void project_rows(const Job *job, int index, float *scratch) {
    const int which = index / job->tasks_each, first = index % job->tasks_each * job->task_rows;
    const int end = first + job->task_rows < job->table->rows ? first + job->task_rows : job->table->rows;
    const int start = job->starts[which], count = job->starts[which + 1] - start;
    project(job->table, job->batch->x.type, job->experts[which], first, end, job->slots + start, count,
            scratch);
}

static void project_all(Job *job, const Table *table, const Slot *slots) {
    const int rows = (int64_t)table->rows * job->hit / (TASKS_PER_THREAD * job->threads);
    job->table = table, job->slots = slots;
    job->task_rows = (rows / LEAST_TASK_ROWS + 1) * LEAST_TASK_ROWS;
    job->tasks_each = (table->rows + job->task_rows - 1) / job->task_rows;
    in_parallel(job, project_rows, job->hit * job->tasks_each);
}

static void activate_slot(const Job *job, int slot, float *scratch) {
    const Table *down = &job->layer->down;
    activate(job->layer->activation, job->up[slot].output, down->columns, scratch);
    arrange(job, scratch, down, job->middles + (size_t)slot * padded(down->columns));
}

static void sum_token(const Job *job, int token, float *scratch) {
    const int hidden = job->layer->down.rows, top_k = job->batch->top_k;
    float *restrict out = memset(job->batch->out + (size_t)token * hidden, 0, hidden * sizeof(float));
    for (int choice = 0; choice < top_k; choice++) {
        const int place = job->place[token * top_k + choice];
        if (place < 0) continue;
        const float weight =
            job->layer->weight_on_input ? 1 : element(&job->batch->weights, 0, token, choice);
        const float *result = job->down[place].output;
        for (int i = 0; i < hidden; i++) out[i] += weight * result[i];
    }
}

static void copy_slot(const Job *job, int slot, float *scratch) {
    const size_t rows = job->layer->up.rows;
    if (job->place[slot] >= 0)
        memcpy(job->batch->out + slot * rows, job->up[job->place[slot]].output, rows * sizeof(float));
}

static int expert_of(const Layer *layer, float id) {
    if (!(id >= 0 && id < layer->ids)) return -1;
    if (layer->expert_map.data) id = element(&layer->expert_map, 0, id, 0);
    return id >= 0 && id < layer->experts ? id : -1;
}

// A counting sort. `ends` has room for each expert.
static void schedule(Job *job, int *ends, int output_size) {
    const Layer *layer = job->layer;
    const Batch *batch = job->batch;
    const int slots = batch->tokens * batch->top_k;
    memset(ends, 0, layer->experts * sizeof(int));
    for (int slot = 0; slot < slots; slot++) {
        job->place[slot] =
            expert_of(layer, element(&batch->ids, 0, slot / batch->top_k, slot % batch->top_k));
        if (job->place[slot] >= 0) ends[job->place[slot]]++;
    }
    for (int expert = 0; expert < layer->experts; expert++) {
        const int count = ends[expert];
        if (count) job->experts[job->hit] = expert, job->starts[job->hit++] = job->live;
        ends[expert] = job->live, job->live += count;
    }
    job->starts[job->hit] = job->live;
    for (int slot = 0; slot < slots; slot++) {
        if (job->place[slot] < 0) continue;
        const size_t token = slot / batch->top_k, place = job->place[slot] = ends[job->place[slot]]++;
        const float factor =
            layer->weight_on_input ? element(&batch->weights, 0, token, slot % batch->top_k) : 1;
        float *output = job->outputs + place * output_size;
        job->up[place] = (Slot){job->inputs + token * padded(layer->up.columns), output, factor};
        job->down[place] = (Slot){job->middles + place * padded(layer->down.columns), output, 1};
    }
}

int run_experts(const Layer *layer, const Batch *batch, int threads) {
    const Table *up = &layer->up, *down = &layer->down;
    const size_t slots = (size_t)batch->tokens * batch->top_k, experts = layer->experts;
    const int output_size = padded(up->rows > down->rows ? up->rows : down->rows);
    Job job = {layer, batch, threads, .scratch_each = scratch_size(up->columns > down->columns ? up : down)};

    const size_t inputs = (size_t)batch->tokens * padded(up->columns),
                 middles = slots * padded(down->columns);
    const size_t floats = inputs + middles + slots * output_size + (size_t)threads * job.scratch_each;
    job.inputs = aligned_alloc(64, floats * sizeof(float));
    job.up = malloc(2 * slots * sizeof(Slot) + (slots + 3 * experts + 1) * sizeof(int));
    const int failed = !job.inputs || !job.up;
    if (!failed) {
        job.middles = job.inputs + inputs, job.outputs = job.middles + middles;
        job.scratch = job.outputs + slots * output_size;
        job.down = job.up + slots, job.place = (int *)(job.down + slots);
        job.experts = job.place + slots, job.starts = job.experts + experts;
        schedule(&job, job.starts + experts + 1, output_size);
        in_parallel(&job, read_token, batch->tokens);
        project_all(&job, up, job.up);
        if (down->rows) {
            in_parallel(&job, activate_slot, job.live);
            project_all(&job, down, job.down);
            in_parallel(&job, sum_token, batch->tokens);
        } else {
            in_parallel(&job, copy_slot, slots);
        }
    }
    free(job.inputs), free(job.up);
    return failed;
}
