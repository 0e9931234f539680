// C = the epilogue of the sum of `splits` planes, always in the same order. A thread has one element of C.
//
// A plane lies as C would with no blocks. C is by rows unless SWAP. If C_GROUP is not 0 it has blocks of so many
// lines by C_UNIT elements, in the order that C_PIECES_FIRST says, and its padding gets zeros.

#include "gpu.h"
#include "epilogue.h"

KERNEL(THREADS) finish_planes(GLOBAL const sum_t *partial, GLOBAL const void *row_scales, int width, int splits, CALL) {
    ADMIT_NEXT();
    const uint lines = SWAP ? width : count, length = SWAP ? count : width / PAIR;
    const ulong index = (ulong)BLOCK_ID * THREADS + THREAD_ID, size = (ulong)lines * length;
    AWAIT_PREVIOUS();
#if C_GROUP
    const ulong block = index / (C_GROUP * C_UNIT);
    const uint groups = PARTS(lines, C_GROUP), pieces = PARTS(length, C_UNIT);
    if (block >= (ulong)groups * pieces) return;
    const uint line = (C_PIECES_FIRST ? block % groups : block / pieces) * C_GROUP + index / C_UNIT % C_GROUP;
    const uint along = (C_PIECES_FIRST ? block / groups : block % pieces) * C_UNIT + index % C_UNIT;
    const ulong at = (ulong)line * length + along;
    if (line >= lines || along >= length) {
        ((GLOBAL output_t *)c)[index] = 0;
        return;
    }
#else
    if (index >= size) return;
    const uint line = index / length, along = index - (ulong)line * length;
    const ulong at = index;
#endif
    // A gated C is by rows, with no blocks.
    total_t sums[2] = {0, 0};
    UNROLLED for (int which = 0; which < PAIR; which++)
        for (int done = 0; done < splits; done += 16) {
            // Loaded together, since the trip to the cache is all that takes time.
            sum_t terms[16];
            UNROLLED for (int i = 0; i < 16; i++) terms[i] = done + i < splits ? partial[((done + i) * size + at) * PAIR + which] : 0;
            UNROLLED for (int i = 0; i < 16; i++) sums[which] += AS_TOTAL(terms[i]);
        }
    const epilogue_t epilogue = {EXTRA_ARRAYS, codes, count, width, 1};
    ((GLOBAL output_t *)c)[index] = narrow(finish(epilogue, 0, line, along * PAIR, sums[0], sums[1]));
}
