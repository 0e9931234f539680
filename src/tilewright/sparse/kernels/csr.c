// CSR on the CPU.
//
// A tile is a run of whole rows. One thread sums a row in LANES partial sums, which are
// LANES / VECTOR vectors, and then its last few entries one by one.

#include "cpu_common.h"

INLINE void sum_run(job_t job, run_t run, const real *x, int wide) {
    const char *start = TILE_START(job.stream, run), *columns = start + VALUE_BYTES(run.entries);
    const int *ends = job.indptr + run.first_row + 1;
    for (long i = 0, at = 0; i < run.rows; i++) {
        const long end = ends[i] - run.first_entry;
        prefetch((const real *)start, at, 1, wide);
        store(job, run.first_row + i, dot(LANES / VECTOR, (const real *)start, columns, at, end, x, wide));
        at = end;
    }
}

static void sum_tiles(job_t job, int first, int end) {
    for (int t = first; t < end; t++) {
        const run_t run = ((const run_t *)job.tiles)[t];
        if (run.base == WIDE) sum_run(job, run, job.x, 1);
        else sum_run(job, run, job.x + run.base, 0);
    }
}
