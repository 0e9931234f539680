// A checksum of each piece of a buffer, for CUDA and OpenCL, so that a large input need not be read back.
//
// A piece is 256 x LOADS consecutive 8-byte words, and is summed by one block. Each thread writes a sum of its own.
// Every word is multiplied by an odd weight, so a change to any one of them changes that sum.

#include "simt.h"

KERNEL(256) checksum(GLOBAL const ulong *RESTRICT words, GLOBAL ulong *RESTRICT sums) {
    ulong sum = 0;
    for (int i = 0; i < LOADS; i++)
        sum = sum * 0x9E3779B1u + words[((size_t)BLOCK_ID * LOADS + i) * 256 + THREAD_ID];
    sums[(size_t)BLOCK_ID * 256 + THREAD_ID] = sum;
}
