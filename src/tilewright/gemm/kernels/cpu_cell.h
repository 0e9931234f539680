// How A's and B's elements become cells, and how cells are multiplied.
//
// A cell holds one float, or two integers widened to 16 bits, or four integers as they are. Four are
// multiplied as unsigned by signed. So if A and B have one type, B's top bits are flipped, which moves each
// element by 128, and a row's sums start from an offset that undoes this.

#if INTEGERS || A_TYPE == FP8
typedef unsigned char in_t;
#elif A_TYPE == FP32
typedef float in_t;
#else
typedef unsigned short in_t;
#endif

#define FLIPPED (DEPTH == 4 && A_TYPE == B_TYPE)
#define TOP_BITS 0x80808080u
// A vector's elements along k, and the bytes that each takes of it.
enum { RUN = LANES * DEPTH, SHARE = 4 / DEPTH };

#if INTEGERS
#if WIDE_X86 && (LANES == 8 || defined __AVX512BW__)
#define WIDE_BYTES 1
#else
#define WIDE_BYTES 0
#endif

// A vector of TO from as many bytes. GCC 12 would convert it piece by piece.
#if WIDE_BYTES
#define WIDEN(result, from, type, TO, suffix)                                                                \
    typedef struct { in_t bytes[sizeof result / sizeof(TO)]; } source_t;                                     \
    if (type == INT8) __asm__("vpmovsxb" suffix " %1, %0" : "=v"(result) : "m"(*(const source_t *)from));    \
    else __asm__("vpmovzxb" suffix " %1, %0" : "=v"(result) : "m"(*(const source_t *)from))
#else
#define WIDEN(result, from, type, TO, suffix)                                                                \
    typedef in_t source_t __attribute__((vector_size(sizeof result / sizeof(TO)), aligned(1), may_alias));   \
    typedef TO wide_t __attribute__((vector_size(sizeof result)));                                           \
    wide_t wide = __builtin_convertvector(*(const source_t *)from, wide_t);                                  \
    if (type == INT8) wide = (wide ^ 128) - 128;                                                             \
    result = (cells)wide
#endif

// One element in each cell, in its first place.
INLINE cells load_spread(const in_t *from, const int type) {
    const int extends_as = DEPTH == 2 ? type : U8;
    cells spread;
    WIDEN(spread, from, extends_as, int, "d");
    if (extends_as == INT8) spread &= 0xffff;
    return spread;
}

INLINE cells load_along(const in_t *from, const int type) {
    if (DEPTH == 4) return *(const cells *)from;
    cells pairs;
    WIDEN(pairs, from, type, short, "w");
    return pairs;
}

INLINE words nth_signed(words x, const int place) {
    return (words)((ints)(x << (32 - 8 * SHARE * (place + 1))) >> (32 - 8 * SHARE));
}

#if DEPTH == 4
INLINE cells multiply_add(cells a, cells b, cells sum) {
    const cells plain = A_TYPE == U8 ? a : b, with_sign = A_TYPE == U8 ? b : a;
#if LANES == 16 && defined __AVX512VNNI__
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(plain), "v"(with_sign));
#elif LANES == 8 && defined __AVXVNNI__
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(plain), "x"(with_sign));
#else
    UNROLLED for (int d = 0; d < 4; d++) sum += (plain >> 8 * d & 0xff) * nth_signed(with_sign, d);
#endif
    return sum;
}
#else
// Bytes have a quicker instruction, vpmaddubsw, but it saturates.
INLINE cells multiply_add(cells a, cells b, cells sum) {
#if WIDE_BYTES
    cells products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#elif LANES == 4 && defined __SSE2__
    typedef short shorts __attribute__((vector_size(16)));
    return sum + (cells)__builtin_ia32_pmaddwd128((shorts)a, (shorts)b);
#else
    return sum + nth_signed(a, 0) * nth_signed(b, 0) + nth_signed(a, 1) * nth_signed(b, 1);
#endif
}
#endif

#else
INLINE cells load_spread(const in_t *from, const int type) { return load_floats(from, type); }
INLINE cells load_along(const in_t *from, const int type) { return load_floats(from, type); }

INLINE cells multiply_add(cells a, cells b, cells sum) {
#if WIDE_X86
    // Left alone, GCC repeats a shared load in every FMA, and reorders them until the sums spill.
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}
#endif

// Puts spread elements in their place in some cells.
INLINE cells with_place(cells others, cells spread, const int place) {
    return (cells)((words)others | (words)spread << 8 * SHARE * place);
}

// Cells from DEPTH lines that run across k.
INLINE cells load_across(const in_t *from, long line, const int type) {
    cells all = {0};
    UNROLLED for (int d = 0; d < DEPTH; d++) all = with_place(all, load_spread(from + d * line, type), d);
    return all;
}

INLINE cells flipped_if(const int flips, cells x) { return (cells)((words)x ^ (flips ? TOP_BITS : 0)); }
