// A matrix with a symmetric pattern from the UPPER diagonals of its upper triangle, for CUDA and OpenCL. The .c file
// has the idea.
//
// `format.h` says when the lower triangle's own diagonals are read.
//
// A thread sums STACK rows, a block's width apart. Its loads do not depend on each other, so x is read for padding too.

INLINE void OWN(step)(call_t call, int block, LOCAL char *shared, PARAMETERS) {
    const uint first = (uint)block * UNIT_ROWS + THREAD_ID;
    item_t sums[STACK];
    uint rows[STACK], offset[UPPER];
    const size_t to_lower = IS_FULL(flag) ? (size_t)UPPER * pitch : 0;
    // Rows past the end repeat the last one.
    EACH(r, STACK) sums[r] = no_item(), rows[r] = min(first + r * BLOCK, call.rows - 1);
    EACH(k, UPPER) offset[k] = ((GLOBAL const uint *)offsets)[k];
    AWAIT_PREVIOUS();
    EACH(k, UPPER) {
        GLOBAL const number_t *diagonal = (GLOBAL const number_t *)stream + (size_t)k * pitch;
        EACH(r, STACK) EACH(mirrored, 1 + (k > 0)) {
            // A column before the first wraps round.
            const uint row = rows[r], column = mirrored ? row - offset[k] : row + offset[k];
            const int inside = column < call.rows;
            const number_t value = mirrored ? diagonal[to_lower + (inside ? column : row)] : diagonal[row];
            const item_t item = read_item(call, call.x + (inside ? column : row));
            if (inside && !is_padding(value)) sums[r] = plus_product(sums[r], value, item);
        }
    }
    EACH(r, STACK) if (first + r * BLOCK < call.rows) deliver(call, SET, 0, first + r * BLOCK, 0, sums[r]);
}
