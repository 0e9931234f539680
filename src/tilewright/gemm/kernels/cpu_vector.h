// The vectors of a dense product: cells of float32 or of integers, and ways to load and turn them.

#define OUTLINE static __attribute__((noinline))
#define ROLLED _Pragma("GCC unroll 1")

#define INTEGERS (A_TYPE == INT8 || A_TYPE == U8)
// A lane's 32 bits: a sum, or DEPTH of an operand's elements that are neighbours in k. Unsigned sums wrap.
#if INTEGERS
typedef unsigned cell_t;
#else
typedef float cell_t;
#endif

#include "vectors.h"

// Hides a value's origin. GCC would work out every address of an unrolled loop ahead, and spill them.
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))

INLINE long least(long x, long y) { return x < y ? x : y; }
INLINE long parts(long size, long part) { return (size + part - 1) / part; }
INLINE long rounded_up(long size, long part) { return parts(size, part) * part; }

// A mask of a vector's first bytes.
INLINE ints first_bytes(long count) {
    static const signed char ramp[2 * sizeof(ints)] = {[0 ... sizeof(ints) - 1] = -1};
    return *(const ints *)(ramp + sizeof(ints) - count);
}

INLINE floats load_floats(const void *from, int type) {
    return type == FP16   ? from_fp16(*(const halves *)from)
           : type == BF16 ? (floats)(extended(*(const halves *)from) << 16)
                          : *(const floats *)from;
}

INLINE void transpose(cells square[LANES]) {
#define STAGE(width)                                                                                         \
    UNROLLED for (int i = 0; i < LANES - width; i++) {                                                       \
        if (!(i & width)) TRADE(square[i], square[i + width], width);                                        \
    }
    EACH_WIDTH(STAGE)
#undef STAGE
}
