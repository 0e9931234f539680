// One pass of a solver on a GPU. Each group has `blocks` blocks of BLOCK threads, which stride over the vectors;
// a pass with a `size` of 0 has one block a group.
//
// A block first adds up the partial sums of the pass before. Its first thread advances the state, in shared
// memory, which keeps the registers few enough for a full multiprocessor. The first block of all writes it to the record.
//
// BACKWARD: whether it starts at the vectors' ends, which the kernel before it has left in the L2 cache.

#include "simt.h"

#define STATE_SPACE LOCAL
#define SUM_STRIDE 1
#define EACH_LANE(lane, count) UNROLLED for (int lane = 0; lane < 1; lane++)

#include "passes.h"
#include "sums.h"

#define EACH_WORD(at) for (int at = THREAD_ID; at < sizeof(state_t) / 4; at += BLOCK)

KERNEL(BLOCK) pass(GLOBAL char *before, GLOBAL char *after, int size, int blocks, int groups, VECTOR_PARAMETERS) {
    DECLARE_SHARED(shared, SHARED_BYTES);
    LOCAL state_t *advanced = (LOCAL state_t *)shared;
    LOCAL int *has_work = (LOCAL int *)(advanced + 1);
    LOCAL real *exchange = (LOCAL real *)(shared + STATE_BYTES);
    const vectors_t vectors = VECTORS;
    const int each = size ? blocks : 1, group = BLOCK_ID / each, block = BLOCK_ID % each;
    ADMIT_NEXT();
    AWAIT_PREVIOUS();

    // The state travels while the sums do.
    EACH_WORD(at) ((LOCAL uint *)shared)[at] = ((GLOBAL const uint *)before)[at];
    real numbers[MAX_SUMS * PARTS];
    UNROLLED for (int k = 0; k < READS * PARTS; k++) {
        GLOBAL const real *partials = partials_of(before, COLLECTS ? group : 0, k, blocks);
        numbers[k] = 0;
        for (int from = THREAD_ID; from < blocks; from += BLOCK) numbers[k] += partials[from];
    }
    leave_terms(numbers, READS * PARTS, exchange);
    if (THREAD_ID == 0) {
        scalar_t sums[MAX_SUMS];
        UNROLLED for (int k = 0; k < READS * PARTS; k++) numbers[k] = add_terms(exchange, k);
        UNROLLED for (int k = 0; k < READS; k++) sums[k] = scalar(numbers[k * PARTS], numbers[k * PARTS + COMPLEX]);
        *has_work = OF_PASS(PASS, _advance)(advanced, sums, vectors, group);
    }
    BARRIER();
    if (BLOCK_ID == 0) EACH_WORD(at) ((GLOBAL uint *)after)[at] = ((LOCAL uint *)shared)[at];

    const state_t state = *advanced;
    const uint end = *has_work ? size : 0, whole_warps = (end + 31) / 32 * 32;
    UNROLLED for (int k = 0; k < SUMS * PARTS; k++) numbers[k] = 0;
    _Pragma("unroll 1") for (uint at = block * BLOCK + THREAD_ID; at < whole_warps; at += blocks * BLOCK) {
        const uint i = BACKWARD ? (whole_warps - 1 - at) ^ 31 : at;
        if (i >= end) continue;
        if (COMBINES) combine(&state, vectors, i, 1, numbers);
        OF_PASS(PASS, _element)(&state, vectors, i, group, numbers);
    }
    if (SUMS) leave_terms(numbers, SUMS * PARTS, exchange);
    if (THREAD_ID == 0)
        UNROLLED for (int k = 0; k < SUMS * PARTS; k++) partials_of(after, group, k, blocks)[block] = add_terms(exchange, k);
}
