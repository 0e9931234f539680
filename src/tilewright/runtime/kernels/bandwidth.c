// Reads a large buffer once, to measure the CPU's memory bandwidth.
//
// Each thread reads an equal share as four streams, which keeps more cache misses in flight than one.

#include "team.h"

typedef struct { unsigned first, rest[15]; } line_t;
typedef struct { const line_t *lines; unsigned *sink; int quarter, threads; } job_t;

static void read_share(void *argument, int me) {
    const job_t job = *(const job_t *)argument;
    const long q = job.quarter;
    unsigned folded = 0;
    for (const line_t *at = job.lines + q * me / job.threads; at < job.lines + q * (me + 1) / job.threads; at++)
        folded |= at[0].first | at[q].first | at[2 * q].first | at[3 * q].first;
    // Never true of the data, but the compiler cannot know that, so the loads stay.
    if (folded == 0) *job.sink = folded;
}

void read_all(const line_t *lines, unsigned *sink, int count, int threads) {
    run_team(threads, read_share, &(job_t){lines, sink, count / 4, threads});
}
