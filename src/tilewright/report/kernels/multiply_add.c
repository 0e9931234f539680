// Multiplies and adds in registers, to measure the CPU's peak.
//
// Each thread has CHAINS vectors of VECTOR_BYTES: enough to hide the latency, and few enough not to spill.
// Every lane is multiplied by 1 + rate, `steps` times, and the thread writes the sum of its lanes.

#include "team.h"

typedef REAL vector_t __attribute__((vector_size(VECTOR_BYTES)));
typedef struct { REAL *sums, rate; int steps; } job_t;

static void grow_share(void *argument, int me) {
    const job_t job = *(const job_t *)argument;
    vector_t chains[CHAINS], total = {0};
    // They start apart and unknown, so that the compiler can merge neither chains nor lanes.
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) chains[i] = *(volatile vector_t *)&total + (REAL)(i + 1);
    for (int step = 0; step < job.steps; step++) {
#pragma GCC unroll 32
        for (int i = 0; i < CHAINS; i++) chains[i] += chains[i] * job.rate;
    }
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; i++) total += chains[i];
    REAL sum = 0;
    for (unsigned lane = 0; lane < VECTOR_BYTES / sizeof(REAL); lane++) sum += total[lane];
    job.sums[me] = sum;
}

void grow(float rate, int steps, int threads, REAL *sums) {
    run_team(threads, grow_share, &(job_t){sums, rate, steps});
}
