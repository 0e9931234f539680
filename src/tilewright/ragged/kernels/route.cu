// New indices on CUDA or OpenCL, a thread a term. A block has THREADS.

#define REAL float
#define REAL_BYTES 4
#include "simt.h"
#include "route.h"

KERNEL(THREADS) route(PARAMETERS) {
    ADMIT_NEXT();
    AWAIT_PREVIOUS();
    const place_t i = (place_t)BLOCK_ID * THREADS + THREAD_ID;
    if (i < term_count) ROUTE(i);
}
