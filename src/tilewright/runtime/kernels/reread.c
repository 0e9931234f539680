// Reads one buffer over and over, to measure the bandwidth of whichever of the CPU's caches holds it.
//
// Each thread reads its own share, of `steps` times four vectors, `passes` times. Every byte is loaded.
// `found` is set if the words in some lane of a thread's vectors, ORed together, make `sought`.

#include "team.h"

typedef unsigned vector_t __attribute__((vector_size(VECTOR_BYTES)));
typedef struct { const vector_t *vectors; unsigned *found, sought; int steps, passes; } job_t;

static void reread_share(void *argument, int me) {
    const job_t job = *(const job_t *)argument;
    const vector_t *first = job.vectors + 4L * job.steps * me, *end = first + 4L * job.steps;
    vector_t a = {0}, b = {0}, c = {0}, d = {0};
    for (int pass = 0; pass < job.passes; pass++) {
        // Or the compiler could keep the first pass's result.
        __asm__ volatile("" ::: "memory");
        for (const vector_t *at = first; at < end; at += 4) a |= at[0], b |= at[1], c |= at[2], d |= at[3];
    }
    const vector_t folded = a | b | c | d;
    for (int lane = 0; lane < VECTOR_BYTES / 4; lane++)
        if (folded[lane] == job.sought) *job.found = 1;
}

void reread(int steps, int passes, int threads, const vector_t *vectors, unsigned *found, unsigned sought) {
    run_team(threads, reread_share, &(job_t){vectors, found, sought, steps, passes});
}
