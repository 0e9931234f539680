// New values for a packed matrix on a GPU: a thread for each number of the map. See `scatter.h`.

#include "simt.h"
#include "scatter.h"

KERNEL(BLOCK) scatter(GLOBAL REAL *stream, GLOBAL const int *units, GLOBAL const int *sources, int count,
                      GLOBAL const REAL *RESTRICT values) {
    const size_t at = (size_t)BLOCK_ID * BLOCK + THREAD_ID, unit = at / UNIT_NUMBERS;
    if (unit < count)
        put_number(stream, (size_t)units[unit] * UNIT_NUMBERS + at % UNIT_NUMBERS, values, sources[at]);
}
