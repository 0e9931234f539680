// One pass of a solver on a GPU. Each group has `blocks` blocks of BLOCK threads, which stride over the vectors;
// a pass with a `size` of 0 has one block a group.
//
// A block first adds up the partial sums of the pass before. Its first thread advances the state, and hands that
// to the others through shared memory. The first block of all writes it to the record.

#include "simt.h"

#define SUM_STRIDE 1
#define EACH_LANE(lane, count) UNROLLED for (int lane = 0; lane < 1; lane++)

#include "passes.h"

// Leaves in the first thread each of its `count` numbers, summed over the block. All threads call it.
INLINE void sum_block(real *numbers, int count, LOCAL real *exchange) {
#if CAPABILITY
    const int rows = BLOCK / 32;
    UNROLLED for (int k = 0; k < count; k++) {
        UNROLLED for (int distance = 16; distance; distance /= 2) numbers[k] += shuffle(numbers[k], THREAD_ID ^ distance);
        if (THREAD_ID % 32 == 0) exchange[k * rows + THREAD_ID / 32] = numbers[k];
    }
#else
    const int rows = BLOCK;
    for (int k = 0; k < count; k++) exchange[k * rows + THREAD_ID] = numbers[k];
#endif
    BARRIER();
    if (THREAD_ID == 0)
        UNROLLED for (int k = 0; k < count; k++)
            for (int row = 1; row < rows; row++) numbers[k] += exchange[k * rows + row];
}

KERNEL(BLOCK) pass(GLOBAL char *before, GLOBAL char *after, int size, int blocks, int groups, VECTOR_PARAMETERS) {
    DECLARE_SHARED(shared, SHARED_BYTES);
    LOCAL state_t *advanced = (LOCAL state_t *)shared;
    LOCAL int *has_work = (LOCAL int *)(advanced + 1);
    LOCAL real *exchange = (LOCAL real *)(shared + STATE_BYTES);
    const vectors_t vectors = VECTORS;
    const int each = size ? blocks : 1, group = BLOCK_ID / each, block = BLOCK_ID % each;
    ADMIT_NEXT();
    AWAIT_PREVIOUS();

    real numbers[MAX_SUMS * PARTS];
    UNROLLED for (int k = 0; k < READS * PARTS; k++) {
        GLOBAL const real *partials = partials_of(before, COLLECTS ? group : 0, k, blocks);
        numbers[k] = 0;
        for (int from = THREAD_ID; from < blocks; from += BLOCK) numbers[k] += partials[from];
    }
    if (READS) sum_block(numbers, READS * PARTS, exchange);
    if (THREAD_ID == 0) {
        scalar_t sums[MAX_SUMS];
        UNROLLED for (int k = 0; k < READS; k++) sums[k] = scalar(numbers[k * PARTS], numbers[k * PARTS + COMPLEX]);
        state_t state = *(GLOBAL const state_t *)before;
        *has_work = OF_PASS(PASS, _advance)(&state, sums, vectors, group);
        *advanced = state;
        if (BLOCK_ID == 0) *(GLOBAL state_t *)after = state;
    }
    BARRIER();

    const state_t state = *advanced;
    const size_t end = *has_work ? size : 0;
    UNROLLED for (int k = 0; k < SUMS * PARTS; k++) numbers[k] = 0;
    for (size_t i = (size_t)block * BLOCK + THREAD_ID; i < end; i += (size_t)blocks * BLOCK) {
        if (COMBINES) combine(&state, vectors, i, 1, numbers);
        OF_PASS(PASS, _element)(&state, vectors, i, group, numbers);
    }
    if (SUMS) sum_block(numbers, SUMS * PARTS, exchange);
    if (THREAD_ID == 0)
        UNROLLED for (int k = 0; k < SUMS * PARTS; k++) partials_of(after, group, k, blocks)[block] = numbers[k];
}
