// The small operations between a step's products. In torch each is a dozen calls, which for a few tokens
// take far longer than their arithmetic. step.py checks the arguments, and gives their shapes.
#include <float.h>
#include <stdatomic.h>

#include "views.h"

// Up to four dimensions, of which the last is contiguous. Strides are in elements.
typedef struct {
    uint8_t *data;  // null if there is no such tensor
    int64_t type;
    int64_t sizes[4], strides[4];
} Tensor;

// Where the row `[first, second, third]` starts. The indices that a tensor lacks are 0.
INLINE uint8_t *row_at(const Tensor *tensor, int64_t first, int64_t second, int64_t third) {
    const int64_t *strides = tensor->strides;
    const int64_t offset = first * strides[0] + second * strides[1] + third * strides[2];
    return tensor->data + offset * size_of(tensor->type);
}

INLINE int64_t integer_at(const Tensor *tensor, int64_t first, int64_t second) {
    const uint8_t *at = row_at(tensor, first, second, 0);
    return tensor->type == INT64 ? *(const int64_t *)at : *(const int32_t *)at;
}

INLINE void read_floats(const uint8_t *at, Type type, int count, float *out) {
    widen(at, size_of(type), type, count, out);
}

// Rounds as storing in that type would. vLLM rounds between two operations, and so must these kernels: a
// last bit can change a router's choice.
INLINE void round_as(Type type, float *values, int count) {
    float stored[count];
    narrow(values, count, type, (uint8_t *)stored);
    read_floats((const uint8_t *)stored, type, count, values);
}

INLINE float dot(const float *a, const float *b, int count) {
    Floats sums = splat(0);
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        sums = multiply_add((Floats)load_words(a + i), (Floats)load_words(b + i), sums);
    float sum = total(sums);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

// All but the weight are contiguous `[rows, width]`, of one type. `residual` and `sum` may both be null.
void rms_norm(const uint8_t *x, const uint8_t *residual, const Tensor *weight, uint8_t *out, uint8_t *sum,
              int type, int rows, float epsilon) {
    const int width = weight->sizes[0];
    const size_t row_bytes = width * size_of(type);
    float gains[width], values[width], added[width];
    read_floats(weight->data, weight->type, width, gains);
    for (size_t start = 0; start < rows * row_bytes; start += row_bytes) {
        read_floats(x + start, type, width, values);
        if (residual) {
            read_floats(residual + start, type, width, added);
            for (int i = 0; i < width; i++) values[i] += added[i];
            narrow(values, width, type, sum + start);
        }
        const float factor = 1 / sqrtf(dot(values, values, width) / width + epsilon);
        for (int i = 0; i < width; i++) values[i] *= factor;
        round_as(weight->type, values, width);
        for (int i = 0; i < width; i++) values[i] *= gains[i];
        if (weight->type != type) round_as(weight->type, values, width);
        narrow(values, width, type, out + start);
    }
}

// `x` is `[tokens, width]`, and so is `out`, which is contiguous. Gives 1 if a position has no angles.
int rotate(const Tensor *positions, const Tensor *angles, const Tensor *x, uint8_t *out, int width,
           int head_size, int halves_apart) {
    const int pairs = angles->sizes[1] / 2;
    const int step = halves_apart ? 1 : 2;
    const int gap = halves_apart ? pairs : 1;
    float values[width], crossed[width], cosines[2 * pairs];
    const float *sines = cosines + pairs;
    for (int64_t token = 0; token < x->sizes[0]; token++) {
        const int64_t position = integer_at(positions, token, 0);
        if (position < 0 || position >= angles->sizes[0]) return 1;
        read_floats(row_at(angles, position, 0, 0), angles->type, 2 * pairs, cosines);
        read_floats(row_at(x, token, 0, 0), x->type, width, values);
        round_as(x->type, cosines, 2 * pairs);
        memset(crossed, 0, sizeof crossed);
        for (int head = 0; head < width; head += head_size) {
            for (int i = 0; i < pairs; i++) {
                const int first = head + i * step, second = first + gap;
                crossed[first] = -values[second] * sines[i];
                crossed[second] = values[first] * sines[i];
                values[first] *= cosines[i];
                values[second] *= cosines[i];
            }
        }
        round_as(x->type, values, width);
        round_as(x->type, crossed, width);
        for (int i = 0; i < width; i++) values[i] += crossed[i];
        narrow(values, width, x->type, out + token * width * size_of(x->type));
    }
    return 0;
}

// Gives 1 if a slot is past the cache's end.
int store_in_cache(const Tensor *key, const Tensor *value, const Tensor *slots, const Tensor *cache) {
    const int64_t page_size = cache->sizes[2];
    const size_t bytes = key->sizes[2] * size_of(key->type);
    for (int64_t token = 0; token < LEAST(key->sizes[0], slots->sizes[0]); token++) {
        const int64_t slot = integer_at(slots, token, 0);
        if (slot >= cache->sizes[0] * page_size) return 1;
        if (slot < 0) continue;
        for (int head = 0; head < key->sizes[1]; head++) {
            uint8_t *entry = row_at(cache, slot / page_size, head, slot % page_size);
            memcpy(entry, row_at(key, token, head, 0), bytes);
            memcpy(entry + bytes, row_at(value, token, head, 0), bytes);
        }
    }
    return 0;
}

// A token that attends to the first `seen` tokens of its request, itself included.
typedef struct {
    int32_t token, request, seen;
} Reader;

typedef struct {
    const Tensor *query, *cache, *pages, *sinks, *out;
    int window;
    float scale;
} Attention;

// One token's heads that share a KV head. The softmax is kept up to date, so the cache is read once.
static int attend_group(const Attention *a, Reader reader, int kv_head) {
    const int size = a->query->sizes[2];
    const int group = a->query->sizes[1] / a->cache->sizes[1];
    const int page_size = a->cache->sizes[2];
    float queries[group][size], sums[group][size], peaks[group], totals[group], entry[2 * size];
    memset(sums, 0, sizeof sums);
    for (int i = 0; i < group; i++) {
        const int head = kv_head * group + i;
        read_floats(row_at(a->query, reader.token, head, 0), a->query->type, size, queries[i]);
        // A sink is one more key, with a fixed score and a value of zero.
        peaks[i] = a->sinks->data ? value_at(row_at(a->sinks, head, 0, 0), a->sinks->type) : -FLT_MAX;
        totals[i] = a->sinks->data ? 1 : 0;
    }
    for (int seen = a->window ? MOST(0, reader.seen - a->window) : 0; seen < reader.seen; seen++) {
        if (seen / page_size >= a->pages->sizes[1]) return 1;
        const int64_t page = integer_at(a->pages, reader.request, seen / page_size);
        if (page < 0 || page >= a->cache->sizes[0]) return 1;
        const uint8_t *stored = row_at(a->cache, page, kv_head, seen % page_size);
        const uint8_t *later = stored + 8 * a->cache->strides[2] * size_of(a->cache->type);
        for (int i = 0; i < 2 * size * size_of(a->cache->type); i += LINE_BYTES) __builtin_prefetch(later + i);
        read_floats(stored, a->cache->type, 2 * size, entry);
        for (int i = 0; i < group; i++) {
            const float score = a->scale * dot(queries[i], entry, size);
            if (score > peaks[i]) {
                const float shrink = expf(peaks[i] - score);
                for (int j = 0; j < size; j++) sums[i][j] *= shrink;
                totals[i] *= shrink;
                peaks[i] = score;
            }
            const float weight = expf(score - peaks[i]);
            totals[i] += weight;
            for (int j = 0; j < size; j++) sums[i][j] += weight * entry[size + j];
        }
    }
    for (int i = 0; i < group; i++) {
        for (int j = 0; j < size; j++) sums[i][j] /= totals[i];
        narrow(sums[i], size, a->out->type, row_at(a->out, reader.token, kv_head * group + i, 0));
    }
    return 0;
}

// Leaves out the requests with more than `most_tokens` new ones. Gives 1 if one reaches outside a tensor.
int attend(const Tensor *starts, const Tensor *lengths, const Tensor *pages, const Tensor *query,
           const Tensor *cache, const Tensor *sinks, const Tensor *out, int most_tokens, int window, float scale,
           int threads) {
    const Attention attention = {query, cache, pages, sinks, out, window, scale};
    const int kv_heads = cache->sizes[1];
    atomic_int claimed = 0, failed = 0;
#pragma omp parallel num_threads(threads)
    for (int i = claimed++; i < lengths->sizes[0] * kv_heads; i = claimed++) {
        const int request = i / kv_heads;
        const int start = integer_at(starts, request, 0);
        const int end = integer_at(starts, request + 1, 0);
        if (end - start > most_tokens) continue;
        if (start < 0 || end > query->sizes[0]) failed = 1;
        for (int token = start; token < end && !failed; token++) {
            const Reader reader = {token, request, integer_at(lengths, request, 0) - (end - 1 - token)};
            if (attend_group(&attention, reader, i % kv_heads)) failed = 1;
        }
    }
    return failed;
}

// Chooses by softmax, as torch/router.py does. The lower id wins a tie. Results are `[tokens, top_k]`.
void route_by_softmax(const Tensor *logits, float *weights, int32_t *ids, int top_k, int renormalize,
                      float floor, float scale) {
    const int experts = logits->sizes[1];
    float scores[experts];
    for (int64_t token = 0; token < logits->sizes[0]; token++, weights += top_k, ids += top_k) {
        read_floats(row_at(logits, token, 0, 0), logits->type, experts, scores);
        float peak = -INFINITY;
        for (int i = 0; i < experts; i++) peak = MOST(peak, scores[i]);
        float all = 0;
        for (int i = 0; i < experts; i++) {
            scores[i] = expf(scores[i] - peak);
            all += scores[i];
        }
        for (int i = 0; i < experts; i++) scores[i] = isnan(all) ? 0 : scores[i] / all;
        float chosen = 0;
        for (int slot = 0; slot < top_k; slot++) {
            int best = 0;
            for (int i = 1; i < experts; i++) best = scores[i] > scores[best] ? i : best;
            ids[slot] = best;
            weights[slot] = scores[best];
            chosen += scores[best];
            scores[best] = -1;
        }
        for (int slot = 0; slot < top_k; slot++)
            weights[slot] = (renormalize ? weights[slot] / (chosen + floor) : weights[slot]) * scale;
    }
}
