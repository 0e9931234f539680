// After new values, finds again where `upper_diagonals.cu` must read the lower triangle. A block for each band of rows.

#include "simt.h"

KERNEL(BLOCK) compare(GLOBAL const REAL_WORD *stream, GLOBAL const uint *offsets, GLOBAL int *differs, int pitch,
                      int upper, uint rows) {
    DECLARE_SHARED(shared, 16);
    LOCAL int *found = (LOCAL int *)shared;
    if (THREAD_ID == 0) *found = 0;
    BARRIER();
    REAL_WORD difference = 0;
    for (int k = 1; k < upper; k++) {
        GLOBAL const REAL_WORD *above = stream + (size_t)k * pitch, *below = above + (size_t)(upper - 1) * pitch;
        UNROLLED for (int at = THREAD_ID; at < BAND_ROWS; at += BLOCK) {
            const uint row = (uint)BLOCK_ID * BAND_ROWS + at, column = row - offsets[k];
            if (row < rows && column < rows) difference |= above[column] ^ below[column];
        }
    }
    if (difference) *found = 1;
    BARRIER();
    if (THREAD_ID == 0) differs[BLOCK_ID] = *found;
}
