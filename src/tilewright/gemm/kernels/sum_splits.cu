// C = the sum of `splits` float32 planes of `size` elements, always in the same order. A thread has one element.

#include "gpu.h"

KERNEL(THREADS) sum_splits(GLOBAL const float *partial, ulong size, int splits, OPERANDS) {
    ADMIT_NEXT();
    const ulong index = (ulong)BLOCK_ID * THREADS + THREAD_ID;
    AWAIT_PREVIOUS();
    if (index >= size) return;
    float sum = 0;
    for (int first = 0; first < splits; first += 16) {
        // Loaded together, since the trip to the cache is all that takes time.
        float terms[16];
        UNROLLED for (int i = 0; i < 16; i++) terms[i] = first + i < splits ? partial[(first + i) * size + index] : 0;
        UNROLLED for (int i = 0; i < 16; i++) sum += terms[i];
    }
    ((GLOBAL output_t *)c)[index] = narrow(sum);
}
