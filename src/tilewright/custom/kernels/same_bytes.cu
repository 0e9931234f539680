// Compares two buffers on a GPU, for CUDA and OpenCL. If any byte differs, it sets the flag at `slot`.
//
// The threads of all the blocks take consecutive 8-byte words in turn. The first also takes the last few bytes.

#include "simt.h"

KERNEL(256) compare(GLOBAL const ulong *one, GLOBAL const ulong *other, ulong nbytes, GLOBAL int *flags, int slot) {
    const ulong first = (ulong)BLOCK_ID * 256 + THREAD_ID;
    ulong differences = 0;
    for (ulong i = first; i < nbytes / 8; i += (ulong)BLOCK_COUNT * 256) differences |= one[i] ^ other[i];
    for (ulong i = nbytes - nbytes % 8; first == 0 && i < nbytes; i++)
        differences |= ((GLOBAL const uchar *)one)[i] ^ ((GLOBAL const uchar *)other)[i];
    if (differences) flags[slot] = 1;
}
