// C = the epilogue of the sum of `splits` planes, always in the same order. A thread has one element of C.
//
// A plane lies as C would with no blocks. C is by rows unless SWAP. If C_GROUP is not 0 it has blocks of so many
// lines by C_UNIT elements, in the order that C_PIECES_FIRST says, and its padding gets zeros.

#include "gpu.h"
#include "epilogue.h"

KERNEL(THREADS) finish_planes(GLOBAL const sum_t *partial, int width, int splits, CALL) {
    ADMIT_NEXT();
    const uint lines = SWAP ? width : count, length = SWAP ? count : width;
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
    const epilogue_t epilogue = epilogue_of(first, second, codes);
    const uint of_row = fetch_factor(epilogue.of_rows, line, lines);
    const uint of_column = fetch_factor(epilogue.of_columns, along, length);
    total_t sum = 0;
    for (int done = 0; done < splits; done += 16) {
        // Loaded together, since the trip to the cache is all that takes time.
        sum_t terms[16];
        UNROLLED for (int i = 0; i < 16; i++) terms[i] = done + i < splits ? partial[(done + i) * size + at] : 0;
        UNROLLED for (int i = 0; i < 16; i++) sum += AS_TOTAL(terms[i]);
    }
    ((GLOBAL output_t *)c)[index] =
        narrow(finish(sum, factor_of(epilogue.of_rows, of_row), factor_of(epilogue.of_columns, of_column)));
}
