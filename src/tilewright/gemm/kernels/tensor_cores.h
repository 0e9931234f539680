// What the two tensor-core kernels share. Both leave a thread with pairs of sums from adjacent columns.
//
// Z lies by rows if Z_BY_ROW, and Z_PAIRED says that its rows have an even length.

#include "gpu.h"

INLINE uint narrow_pair(float low, float high) {
    uint pair;
    if (OUTPUT == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Stores the four sums that a thread has of the 16 x 8 block at (row, column).
INLINE void store_block(output_t *z, int m, int n, int row, int column, const float *sums) {
    row += THREAD_ID % 32 / 4, column += THREAD_ID % 4 * 2;
    UNROLLED for (int half = 0; half < 2; half++, row += 8, sums += 2) {
        if (row >= m || column >= n) continue;
        output_t *to = z + (Z_BY_ROW ? (long long)row * n + column : (long long)column * m + row);
        if (Z_BY_ROW && Z_PAIRED) {
            if (OUTPUT == FP32) *(float2 *)to = make_float2(sums[0], sums[1]);
            else *(uint *)to = narrow_pair(sums[0], sums[1]);
        } else {
            to[0] = narrow(sums[0]);
            if (column + 1 < n) to[Z_BY_ROW ? 1 : m] = narrow(sums[1]);
        }
    }
}

INLINE uint shared_address(const void *pointer) { return (uint)__cvta_generic_to_shared(pointer); }
