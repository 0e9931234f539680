// Vectors of `real`, and reading x at VECTOR columns at once.
//
// VECTOR: elements a vector, at most what the processor holds. GATHER: use the gather instructions
// of AVX2 or AVX-512. Without them the compiler's own vectors serve any processor.

#define VECTOR_BYTES (VECTOR * REAL_BYTES)

typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES), may_alias));
typedef REAL_WORD vector_bits __attribute__((vector_size(VECTOR_BYTES)));
typedef int indices __attribute__((vector_size(VECTOR * 4), aligned(4), may_alias));
typedef float vector_of_floats __attribute__((vector_size(VECTOR * 4), aligned(4), may_alias));
typedef uchar vector_of_bytes __attribute__((vector_size(VECTOR), aligned(1), may_alias));

// `wide` is a constant wherever these are inlined.
INLINE size_t column_at(const void *columns, long at, int wide) {
    return wide ? ((const uint *)columns)[at] : ((const ushort *)columns)[at];
}

// `value` in the lanes whose bits are set, counting from bit `first`, and 0 in the others.
INLINE vector where_set(vector_bits mask, int first, real value) {
    vector_bits own;
    EACH(i, VECTOR) own[i] = (REAL_WORD)1 << (first + i);
    return (vector)((vector_bits)((mask & own) == own) & (vector_bits)(value - (vector){0}));
}

INLINE vector widened(const vector_of_floats *floats) {
#if defined(__AVX__) && REAL_BYTES == 8 && VECTOR > 2
    // GCC converts the two halves apart, and joins them.
    vector wide;
    __asm__("vcvtps2pd %1, %0" : "=x"(wide) : "m"(*floats));
    return wide;
#else
    return __builtin_convertvector(*floats, vector);
#endif
}

#if GATHER && VECTOR_BYTES >= 32

typedef struct { unsigned short at[VECTOR]; } __attribute__((may_alias)) short_indices;

#if REAL_BYTES == 4
#define GATHER_FROM_X(mask) "vgatherdps " mask "(%[x], %[index], 4), %[v]"
#else
#define GATHER_FROM_X(mask) "vgatherdpd " mask "(%[x], %[index], 8), %[v]"
#endif

// In assembly, because immintrin.h takes the compiler longer, and more memory, than all the rest.
INLINE vector gather(const real *x, const void *columns, long at, int wide) {
    indices index;
    if (wide) index = *(const indices *)((const int *)columns + at);
    else __asm__("vpmovzxwd %1, %0" : "=x"(index) : "m"(*(const short_indices *)((const short *)columns + at)));
    vector v = {0};
#if VECTOR_BYTES == 32
    vector mask = (vector)(v == v);
    __asm__(GATHER_FROM_X("%[mask], ") : [v] "+&x"(v), [mask] "+&x"(mask) : [x] "r"(x), [index] "x"(index));
#else
    unsigned short mask = 0xffff;
    __asm__(GATHER_FROM_X("") "%{%[mask]%}" : [v] "+&x"(v), [mask] "+Yk"(mask) : [x] "r"(x), [index] "x"(index));
#endif
    return v;
}

#else

// Two 16-bit columns in one load: the loop is bound by the processor's load ports.
INLINE size_t of_pair(const void *columns, long at, int which, int wide) {
    if (wide || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__) return column_at(columns, at + which, wide);
    unsigned pair;
    __builtin_memcpy(&pair, (const unsigned short *)columns + at, sizeof pair);
    return which ? pair >> 16 : pair & 0xffff;
}

#define X1(i) x[column_at(columns, at + (i), wide)]
#define X2(i) x[of_pair(columns, at + (i), 0, wide)], x[of_pair(columns, at + (i), 1, wide)]
#define X4(i) X2(i), X2(i + 2)
#define X8(i) X4(i), X4(i + 4)
#define X16(i) X8(i), X8(i + 8)
#define PASTE(a, b) a##b
#define ELEMENTS(count) PASTE(X, count)(0)

INLINE vector gather(const real *x, const void *columns, long at, int wide) { return (vector){ELEMENTS(VECTOR)}; }

#endif

// Adds the halves of a vector of `bytes`.
#define FOLDED(bytes, whole)                                                       \
    ({                                                                             \
        real __attribute__((vector_size(bytes / 2))) halves[2];                    \
        __builtin_memcpy(halves, &whole, bytes);                                   \
        halves[0] + halves[1];                                                     \
    })

// By halves, not lane by lane: GCC 13 vectorises the latter into a wrong AVX-512 permutation.
INLINE real vector_sum(vector v) {
#if VECTOR_BYTES == 64
    const __auto_type half = FOLDED(64, v);
    const __auto_type rest = FOLDED(32, half);
#elif VECTOR_BYTES == 32
    const __auto_type rest = FOLDED(32, v);
#else
    const vector rest = v;
#endif
#if VECTOR == 1
    return rest[0];
#elif VECTOR == 2 || REAL_BYTES == 8
    return rest[0] + rest[1];
#else
    return (rest[0] + rest[2]) + (rest[1] + rest[3]);
#endif
}
