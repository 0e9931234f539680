// The forms of product, for C, CUDA and OpenCL. FORM is the one to compile.
//
// Every program is called with `a, b, c, first, second, codes, count`. The low four bits of `codes` are the
// type of `first` and the next four that of `second`; 0 says that it is absent. Except in a list, `count` is m.
// If A and C lie by rows, with no blocks, it may be less than the m that the program was made for.

// C = A B.
#define PLAIN 0
// C = gelu(A B + first[j]), in the tanh form.
#define GELU 1
// C = A B * first[j] * second[i], where the product is of integers.
#define SCALED 2
// Rows of A up to first[g] are multiplied by the g-th matrix in B. An end is first raised to the end before it,
// or to 0, and lowered to m. Rows past the last end are zeros.
#define SLICED 3
// `first` is a table of `count` products, at most as many as the program was made for. Each is six 64-bit
// integers: where its A, B and C start, in bytes from `a`, `b` and `c`; then its m, n and k, which may be 0.
#define LISTED 4

#include "types.h"

// gelu(x) = x / (1 + 2^(x * (GELU_LINEAR + GELU_CUBIC * x * x))), which unlike 1 + tanh loses nothing below 0.
#define GELU_LINEAR -2.302208198f
#define GELU_CUBIC -0.1029432396f
