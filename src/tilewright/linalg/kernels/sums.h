// The first step of a sum over a block of a GPU.

// How many terms of each sum it leaves.
#define TERMS (CAPABILITY ? BLOCK / 32 : BLOCK)

// Leaves TERMS terms of each of the `count` numbers in `exchange`, and ends with a barrier. All threads call it.
INLINE void leave_terms(real *numbers, int count, LOCAL real *exchange) {
#if CAPABILITY
    UNROLLED for (int distance = 16; distance; distance /= 2)
        UNROLLED for (int k = 0; k < count; k++) numbers[k] += shuffle(numbers[k], THREAD_ID ^ distance);
    if (THREAD_ID % 32 == 0) UNROLLED for (int k = 0; k < count; k++) exchange[k * TERMS + THREAD_ID / 32] = numbers[k];
#else
    for (int k = 0; k < count; k++) exchange[k * TERMS + THREAD_ID] = numbers[k];
#endif
    BARRIER();
}

// Adds up those of one sum. Four chains of additions overlap.
INLINE real add_terms(LOCAL const real *exchange, int k) {
    real chains[4] = {0, 0, 0, 0};
    UNROLLED for (int term = 0; term < TERMS; term++) chains[term % 4] += exchange[k * TERMS + term];
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}
