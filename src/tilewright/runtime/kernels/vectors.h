// Vectors of LANES lanes, and the way between float32 and the 16-bit floats. `cell_t` is the type of a sum.
//
// These are the compiler's generic vectors, so any width builds for any processor: in C, and in the OpenCL
// of a driver that is built on Clang.

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
// The loop after it has a constant count, and its arrays must become registers.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#endif

// NumPy aligns an array only to its element.
#define VECTOR_OF(t) t __attribute__((vector_size(LANES * sizeof(t)), aligned(1), may_alias))
typedef VECTOR_OF(float) floats;
typedef VECTOR_OF(unsigned) words;
typedef VECTOR_OF(int) ints;
typedef VECTOR_OF(unsigned short) halves;
typedef VECTOR_OF(cell_t) cells;

#define FOUR_LANES(f, x, first) f(x, first), f(x, first + 1), f(x, first + 2), f(x, first + 3)
#if LANES == 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#elif LANES == 8
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#else
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#endif

#ifdef __OPENCL_VERSION__
#define WIDE_X86 0
#elif (LANES == 16 && defined __AVX512F__) || (LANES == 8 && defined __AVX2__ && defined __F16C__)
#define WIDE_X86 1
#else
#define WIDE_X86 0
#endif

INLINE words choose(ints mask, words yes, words no) { return ((words)mask & yes) | (~(words)mask & no); }

INLINE words extended(halves codes) {
#if WIDE_X86
    // GCC 12 would convert each half of the vector apart.
    words bits;
    __asm__("vpmovzxwd %1, %0" : "=v"(bits) : "v"(codes));
    return bits;
#else
    return __builtin_convertvector(codes, words);
#endif
}

INLINE floats from_fp16(halves codes) {
#if WIDE_X86
    floats values;
    __asm__("vcvtph2ps %1, %0" : "=v"(values) : "x"(codes));
    return values;
#else
    const words bits = extended(codes), size = bits & 0x7fff;
    const words normal = (size << 13) + (112 << 23);
    // Under the exponent of 0.5, a float's last bit is worth fp16's least step.
    const words subnormal = (words)((floats)(size | 0x3f000000) - 0.5f);
    const words finite = choose((ints)size < 0x400, subnormal, normal);
    return (floats)(choose((ints)size < 0x7c00, finite, normal | 0x7f800000) | (bits ^ size) << 16);
#endif
}

INLINE halves to_fp16(floats values) {
#if WIDE_X86
    halves codes;
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(codes) : "v"(values));
    return codes;
#else
    const words bits = (words)values, size = bits & 0x7fffffff;
    const words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const words subnormal = (words)((floats)size + 0.5f) - 0x3f000000;
    const words finite = choose((ints)size < 113 << 23, subnormal, normal);
    const words special = 0x7c00 | ((words)((ints)size > 0x7f800000) & 0x200);
    const words codes = choose((ints)size < 143 << 23, finite, special) | (bits ^ size) >> 16;
    return __builtin_convertvector(codes, halves);
#endif
}

INLINE halves to_bf16(floats values) {
    const words bits = (words)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
    // Rounding could carry a NaN's payload into its sign.
    const ints is_nan = (ints)(bits & 0x7fffffff) > 0x7f800000;
    return __builtin_convertvector(choose(is_nan, bits | 0x400000, rounded) >> 16, halves);
}

// Cuts x and y into runs of `width` lanes, and trades x's odd runs for y's even ones.
#define EVEN_RUNS(width, lane) ((lane) & (width) ? (lane) - (width) + LANES : (lane))
#define ODD_RUNS(width, lane) (EVEN_RUNS(width, lane) + (width))
#define TRADE(x, y, width)                                                                                   \
    do {                                                                                                     \
        const cells even = __builtin_shufflevector(x, y, EACH_LANE(EVEN_RUNS, (width) % LANES));             \
        y = __builtin_shufflevector(x, y, EACH_LANE(ODD_RUNS, (width) % LANES)), x = even;                   \
    } while (0)
#define EACH_WIDTH(stage) stage(8) stage(4) stage(2) stage(1)

// Lane i is the sum of vector i's lanes.
INLINE cells totals(cells square[LANES]) {
#define STAGE(width)                                                                                         \
    UNROLLED for (int i = 0; i < width % LANES; i++) {                                                       \
        TRADE(square[i], square[i + width], width);                                                          \
        square[i] += square[i + width];                                                                      \
    }
    EACH_WIDTH(STAGE)
#undef STAGE
    return square[0];
}
