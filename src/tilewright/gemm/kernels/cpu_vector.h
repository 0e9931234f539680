// The vectors of a dense product: cells of float32 or of integers, and ways to load and turn them.

#define OUTLINE static __attribute__((noinline))
#define ROLLED _Pragma("GCC unroll 1")
#define PRAGMA(text) _Pragma(#text)
#define SIMD_OF(lanes) PRAGMA(omp simd simdlen(lanes))
#define EACH_LANE_AT_ONCE SIMD_OF(LANES)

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

typedef VECTOR_OF(unsigned char) bytes_t;

// Shifted, its bits are those of an FP16 that is 256 times as small, but for the NaN.
INLINE floats from_fp8(const void *from) {
    const halves codes = __builtin_convertvector(*(const bytes_t *)from, halves);
    return 256 * from_fp16((codes & 127) << 7 | (codes & 128) << 8 | (halves)((codes & 127) == 127));
}

INLINE floats load_floats(const void *from, int type) {
    if (type == FP8) return from_fp8(from);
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
