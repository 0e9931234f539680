// CSR with equal rows to each block, for CUDA and OpenCL.
//
// A block takes one run of up to BLOCK / LANES rows. LANES neighbouring threads share a row,
// stride through it together, and add their sums. `row_data` is indptr.

#include "simt_common.h"

KERNEL(BLOCK) spmv(ARGUMENTS(run_t, int)) {
    SUM_PIECES_OR_GO_ON()
    const run_t run = LOAD(tiles + MAIN_BLOCK);
    // With no long rows to cut runs short, the row is known before the run has been loaded.
    const int first_row = PIECES ? run.first_row : BLOCK_ID * (BLOCK / LANES);
    const int row = first_row + THREAD_ID / LANES, lane = THREAD_ID % LANES;
    const bool live = (!PIECES && BLOCK_ID + 1 < tile_count) || THREAD_ID / LANES < run.rows;
    const int start = live ? LOAD(row_data + row) : 0, end = live ? LOAD(row_data + row + 1) : 0;
    real sum = run_sum(UNROLL, stream, run, start - run.first_entry + lane, LANES, end - run.first_entry, x);
    sum = lane_sum(sum, LANES, exchange);
    if (live && lane == 0) store(y, row, sum, alpha, beta);
}
