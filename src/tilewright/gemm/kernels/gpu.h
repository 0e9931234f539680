// What the GPU kernels share: element types, and the arguments that all of them take.
//
// A main kernel computes Z = X Y, of m x n x k. X and Y are A and B, or with swapped operands B' and A', or
// their repacked copies; Z is C, or a float32 plane of `partial` for each part of a split k. The macros X, Y and Z
// name those arguments. An input is lines of `pitch` elements, which run along k if X_ALONG_K or Y_ALONG_K.
// INPUT and OUTPUT are the types of X and Y, and of Z.

#define REAL float
#define REAL_BYTES 4
#include "simt.h"
#include "swizzle.h"

#define FP16 1
#define BF16 2
#define FP32 3

#if INPUT == FP32
typedef float input_t;
#else
typedef ushort input_t;
#endif
#if OUTPUT == FP32
typedef float output_t;
#else
typedef ushort output_t;
#endif

#if INPUT == BF16
#define PTX_INPUT "bf16"
#else
#define PTX_INPUT "f16"
#endif

#define OPERANDS GLOBAL const void *a, GLOBAL const void *b, GLOBAL void *c
#define ARGUMENTS                                                                                     \
    GLOBAL const void *packed_a, GLOBAL const void *packed_b, GLOBAL void *partial, int m, int n, int k, \
        int x_pitch, int y_pitch, int band, int direction, int splits, OPERANDS

#define PARTS(size, part) (((size) + (part) - 1) / (part))

typedef union { uint bits; float value; } float_bits_t;

INLINE float widen(input_t element) {
#if INPUT == FP32
    return element;
#elif INPUT == BF16
    const float_bits_t wide = {(uint)element << 16};
    return wide.value;
#elif CAPABILITY
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(element));
    return wide;
#else
    return vload_half(0, (const half *)&element);
#endif
}

// To the nearest, ties to even.
INLINE output_t narrow(float sum) {
#if OUTPUT == FP32
    return sum;
#elif OUTPUT == BF16
    float_bits_t wide;
    wide.value = sum;
    return sum != sum ? 0x7fff : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
#else
    ushort bits;
#if CAPABILITY
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(sum));
#else
    vstore_half_rte(sum, 0, (half *)&bits);
#endif
    return bits;
#endif
}

// A block's job: a tile of the output, and `steps` L1 tiles along k from `first` on.
typedef struct { int row, column, split, first, steps; } job_t;

// Job `index` among `rows` x `columns` tiles. A split may be cut further, and `cut` of `cuts` says which piece.
INLINE job_t job_at(int index, int rows, int columns, int band, int direction, int steps, int splits,
                    int cut, int cuts) {
    job_t job;
    job.split = index / (rows * columns);
    swizzled(index - job.split * rows * columns, rows, columns, band, direction, &job.row, &job.column);
    const int part = job.split * cuts + cut, each = steps / (splits * cuts), spare = steps - each * splits * cuts;
    job.first = part * each + min(part, spare), job.steps = each + (part < spare);
    return job;
}

// In a kernel with a block for each job.
#define BLOCK_JOB job_at(BLOCK_ID, PARTS(m, TILE_M), PARTS(n, TILE_N), band, direction, PARTS(k, TILE_K), splits, 0, 1)
