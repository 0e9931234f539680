// New values for a packed matrix, on every device.
//
// The map lists the units of the stream that hold values. `sources` has an index into `values` for each number
// of those units, or -1 for padding, which stays as it is. COMPLEX: whether a number is two reals.

#include "format.h"

#define UNIT_NUMBERS (UNIT / REAL_BYTES / (1 + COMPLEX))

// Adding 0 turns -0, which marks padding, into +0.
INLINE void put_number(GLOBAL REAL *stream, size_t to, GLOBAL const REAL *values, int source) {
    for (int part = 0; part <= COMPLEX; part++)
        stream[to * (1 + COMPLEX) + part] = values[(size_t)source * (1 + COMPLEX) + part] + (REAL)0;
}
