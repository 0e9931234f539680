// Quantizes A, of the type ACTIVATIONS, to X_TYPE as quantized.h says. Its lines are padded with zeros to `pitch`.
//
// A block of THREADS has a row, which it reads twice, VECTOR (1 or 8) elements at a time.

#include "gpu.h"

#if ACTIVATIONS == FP32
typedef uint given_t;
#else
typedef ushort given_t;
#endif
typedef union {
    given_t elements[VECTOR];
#if VECTOR > 1
    uint4 words[VECTOR * sizeof(given_t) / 16];
#endif
} piece_t;

INLINE piece_t piece_at(GLOBAL const given_t *from) {
    piece_t piece;
#if VECTOR > 1
    UNROLLED for (int i = 0; i < VECTOR * sizeof(given_t) / 16; i++) piece.words[i] = ((GLOBAL const uint4 *)from)[i];
#else
    piece.elements[0] = *from;
#endif
    return piece;
}

INLINE void store_bytes(GLOBAL uchar *to, const float *values) {
#if VECTOR > 1
    uint words[2] = {0, 0};
    UNROLLED for (int i = 0; i < VECTOR; i += 2) {
        ushort pair = byte_of(values[i], X_TYPE) | byte_of(values[i + 1], X_TYPE) << 8;
#if CAPABILITY >= 89 && X_TYPE == FP8 && !defined __OPENCL_VERSION__
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(values[i + 1]), "f"(values[i]));
#endif
        words[i / 4] |= (uint)pair << 8 * (i % 4);
    }
    *(GLOBAL ulong *)to = words[0] | (ulong)words[1] << 32;
#else
    *to = byte_of(values[0], X_TYPE);
#endif
}

KERNEL(THREADS) quantize(GLOBAL uchar *packed_a, GLOBAL float *row_scales, int k, int pitch, CALL) {
#ifdef __OPENCL_VERSION__
    __local uint of_row[1];
#define ATOMIC_MAX atomic_max
#else
    __shared__ uint of_row[1];
#define ATOMIC_MAX atomicMax
#endif
    ADMIT_NEXT();
    const int length = BLOCK_ID < count ? k : 0;
    GLOBAL const given_t *row = (GLOBAL const given_t *)a + (ulong)BLOCK_ID * k;
    if (!THREAD_ID) of_row[0] = 0;
    BARRIER();
    AWAIT_PREVIOUS();
    uint greatest = 0;
    _Pragma("unroll 4") for (int l = THREAD_ID * VECTOR; l < length; l += THREADS * VECTOR) {
        const piece_t piece = piece_at(row + l);
        UNROLLED for (int i = 0; i < VECTOR; i++)
            greatest = max(greatest, magnitude_bits(float_of(piece.elements[i], ACTIVATIONS)));
    }
#if CAPABILITY >= 80 && !defined __OPENCL_VERSION__
    greatest = __reduce_max_sync(~0u, greatest);
    if (THREAD_ID % 32 == 0)
#endif
        ATOMIC_MAX(of_row, greatest);
    BARRIER();
    const float scale = row_scale(of_row[0], X_TYPE), inverse = 1 / scale;
    if (!THREAD_ID) row_scales[BLOCK_ID] = scale;
    _Pragma("unroll 4") for (int l = THREAD_ID * VECTOR; l < (length ? pitch : 0); l += THREADS * VECTOR) {
        const piece_t piece = piece_at(row + min(l, k - VECTOR));
        float values[VECTOR];
        UNROLLED for (int i = 0; i < VECTOR; i++) values[i] = l < k ? float_of(piece.elements[i], ACTIVATIONS) * inverse : 0;
        store_bytes(packed_a + (ulong)BLOCK_ID * pitch + l, values);
    }
}
