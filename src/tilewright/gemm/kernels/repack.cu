// Copies A and B into lines of `pitch` elements, a multiple of 16 bytes, whose ends are zeros.
//
// A thread writes 16 bytes. The first `a_blocks` blocks of THREADS take A and the rest B; either may have none.

#include "gpu.h"

#define VECTOR (16 / (int)sizeof(input_t))

KERNEL(THREADS) repack(GLOBAL uint4 *packed_a, GLOBAL uint4 *packed_b, int a_blocks, int a_lines, int a_length,
                       int a_pitch, int b_lines, int b_length, int b_pitch, OPERANDS) {
    ADMIT_NEXT();
    const int is_a = BLOCK_ID < a_blocks;
    const int lines = is_a ? a_lines : b_lines, length = is_a ? a_length : b_length;
    const uint vectors = (is_a ? a_pitch : b_pitch) / VECTOR;
    const ulong index = (ulong)(BLOCK_ID - (is_a ? 0 : a_blocks)) * THREADS + THREAD_ID, line = index / vectors;
    const int along = (index - line * vectors) * VECTOR;
    GLOBAL const input_t *from = (GLOBAL const input_t *)(is_a ? a : b) + line * length + along;
    AWAIT_PREVIOUS();
    if (line >= lines) return;
    union { uint4 whole; input_t elements[VECTOR]; } copy;
    UNROLLED for (int i = 0; i < VECTOR; i++) copy.elements[i] = along + i < length ? from[i] : 0;
    (is_a ? packed_a : packed_b)[index] = copy.whole;
}
