// The fastest way that we know to read memory: in order, with the widest loads and a prefetch ahead of them.
#include <omp.h>
#include <stdint.h>

#ifdef __AVX512F__
typedef int64_t Load __attribute__((vector_size(64)));
#else
typedef int64_t Load __attribute__((vector_size(32)));
#endif

enum { LINE_BYTES = 64, PREFETCH_BYTES = 4096 };
enum { FOR_READING = 0, SECOND_CACHE = 2 };  // as `__builtin_prefetch` numbers them

typedef struct {
    intptr_t start, bytes;
} Span;

// Each thread reads its share of each span. The result is there so that the loads are not dropped.
int64_t plain_read(const Span *spans, int count, int threads) {
    int64_t all = 0;
#pragma omp parallel reduction(^ : all) num_threads(threads)
    {
        Load own = {0};
        for (const Span *span = spans; span < spans + count; span++) {
            const intptr_t share = span->bytes / omp_get_num_threads() / LINE_BYTES * LINE_BYTES;
            const intptr_t first = span->start / LINE_BYTES * LINE_BYTES + omp_get_thread_num() * share;
            for (intptr_t line = first; line < first + share; line += LINE_BYTES) {
                __builtin_prefetch((const void *)(line + PREFETCH_BYTES), FOR_READING, SECOND_CACHE);
                for (unsigned i = 0; i < LINE_BYTES / sizeof(Load); i++) own ^= ((const Load *)line)[i];
            }
        }
        for (unsigned i = 0; i < sizeof(Load) / sizeof(int64_t); i++) all ^= own[i];
    }
    return all;
}
