// One pass of a solver on the CPU. A block is CHUNK elements, so the sums do not depend on the count of threads.
//
// The calling thread advances the state. Each thread then takes a range of blocks, and every group of a block
// while that is in its cache. Sums are kept in LANES lanes, which vectorises without changing their order.

#include "cpu.h"

#define LANES 16
#define SUM_STRIDE LANES
#define EACH_LANE(lane, count) _Pragma("omp simd") for (size_t lane = 0; lane < (count); lane++)

#include "passes.h"

typedef struct {
    state_t state;
    vectors_t vectors;
    char *record;
    int size, blocks, groups, threads;
} job_t;

INLINE void run_lanes(const job_t *job, size_t i, int count, int group, real *lanes) {
    if (COMBINES) combine(&job->state, job->vectors, i, count, lanes);
    EACH_LANE(lane, count) OF_PASS(PASS, _element)(&job->state, job->vectors, i + lane, group, lanes + lane);
}

static void run_share(void *argument, int me) {
    const job_t job = *(const job_t *)argument;
    const size_t last = share_start(job.blocks, me + 1, job.threads);
    for (size_t block = share_start(job.blocks, me, job.threads); block < last; block++)
        for (int group = 0; group < job.groups; group++) {
            real lanes[MAX_SUMS * PARTS * LANES];
            for (int k = 0; k < SUMS * PARTS * LANES; k++) lanes[k] = 0;
            const size_t end = (block + 1) * CHUNK < job.size ? (block + 1) * CHUNK : job.size;
            size_t i = block * CHUNK;
            for (; i + LANES <= end; i += LANES) run_lanes(&job, i, LANES, group, lanes);
            for (; i < end; i++) run_lanes(&job, i, 1, group, lanes);
            for (int which = 0; which < SUMS * PARTS; which++) {
                real *own = lanes + which * LANES;
                UNROLLED for (int width = LANES / 2; width; width /= 2)
                    UNROLLED for (int lane = 0; lane < width; lane++) own[lane] += own[lane + width];
                partials_of(job.record, group, which, job.blocks)[block] = own[0];
            }
        }
}

void pass(char *before, char *after, int size, int blocks, int groups, VECTOR_PARAMETERS, int threads) {
    job_t job = {.vectors = VECTORS, .record = after, .size = size, .blocks = blocks, .threads = threads};
    scalar_t sums[MAX_SUMS];
    // Those with work to do come first.
    for (int group = 0; group < groups; group++) {
        for (int which = 0; which < READS && (COLLECTS || !group); which++) {
            real parts[2] = {0};
            for (int part = 0; part < PARTS; part++) {
                const real *partials = partials_of(before, group, which * PARTS + part, blocks);
                for (int block = 0; block < blocks; block++) parts[part] += partials[block];
            }
            sums[which] = scalar(parts[0], parts[1]);
        }
        job.state = *(const state_t *)before;
        job.groups += OF_PASS(PASS, _advance)(&job.state, sums, job.vectors, group);
    }
    *(state_t *)after = job.state;
    if (job.groups && size) run_team(threads, run_share, &job);
}
