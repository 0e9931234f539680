// Reads one buffer over and over, to measure the bandwidth of a GPU's shared cache, on CUDA and OpenCL.
//
// The buffer is `chunks` chunks of LOADS x 256 16-byte words. A block reads one, and the grid goes round them.
// `found` is set if a thread's words, ORed together, make `sought`.

#include "simt.h"

INLINE uint4 load_past_l1(GLOBAL const uint4 *at) {
#ifdef __CUDACC_RTC__
    // L1 keeps nothing from one launch to the next, so hits there would overstate what a kernel can get.
    uint4 word;
    asm("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w) : "l"(at));
    return word;
#else
    return *at;
#endif
}

KERNEL(256) reread(int chunks, GLOBAL const uint4 *RESTRICT words, GLOBAL uint *found, uint sought) {
    GLOBAL const uint4 *first = words + (size_t)(BLOCK_ID % chunks) * LOADS * 256 + THREAD_ID;
    uint folded = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const uint4 word = load_past_l1(first + i * 256);
        folded |= word.x | word.y | word.z | word.w;
    }
    if (folded == sought) *found = 1;
}
