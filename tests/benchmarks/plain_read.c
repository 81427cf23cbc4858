// The fastest way that we know to read memory: wide loads, with a prefetch ahead of them.
#include <stdint.h>

// No wider than AVX2's registers, or the compiler would keep it in memory.
typedef int64_t HalfLine __attribute__((vector_size(32)));

int64_t plain_read(const HalfLine *halves, int bytes, int threads) {
    int64_t all = 0;
#pragma omp parallel reduction(^ : all) num_threads(threads)
    {
        HalfLine own = {0};
#pragma omp for
        for (int i = 0; i < bytes / 32; i += 2)
            __builtin_prefetch(halves + i + 64), own ^= halves[i] ^ halves[i + 1];
        for (int i = 0; i < 4; i++) all ^= own[i];
    }
    return all;
}
