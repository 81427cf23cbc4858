// The fastest way that we know to read memory: wide loads, with a prefetch ahead of them.
#include <stdint.h>

typedef int64_t Line __attribute__((vector_size(64)));

int64_t plain_read(const Line *lines, int bytes, int threads) {
    int64_t all = 0;
#pragma omp parallel reduction(^ : all) num_threads(threads)
    {
        Line own = {0};
#pragma omp for
        for (int i = 0; i < bytes / 64; i++) __builtin_prefetch(lines + i + 32), own ^= lines[i];
        for (int i = 0; i < 8; i++) all ^= own[i];
    }
    return all;
}
