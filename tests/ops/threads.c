// What `#pragma omp parallel` calls, with threads that a sanitiser can follow.
#include <pthread.h>

void GOMP_parallel(void *(*body)(void *), void *shared, unsigned count, unsigned flags) {
    pthread_t threads[count];
    for (unsigned i = 1; i < count; i++) pthread_create(threads + i, 0, body, shared);
    body(shared);
    for (unsigned i = 1; i < count; i++) pthread_join(threads[i], 0);
}
