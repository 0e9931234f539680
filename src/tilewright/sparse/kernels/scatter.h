// New values for a packed matrix, on every device.
//
// The map lists the units of the stream that hold values. `sources` has an index into `values` for each number
// of those units, or -1 for padding. COMPLEX: whether a number is two reals.

#include "format.h"

#define UNIT_NUMBERS (UNIT / REAL_BYTES / (1 + COMPLEX))

// Adding 0 turns -0, which marks padding, into +0. Padding is written too, which needs no branch.
INLINE void put_number(GLOBAL REAL *stream, size_t to, GLOBAL const REAL *values, int source) {
    const size_t from = source < 0 ? 0 : source;
    for (int part = 0; part <= COMPLEX; part++) {
        const REAL value = values[from * (1 + COMPLEX) + part] + (REAL)0;
        stream[to * (1 + COMPLEX) + part] = source < 0 ? -(REAL)0 : value;
    }
}
