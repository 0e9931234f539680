// What the GPU kernels share: element types, layouts, and the arguments of a call.
//
// A main kernel computes Z = X Y, of m x n x k. X and Y are A and B, or with SWAP B' and A', or their repacked
// copies; Z is C, or a plane of `partial` for each part of a split k. The macros X, Y and Z name those arguments,
// and X_TYPE, Y_TYPE and OUTPUT their types. arguments.h has the last arguments; `width` is B's count of columns.
// The type of quantized weights is that of what they stand for.

#define REAL float
#define REAL_BYTES 4
#include "simt.h"
#include "arguments.h"
#include "halves.h"
#include "quantized.h"

#define ARGUMENTS                                                                                                \
    GLOBAL const void *packed_a, GLOBAL const void *packed_b, GLOBAL void *partial, GLOBAL void *workspace,      \
        GLOBAL const void *row_scales, int width, int k, int groups, int band, int direction, int splits, CALL

// A product in a list's table.
typedef struct { ulong offsets[3], m, n, k; } entry_t;

#define PARTS(size, part) (((size) + (part) - 1) / (part))
#define INTEGER (X_TYPE == INT8 || X_TYPE == U8)
#define ITEM (INTEGER || X_TYPE == FP8 ? 1 : X_TYPE == FP32 ? 4 : 2)

// Integers are summed without a sign, so that they wrap. For a float output, k is split so that no part does.
#if INTEGER
typedef uchar input_t;
typedef uint sum_t;
#elif X_TYPE == FP8
typedef uchar input_t;
typedef float sum_t;
#elif X_TYPE == FP32
typedef float input_t;
typedef float sum_t;
#else
typedef ushort input_t;
typedef float sum_t;
#endif

// A result is a sum after the epilogue, and an output is a result after rounding.
#if OUTPUT == INT32
typedef uint result_t;
typedef uint output_t;
#elif OUTPUT == FP32
typedef float result_t;
typedef float output_t;
#else
typedef float result_t;
typedef ushort output_t;
#endif

INLINE sum_t widen(input_t element, int type) {
#if INTEGER
    return type == INT8 ? (int)(signed char)element : (int)element;
#elif X_TYPE == FP8
    return float_of_fp8(element);
#elif X_TYPE == FP32
    return element;
#else
    return float_of(element, type);
#endif
}

INLINE output_t narrow(result_t result) {
#if OUTPUT == BF16 || OUTPUT == FP16
    return half_of(result, OUTPUT);
#else
    return result;
#endif
}

// An input of `size` rows of X, or columns of Y, by k. It lies in lines, which run along k or across it, and are
// padded to a multiple of `unit`. If `group` is not 0 it is in blocks of so many lines by `unit` elements, as
// operand.py says. Its last four members are constants, and for X are X_ALONG_K, X_UNIT and so on.
typedef struct {
    GLOBAL const input_t *at;
    int size, k, along_k, unit, group, pieces_first;
} matrix_t;

#define LAYOUT(name) name##_ALONG_K, name##_UNIT, name##_GROUP, name##_PIECES_FIRST

INLINE int lines_of(matrix_t matrix) { return matrix.along_k ? matrix.size : matrix.k; }
INLINE int length_of(matrix_t matrix) { return matrix.along_k ? matrix.k : matrix.size; }
INLINE int pitch_of(matrix_t matrix) { return PARTS((uint)length_of(matrix), matrix.unit) * matrix.unit; }

INLINE ulong elements_of(matrix_t matrix) {
    const uint group = max(matrix.group, 1);
    return (ulong)(PARTS(lines_of(matrix), group) * group) * pitch_of(matrix);
}

// From one of B's matrices to the next.
INLINE ulong stride_of_b(matrix_t b) {
#if WEIGHT_BITS
    return (ulong)PARTS(b.size, BLOCK_COLUMNS) * PARTS(b.k, BLOCK_K) * (BLOCK_BYTES(ITEM) / ITEM);
#else
    return elements_of(b);
#endif
}

#if WEIGHT_BITS
// The block that has column j and element l of k, or past an edge the nearest.
INLINE GLOBAL const char *weight_block(matrix_t b, uint j, uint l) {
    const ulong blocks = PARTS((uint)b.k, BLOCK_K), panel = min(j, b.size - 1u) / BLOCK_COLUMNS;
    return (GLOBAL const char *)b.at + (panel * blocks + min(l, b.k - 1u) / BLOCK_K) * BLOCK_BYTES(ITEM);
}
#endif

INLINE ulong offset_of(matrix_t matrix, uint line, uint along) {
    if (!matrix.group) return (ulong)line * pitch_of(matrix) + along;
    const uint group = matrix.group, piece = matrix.unit;
    const ulong block = matrix.pieces_first ? (ulong)(along / piece) * PARTS(lines_of(matrix), group) + line / group
                                            : (ulong)(line / group) * (pitch_of(matrix) / piece) + along / piece;
    return block * (group * piece) + (line % group * piece + along % piece);
}
