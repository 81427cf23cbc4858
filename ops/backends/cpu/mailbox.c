// Compute what a card posts in host memory. offload/protocol.py has the rules.
#include <stdatomic.h>
#include <time.h>

#include "experts.h"

// Places in the header. What the card writes and what this writes are a cache line apart.
enum { POSTED = 0, LAYER = 1, TOKENS = 2, TOP_K = 3, ANSWERED = 32, STOP = 64 };
enum { SPIN_NANOSECONDS = 20000000, SLEEP_NANOSECONDS = 100000 };  // the first outlasts a pause between steps

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// `room` points into the mailbox. A request that fails gets no answer, so the card's wait runs out.
void serve(atomic_int *header, const Layer *layers, int layer_count, const Batch *room, int threads) {
    for (int64_t busy = now(); !header[STOP];) {
        const int posted = header[POSTED];
        if (posted == header[ANSWERED]) {
            if (now() - busy < SPIN_NANOSECONDS) __builtin_ia32_pause();
            else nanosleep(&(struct timespec){.tv_nsec = SLEEP_NANOSECONDS}, NULL);
            continue;
        }
        Batch batch = *room;
        const unsigned layer = header[LAYER], tokens = header[TOKENS], top_k = header[TOP_K];
        if (layer >= (unsigned)layer_count || tokens > (unsigned)room->tokens ||
            top_k > (unsigned)room->top_k)
            return;
        batch.tokens = tokens, batch.top_k = top_k;
        if (run_experts(layers + layer, &batch, threads)) return;
        header[ANSWERED] = posted;
        busy = now();
    }
}
