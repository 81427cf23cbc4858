// Compute what a card posts in host memory. offload/protocol.py has the rules.
#define _GNU_SOURCE
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "experts.h"

// Places in the header. What the card, the worker and the host's Python write are a cache line apart.
enum { POSTED = 0, LAYER = 1, TOKENS = 2, TOP_K = 3, ANSWERED = 32, STOP = 64, PRECISION = 65 };

// A card cannot wake a thread, so the worker has to look. It spins for longer than a pause between two steps
// lasts. After that it sleeps for a sixteenth of the time that it has been idle, up to a limit. The host can
// wake it, with `ring`, whenever it knows that a step is coming.
enum { SPIN_NANOSECONDS = 20000000, LONGEST_SLEEP_NANOSECONDS = 50000000, IDLE_TIME_PER_SLEEP = 16 };

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// The bell counts its rings. It is in ordinary memory, since a futex may not work in memory that a card
// maps.
void ring(atomic_int *bell) {
    ++*bell;
    syscall(SYS_futex, bell, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void rest(atomic_int *bell, int rings, int64_t idle_nanoseconds) {
    if (idle_nanoseconds < SPIN_NANOSECONDS) {
        __builtin_ia32_pause();
        return;
    }
    struct timespec limit = {.tv_nsec = LONGEST_SLEEP_NANOSECONDS};
    if (idle_nanoseconds / IDLE_TIME_PER_SLEEP < limit.tv_nsec)
        limit.tv_nsec = idle_nanoseconds / IDLE_TIME_PER_SLEEP;
    syscall(SYS_futex, bell, FUTEX_WAIT_PRIVATE, rings, &limit, NULL, 0);
}

typedef enum { STOPPED, NO_MEMORY, BAD_REQUEST } Ending;

// `room` points into the mailbox. A request that fails gets no answer, so the card's wait runs out.
Ending serve(atomic_int *header, atomic_int *bell, const Layer *layers, int layer_count, const Batch *room,
             int threads) {
    int64_t idle_since = now();
    int rings = *bell;
    while (!header[STOP]) {
        const int posted = header[POSTED];
        if (posted == header[ANSWERED]) {
            rest(bell, rings, now() - idle_since);
            if (*bell != rings) {
                rings = *bell;
                idle_since =
                    now() - SPIN_NANOSECONDS;  // short sleeps again, which leave the core to the host
            }
            continue;
        }
        const unsigned layer = header[LAYER];
        Batch batch = *room;
        batch.tokens = (unsigned)header[TOKENS];
        batch.top_k = (unsigned)header[TOP_K];
        batch.precision = header[PRECISION];
        if (layer >= (unsigned)layer_count || !layers[layer].down.format) return BAD_REQUEST;
        if (batch.tokens > room->tokens || batch.top_k > room->top_k) return BAD_REQUEST;
        if (run_experts(layers + layer, &batch, threads)) return NO_MEMORY;
        header[ANSWERED] = posted;
        idle_since = now();
    }
    return STOPPED;
}
