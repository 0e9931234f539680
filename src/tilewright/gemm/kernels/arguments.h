// What every program is called with, in C, CUDA and OpenCL: `a, b, c, table, codes, count`, and EXTRAS arrays.
//
// From the low end, each four bits of `codes` are the type of `table`, and then of each extra; 0 says that it is absent.
// Except in a list, `count` is m. If A and C lie by rows, with no blocks, and are not a batch, it may be less than
// the m that the program was made for.

#include "types.h"

// SCHEDULER is one of these. First, one product.
#define SINGLE 0
// Rows of A up to table[g] are multiplied by the g-th matrix in B. An end is first raised to the end before it,
// or to 0, and lowered to m. Rows past the last end are zeros, whatever the epilogue.
#define SLICED 1
// `table` has `count` products, at most as many as the program was made for. Each is six 64-bit
// integers: where its A, B and C start, in bytes from `a`, `b` and `c`; then its m, n and k, which may be 0.
#define LISTED 2
// A, B and C each have one matrix for each group, end to end.
#define BATCHED 3
#define GROUPED (SCHEDULER != SINGLE)

// With EPILOGUE, an element of C is APPLY_EPILOGUE(sum, extra). Those two are the kernel's own macros, which give floats:
// sum(half), and extra(position, half). With GATED, column j of C comes of columns 2 j and 2 j + 1 of A B, and `half`
// says which. Each two bits of EXTRA_AXES are an extra's axes, and each bit of EXTRA_ONES its value when it is absent.
#define OF_M 0
#define OF_N 1
// It has C's shape, and lies by rows. In a batch this and OF_M have the groups in front too.
#define OF_MN 2
// It has n elements for each group.
#define OF_GN 3
#define AXES_OF(extra) (EXTRA_AXES >> 2 * (extra) & 3)
#define ABSENT_VALUE(extra) (float)(EXTRA_ONES >> (extra) & 1)
#define PAIR (EPILOGUE && GATED ? 2 : 1)

// ACTIVATIONS is 0, or the type of an A that the program quantizes. Its `row_scales` are then one more extra.
#define OPERANDS (EPILOGUE ? EXTRAS + (ACTIVATIONS != 0) : 0)
#define TYPE_OF(extra, codes) ((extra) == EXTRAS ? FP32 : (codes) >> 4 * (1 + (extra)) & 15)

#define EACH_EXTRA_0(f)
#define EACH_EXTRA_1(f) f(extra0)
#define EACH_EXTRA_2(f) EACH_EXTRA_1(f) f(extra1)
#define EACH_EXTRA_3(f) EACH_EXTRA_2(f) f(extra2)
#define EACH_EXTRA_4(f) EACH_EXTRA_3(f) f(extra3)
#define EACH_EXTRA_5(f) EACH_EXTRA_4(f) f(extra4)
#define EACH_EXTRA_6(f) EACH_EXTRA_5(f) f(extra5)
#define EACH_EXTRA_OF(count, f) EACH_EXTRA_##count(f)
#define EACH_EXTRA_IN(count, f) EACH_EXTRA_OF(count, f)
#define AS_PARAMETER(name) , GLOBAL const void *name
#define AS_ITEM(name) name,
#define CALL                                                                                              \
    GLOBAL const void *a, GLOBAL const void *b, GLOBAL void *c, GLOBAL const void *table, int codes, int count \
        EACH_EXTRA_IN(EXTRAS, AS_PARAMETER)
#define EXTRA_ARRAYS {EACH_EXTRA_IN(EXTRAS, AS_ITEM) row_scales}
