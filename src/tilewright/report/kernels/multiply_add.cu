// Multiplies and adds in registers, to measure a GPU's peak without its tensor cores.
//
// Each thread has CHAINS numbers. It multiplies each by 1 + rate, `steps` times, and writes their sum.

#include "simt.h"

KERNEL(256) grow(float rate, int steps, GLOBAL real *sums) {
    real chains[CHAINS], sum = 0;
    UNROLLED for (int i = 0; i < CHAINS; i++) chains[i] = i + 1;
#pragma unroll 32
    for (int step = 0; step < steps; step++) {
        UNROLLED for (int i = 0; i < CHAINS; i++) chains[i] = fma(chains[i], (real)rate, chains[i]);
    }
    UNROLLED for (int i = 0; i < CHAINS; i++) sum += chains[i];
    sums[BLOCK_ID * 256 + THREAD_ID] = sum;
}
