// CSR with equal nonzeros to each block, for CUDA and OpenCL.
//
// A block takes one run of whole rows with up to BLOCK x UNROLL entries. Its threads load the
// entries in storage order, whatever rows they are in, and leave the products in shared memory.
// Groups of GROUP products are then summed, and last a thread for each row adds the groups that
// lie wholly in its row and the products at either end. `row_data` is indptr.

#include "simt_common.h"

#define TILE (BLOCK * UNROLL)
#define GROUP 8
// One spare slot in 32 spreads strided reads over the banks.
#define SLOT(i) ((i) + ((i) >> 5))

KERNEL(BLOCK) spmv(ARGUMENTS(run_t, int)) {
    SHARED real products[SLOT(TILE)], groups[TILE / GROUP];
    SUM_PIECES_OR_GO_ON()
    const run_t run = LOAD(tiles + MAIN_BLOCK);
    GLOBAL const int *bounds = row_data + run.first_row;
    int start = 0, end = 0;
    if (THREAD_ID < run.rows) start = LOAD(bounds + THREAD_ID), end = LOAD(bounds + THREAD_ID + 1);

    real mine[UNROLL];
    run_products(mine, UNROLL, stream, run, THREAD_ID, BLOCK, run.entries, x);
#pragma unroll
    for (int u = 0; u < UNROLL; u++) products[SLOT(THREAD_ID + u * BLOCK)] = mine[u];
    BARRIER();

    for (int group = THREAD_ID; group < TILE / GROUP; group += BLOCK) {
        real sum = 0;
#pragma unroll
        for (int i = 0; i < GROUP; i++) sum += products[SLOT(group * GROUP) + i];
        groups[group] = sum;
    }
    BARRIER();

    for (int i = THREAD_ID; i < run.rows; i += BLOCK) {
        int at = start - run.first_entry;
        const int stop = end - run.first_entry;
        if (i + BLOCK < run.rows) start = LOAD(bounds + i + BLOCK), end = LOAD(bounds + i + BLOCK + 1);
        real sum = 0;
        if (stop - at >= 2 * GROUP) {
            for (; at % GROUP; at++) sum += products[SLOT(at)];
            for (; at + GROUP <= stop; at += GROUP) sum += groups[at / GROUP];
        }
        for (; at < stop; at++) sum += products[SLOT(at)];
        store(y, run.first_row + i, sum, alpha, beta);
    }
}
