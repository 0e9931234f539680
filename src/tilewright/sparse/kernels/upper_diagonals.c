// A symmetric matrix from the UPPER diagonals of its upper triangle, on the CPU. `format.h` has the layout.
//
// A row finds each entry left of the main diagonal where an earlier row had it, which is then still in a cache.
// So every row is summed by one thread, with no writes to others. WIDTH rows are summed together, in vectors.
// As in `slices.c` padding is multiplied too, and rows that give a NaN are summed again without it.

static __attribute__((noinline)) void OWN(sum_rows)(call_t call, long first, long end, PARAMETERS) {
    for (long row = first; row < end && row < call.rows; row++) {
        item_t sum = no_item();
        for (int k = 0; k < UPPER; k++) {
            const number_t *diagonal = (const number_t *)stream + (size_t)k * pitch;
            const long offset = ((const int *)offsets)[k];
            if (!is_padding(diagonal[row])) sum = plus_product(sum, diagonal[row], read_item(call, call.x + row + offset));
            if (k && row >= offset && !is_padding(diagonal[row - offset]))
                sum = plus_product(sum, diagonal[row - offset], read_item(call, call.x + row - offset));
        }
        deliver(call, SET, 0, row, 0, sum);
    }
}

// Returns whether it could sum the WIDTH rows from `row` on. `inside`: whether no diagonal leaves the matrix there.
INLINE int OWN(sum_vectors)(int inside, call_t call, long row, PARAMETERS) {
    const real *x = (const real *)call.x;
    vector sums[WIDTH / VECTOR], all = {0};
    EACH(v, WIDTH / VECTOR) sums[v] = (vector){0};
    _Pragma("GCC unroll 1") for (int k = 0; k < UPPER; k++) {
        const real *diagonal = (const real *)stream + (size_t)k * pitch;
        const long offset = ((const int *)offsets)[k], right = row + offset, left = row - offset;
        UNROLLED for (int line = 0; PREFETCH && line < WIDTH * REAL_BYTES; line += 64)
            __builtin_prefetch((const char *)(diagonal + row) + PREFETCH / 8 + line);
        if (inside || right + WIDTH <= call.rows)
            EACH(v, WIDTH / VECTOR) sums[v] += ((const vector *)(diagonal + row))[v] * ((const vector *)(x + right))[v];
        else if (right < call.rows) return 0;
        if (!k) continue;
        if (inside || left >= 0)
            EACH(v, WIDTH / VECTOR) sums[v] += ((const vector *)(diagonal + left))[v] * ((const vector *)(x + left))[v];
        else if (left + WIDTH > 0) return 0;
    }
    EACH(v, WIDTH / VECTOR) all += sums[v];
    if (__builtin_isnan(vector_sum(all))) return 0;
    const real alpha = call.alpha.at[0], beta = call.beta.at[0];
    vector *to = (vector *)(call.y + row);
    if (beta == 0) EACH(v, WIDTH / VECTOR) to[v] = alpha * sums[v];
    else EACH(v, WIDTH / VECTOR) to[v] = alpha * sums[v] + beta * to[v];
    return 1;
}

static void OWN(step)(call_t call, int first, int end, char *local, PARAMETERS) {
    const long reach = ((const int *)offsets)[UPPER - 1];
    for (long row = (long)first * UNIT_ROWS; row < (long)end * UNIT_ROWS && row < call.rows; row += WIDTH) {
        const int done = row >= reach && row + reach + WIDTH <= call.rows ? OWN(sum_vectors)(1, call, row, ARGUMENTS)
                                                                          : OWN(sum_vectors)(0, call, row, ARGUMENTS);
        if (!done) OWN(sum_rows)(call, row, row + WIDTH, ARGUMENTS);
    }
}
