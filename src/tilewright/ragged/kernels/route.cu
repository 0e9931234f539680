// New indices on CUDA or OpenCL, a thread a term. A block has THREADS.

#define REAL float
#define REAL_BYTES 4
#include "simt.h"
#include "route.h"

KERNEL(THREADS) route(PARAMETERS) {
    ADMIT_NEXT();
    const place_t i = (place_t)BLOCK_ID * THREADS + THREAD_ID;
#if OVERLAP
    // The records come into L2 while the launch ahead of this one ends.
#define PREFETCH(record) asm volatile("prefetch.global.L2 [%0];" ::"l"(record))
    if (i < term_count) PREFETCH(slots + i);
    if (2 * i < matrix_count) PREFETCH(matrices + 2 * i);
    if (2 * i < vector_count) PREFETCH(vectors + 2 * i);
#endif
    AWAIT_PREVIOUS();
    if (i < term_count) ROUTE(i);
}
