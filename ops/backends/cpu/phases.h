// Sharing out one phase of a call among threads.
//
// Each thread has a share of the phase's units, which it takes in order, so that it reads memory in order.
// A thread that runs out takes from the others' shares, so no phase waits for a thread that is slow to wake.
#pragma once
#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

typedef struct {
    _Alignas(8) int first;
    int end;
} Units;

typedef struct {
    _Alignas(LINE_BYTES) _Atomic Units left;
} Share;

typedef struct {
    _Alignas(LINE_BYTES) atomic_int unfinished;
    Share *shares;
    int threads;
} Phase;

static void start_phase(Phase *phase, Share *shares, int threads, int64_t units) {
    atomic_init(&phase->unfinished, units);
    phase->shares = shares;
    phase->threads = threads;
    for (int i = 0; i < threads; i++) {
        const Units share = {units * i / threads, units * (i + 1) / threads};
        atomic_init(&shares[i].left, share);
    }
}

// Takes up to `most` units, and fewer as a share runs out, so that the threads finish together. Another
// thread's share is taken from its end, which its owner has not prefetched. Gives none if all are taken.
static Units claim(Phase *phase, int thread, int most) {
    for (int i = 0; i < phase->threads; i++) {
        Share *share = phase->shares + (thread + i) % phase->threads;
        Units left = share->left;
        while (left.first < left.end) {
            const int count = LEAST(most, (left.end - left.first + 1) / 2);
            const int cut = i == 0 ? left.first + count : left.end - count;
            const Units front = {left.first, cut};
            const Units back = {cut, left.end};
            if (atomic_compare_exchange_weak(&share->left, &left, i == 0 ? back : front))
                return i == 0 ? front : back;
        }
    }
    return (Units){0, 0};
}

// Reports the units that this thread has done, and waits until all are.
static void finish_phase(Phase *phase, int done) {
    enum { SPINS = 4096 };  // longer than the last unit should take; then its thread may need this core
    if (done) phase->unfinished -= done;
    for (int spins = 0; phase->unfinished;) {
        if (spins == SPINS) sched_yield();
        else spins++;
        _mm_pause();
    }
}
