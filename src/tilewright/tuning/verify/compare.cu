// Holds each element of an output to its bound, for CUDA and OpenCL, so that it need not be read back.
//
// worst[block] becomes the largest error that the block met, as a share of its bound, or 2 if one is past it or NaN.
// The output's elements are of TYPE. If CODED they are 16-bit codes, and `values` lists what each stands for.
// If POOLED, a block takes whole lines, and element j of line i is held to entry pooled[i] + places[j].
// Otherwise there are `count` elements, each with its own entry.

#include "simt.h"

typedef REAL_WORD position_t;

INLINE double share_of(double got, double want, double bound) {
    const double share = got == want ? 0 : fabs(got - want) / bound;
    return share <= 1 ? share : 2;
}

KERNEL(256) compare(GLOBAL const EXPECTED *expected, GLOBAL const BOUND *bound, GLOBAL const float *values,
                    GLOBAL const position_t *starts, GLOBAL const position_t *lengths, GLOBAL const position_t *pooled,
                    GLOBAL const int *places, position_t count, double scale, GLOBAL double *worst,
                    GLOBAL const TYPE *output) {
    DECLARE_SHARED(shared, 256 * 8);
    double mine = 0;
#if CODED
#define ELEMENT(at) values[output[at]]
#else
#define ELEMENT(at) output[at]
#endif
#if POOLED
    for (position_t i = BLOCK_ID; i < count; i += BLOCK_COUNT)
        for (position_t j = THREAD_ID; j < lengths[i]; j += 256) {
            const position_t entry = pooled[i] + places[j];
            mine = fmax(mine, share_of(ELEMENT(starts[i] + j), scale * expected[entry], bound[entry]));
        }
#else
    for (position_t i = BLOCK_ID * 256 + THREAD_ID; i < count; i += BLOCK_COUNT * 256)
        mine = fmax(mine, share_of(ELEMENT(i), scale * expected[i], bound[i]));
#endif
    ((LOCAL double *)shared)[THREAD_ID] = mine;
    BARRIER();
    if (THREAD_ID) return;
    for (int thread = 1; thread < 256; thread++) mine = fmax(mine, ((LOCAL double *)shared)[thread]);
    worst[BLOCK_ID] = mine;
}
