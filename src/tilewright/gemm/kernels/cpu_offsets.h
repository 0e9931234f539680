// What the rows of a strip start their sums from when B is flipped: less what a B of zeros would now give.
//
// Along a row this takes a vector of k at a time, so it costs little beside even one vector of columns.

INLINE cells add_flip(cells a, cells sum) { return multiply_add(a, TOP_BITS - (cells){0}, sum); }

// `end` is that of the matrix, which the strip may or may not lie in.
INLINE cells flips_along(const in_t *row, long depth, const in_t *end) {
    cells sum = {0};
    for (; depth >= RUN; depth -= RUN, row += RUN) sum = add_flip(*(const cells *)row, sum);
    if (!depth) return sum;
    in_t copy[RUN];
    if ((unsigned long)end - (unsigned long)row < RUN) gather(copy, row, depth, depth, 0, 0), row = copy;
    return add_flip(*(const cells *)row & (cells)first_bytes(depth), sum);
}

// It writes whole vectors.
OUTLINE void find_offsets(const micro_t *micro, const in_t *end) {
    const a_t *a = micro->a;
    for (long top = 0; top < micro->rows; top += LANES) {
        cells sums = {0};
        if (A_BY_ROW) {
            cells rows[LANES] = {0};
            for (long i = top; i < least(top + LANES, micro->rows); i++)
                rows[i - top] = flips_along((const in_t *)(a + i * micro->a_line), micro->depth, end);
            sums = totals(rows);
        } else {
            for (long l = 0; l < parts(micro->depth, DEPTH); l++)
                sums = add_flip(*(const cells *)(a + l * ROWS + top), sums);
        }
        *(cells *)(micro->offsets + top) = -sums;
    }
}
