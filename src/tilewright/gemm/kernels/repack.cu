// Copies A and B into lines that are padded with zeros to a multiple of 16 bytes.
//
// The layouts are A and B before, and PACKED_A and PACKED_B after; one that changes its direction is transposed.
// A thread writes 16 bytes. The first `a_blocks` blocks of THREADS take A and the rest B; either may have none.

#include "gpu.h"

#define VECTOR (16 / ITEM)

INLINE void copy(matrix_t from, matrix_t to, int matrices, ulong index) {
    const uint vectors = pitch_of(to) / VECTOR, lines = lines_of(to);
    // Neighbouring threads read neighbouring elements.
    const int transposed = from.along_k != to.along_k, abreast = transposed ? 32 : 1;
    const ulong run = index / abreast / vectors, counted = run * abreast + index % abreast;
    const uint along = (index / abreast - run * vectors) * VECTOR;
    if (counted >= (ulong)matrices * lines) return;
    const uint matrix = SCHEDULER == SLICED ? counted / lines : 0, line = counted - (ulong)matrix * lines;
    GLOBAL const input_t *source = from.at + matrix * elements_of(from);
    union { uint4 whole; input_t elements[VECTOR]; } copied;
    AWAIT_PREVIOUS();
    UNROLLED for (int i = 0; i < VECTOR; i++) {
        const ulong at = transposed ? offset_of(from, along + i, line)
                                : from.group ? offset_of(from, line, along + i) : offset_of(from, line, along) + i;
        copied.elements[i] = along + i < length_of(to) ? source[at] : 0;
    }
    ((GLOBAL uint4 *)to.at)[counted * vectors + along / VECTOR] = copied.whole;
}

KERNEL(THREADS) repack(GLOBAL const input_t *packed_a, GLOBAL const input_t *packed_b, int a_blocks, int width, int k,
                       int groups, CALL) {
    ADMIT_NEXT();
    if (BLOCK_ID < a_blocks) {
        const matrix_t from = {(GLOBAL const input_t *)a, count, k, LAYOUT(A)}, to = {packed_a, count, k, LAYOUT(PACKED_A)};
        copy(from, to, 1, (ulong)BLOCK_ID * THREADS + THREAD_ID);
    } else {
        const matrix_t from = {(GLOBAL const input_t *)b, width, k, LAYOUT(B)}, to = {packed_b, width, k, LAYOUT(PACKED_B)};
        copy(from, to, groups, (ulong)(BLOCK_ID - a_blocks) * THREADS + THREAD_ID);
    }
}
