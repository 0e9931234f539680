// The host's passes over a part of a matrix, as one library. `native.py` calls them.
//
// Place p holds the entries starts[p] .. starts[p] + lengths[p] - 1, in rising columns. An entry is
// `numbers` numbers (more than one for a dense block), each of `reals` reals (two if complex).

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef REAL real;

#include "../kernels/format.h"

typedef struct {
    const int *starts, *lengths, *targets, *indices;
    const real *values;
    int places, columns, numbers, reals, threads;
} part_t;

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PRAGMA(text) _Pragma(#text)
// In about 64 portions a thread, since rows are uneven.
#define IN_PARALLEL(count) \
    PRAGMA(omp parallel for num_threads(part->threads) schedule(dynamic, 1 + (count) / (64 * part->threads)))

#include "values.h"
#include "parts.h"
#include "slices.h"
#include "bands.h"
#include "reference.h"
