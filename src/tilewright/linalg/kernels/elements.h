// Kernels in which each element stands alone: the steps of preconditioners, and copies. ELEMENT names one.
//
// All take the same arguments. `b` and `out` come last, so that they can be those of an operator's call. They
// hold OUTER numbers, which may be wider than the STORED ones of the others.

#include "scalars.h"

typedef struct {
    vector_t inverse, q, change, e;
    real kept, gain;
    GLOBAL OUTER *b, *out;
} arguments_t;

#define PARAMETERS vector_t inverse, vector_t q, vector_t change, vector_t e, real kept, real gain, \
                   GLOBAL OUTER *b, GLOBAL OUTER *out
#define ARGUMENTS {inverse, q, change, e, kept, gain, b, out}

INLINE scalar_t get_b(arguments_t a, size_t i) { return scalar(a.b[i * PARTS], a.b[i * PARTS + COMPLEX]); }

INLINE void put_out(arguments_t a, size_t i, scalar_t value) {
    a.out[i * PARTS] = real_part(value);
    if (COMPLEX) a.out[i * PARTS + 1] = imaginary_part(value);
}

INLINE void copy(arguments_t a, size_t i, size_t size) { put_out(a, i, get_b(a, i)); }

// Copies into another order and back. `inverse` holds the order, as ints.
INLINE void gather(arguments_t a, size_t i, size_t size) { put_out(a, i, get_b(a, ((GLOBAL int *)a.inverse)[i])); }
INLINE void scatter(arguments_t a, size_t i, size_t size) { put_out(a, ((GLOBAL int *)a.inverse)[i], get_b(a, i)); }

// A step of Chebyshev's iteration on A e = b, after q = A e. `inverse` is that of A's diagonal, scaled.
//
// FROM_ZERO: e is still 0. CONTINUES, IS_CONTINUED: whether it keeps part of the last step's change, and whether
// the next does. ENDS: the result goes to `out`. KEEPS_B: q gets b, for the product that makes the residual.
INLINE void smooth(arguments_t a, size_t i, size_t size) {
    const scalar_t b = get_b(a, i);
    scalar_t change = scaled(a.gain, times(get(a.inverse, i), FROM_ZERO ? b : minus(b, get(a.q, i))));
    if (CONTINUES) change = plus(change, scaled(a.kept, get(a.change, i)));
    const scalar_t e = FROM_ZERO ? change : plus(get(a.e, i), change);
    if (IS_CONTINUED) put(a.change, i, change);
    if (ENDS) put_out(a, i, e);
    else put(a.e, i, e);
    if (KEEPS_B) put(a.q, i, b);
}

// `inverse` has each row's SIZE numbers of its block's inverse, the k-th of every row together.
INLINE void solve_blocks(arguments_t a, size_t i, size_t size) {
    scalar_t sum = ZERO;
    const size_t first = i / SIZE * SIZE;
    // Past the end `inverse` has zeros. A test for the end would be a masked load, which GCC 12 gets wrong.
    UNROLLED for (int k = 0; k < SIZE; k++)
        sum = plus(sum, times(get(a.inverse, k * size + i), get_b(a, first + k < size ? first + k : size - 1)));
    put_out(a, i, sum);
}
