// New values for a packed matrix on a GPU: a thread for each number of the map. See `scatter.h`.
//
// With TWINS the stream holds two triangles, and the map's second `count` units mirror its first. A thread then takes
// a number of each, and raises the flag of `format.h` if they differ.

#include "simt.h"
#include "scatter.h"

KERNEL(BLOCK) scatter(GLOBAL REAL *stream, GLOBAL const int *units, GLOBAL const int *sources, int count,
#if TWINS
                      GLOBAL int *flag,
#endif
                      GLOBAL const REAL *RESTRICT values) {
    const size_t at = (size_t)BLOCK_ID * BLOCK + THREAD_ID, unit = at / UNIT_NUMBERS;
    if (unit >= count) return;
    const size_t to = (size_t)units[unit] * UNIT_NUMBERS + at % UNIT_NUMBERS;
    const int source = sources[at];
#if TWINS
    const size_t twin_to = (size_t)units[count + unit] * UNIT_NUMBERS + at % UNIT_NUMBERS;
    const int twin = sources[(size_t)count * UNIT_NUMBERS + at];
    // The flag is read first, since many threads that write one word take turns.
    if (source >= 0 && values[source] != values[twin] && !*flag) *flag = 1;
    put_number(stream, twin_to, values, twin);
#endif
    put_number(stream, to, values, source);
}

KERNEL(1) set_flag(GLOBAL int *flag, int value, GLOBAL const REAL *values) { *flag = value; }
