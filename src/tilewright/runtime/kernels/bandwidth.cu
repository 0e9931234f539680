// Reads a large buffer once, to measure memory bandwidth on CUDA and OpenCL.
//
// A block reads LOADS x 256 consecutive 16-byte words; a thread has all its loads in flight at once.

#include "simt.h"

KERNEL(256) read_all(GLOBAL const uint4 *RESTRICT words, GLOBAL uint *sink) {
    uint folded = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const uint4 word = words[((size_t)BLOCK_ID * LOADS + i) * 256 + THREAD_ID];
        folded |= word.x | word.y | word.z | word.w;
    }
    // Never true of the data, but the compiler cannot know that, so the loads stay.
    if (folded == 0) *sink = folded;
}
