// One class of outputs on a CPU.
//
// Who does what. A thread takes a range of units. A tile's sums wait on its stack while it goes through the terms,
// each by the loop that suits its layout. The outputs of a bundle follow each other, so all but the first find
// their tile of a shared matrix in the cache.
//
// Parameters. job.h has the rest. ROWS rows are multiplied at once, each into SIZE partial sums, in vectors of
// LANES; a SIZE of 1 uses no vectors. A split makes TERM_WAYS ways through the terms by COLUMN_WAYS stretches of each.

#define EACH_ROW UNROLLED for (int r = 0; r < ROWS; r++)

// The last vector of a row overlaps the one before, or if the row is short, passes its end.
INLINE void OWN(by_rows)(real *sums, const product_t p, int count) {
    const int whole = p.width / LANES * LANES, last = MOST(p.width - LANES, 0);
    const mask_t rest = lanes_between(whole - last, p.width - last);
    for (int first = 0; first < count; first += ROWS) {
        GLOBAL const a_t *rows[ROWS];
        cells chains[CHAINS][LANES];
        UNROLLED for (int k = 0; k < CHAINS; k++) UNROLLED for (int r = 0; r < LANES; r++) chains[k][r] = SPREAD(cells, 0);
        EACH_ROW rows[r] = p.a + LEAST(first + r, count - 1) * p.row_step;
        int c = 0;
        // Short rows that are read side by side leave no pattern for the processor to prefetch by.
        if (STREAMS && p.row_step > 0 && p.row_step * sizeof(a_t) <= SHORT_ROW_BYTES && p.row_step < 2 * p.width) {
            const place_t ahead = (place_t)rows[0] + AHEAD_BYTES;
            for (int byte = 0; byte < LEAST(ROWS, count - first) * p.row_step * sizeof(a_t); byte += 64)
                __builtin_prefetch((const char *)(ahead + byte));
        }
        for (; c + CHAINS * LANES <= whole; c += CHAINS * LANES) {
            UNROLLED for (int k = 0; k < CHAINS; k++) {
                const cells x = load_vector(p.x + c + k * LANES, X_TYPE);
                EACH_ROW chains[k][r] += load_vector(rows[r] + c + k * LANES, A_TYPE) * x;
            }
        }
        UNROLLED for (int k = 1; k < CHAINS; k++, c += LANES) {
            if (c < whole) {
                const cells x = load_vector(p.x + c, X_TYPE);
                EACH_ROW chains[k][r] += load_vector(rows[r] + c, A_TYPE) * x;
            }
            EACH_ROW chains[0][r] += chains[k][r];
        }
        if (whole < p.width) {
            // Both are masked, since either may hold an infinity there.
            const cells x = (cells)((mask_t)load_vector(p.x + last, X_TYPE) & rest);
            EACH_ROW chains[0][r] += (cells)((mask_t)load_vector(rows[r] + last, A_TYPE) & rest) * x;
        }
        const cells total = totals(chains[0]);
        if (ROWS == LANES) *(cells *)(sums + first) += total;
        else EACH_ROW sums[first + r] += total[r];
    }
}

INLINE void OWN(multiply)(const job_t job, real *sums, const term_t term, int row, int count, int way) {
    const int width = WIDTH ? WIDTH : term.width;
    const int stretch = (width + COLUMN_WAYS * LANES - 1) / (COLUMN_WAYS * LANES) * LANES;
    const int first = COLUMN_WAYS > 1 ? LEAST((place_t)way * stretch, width) : 0;
    const place_t a = term.a + (place_t)row * term.row_step + (place_t)first * term.column_step;
    const place_t x = term.x + (place_t)first * term.x_step;
    const product_t p = {job.a + a, job.x + x, term.row_step, term.column_step, term.x_step,
                         COLUMN_WAYS > 1 ? LEAST(stretch, width - first) : width};
    if (SIZE > 1 && WIDTH != 1 && p.column_step == 1 && p.x_step == 1 &&
        (p.width >= LANES || (a + MOST((count - 1) * p.row_step, 0) + LANES <= job.a_size && x + LANES <= job.x_size)))
        OWN(by_rows)(sums, p, count);
    else if (SIZE > 1 && HEIGHT != 1 && p.row_step == 1)
        by_columns(sums, p, count, a + MOST((p.width - 1) * p.column_step, 0) + count + LANES <= job.a_size);
    else
        by_elements(sums, p, 0, count);
}

INLINE void OWN(tile)(const job_t job, const unit_t unit, int v, int index, place_t first_word) {
    const int output = unit.output + v, part = index % SPLITS, row = HEIGHT && HEIGHT <= TILE ? 0 : unit.row;
    GLOBAL const output_t *to = job.outputs + output;
    if (VECTORS > 1 && !to->height) return;
    const int count = LEAST((HEIGHT ? HEIGHT : to->height) - row, TILE), terms = TERMS ? TERMS : unit.terms;
    GLOBAL const term_t *first = job.terms + unit.first_term + v * terms;
    GLOBAL y_t *y = job.y + to->y + (place_t)row * to->y_step;
    GLOBAL const y_t *y_in = IN_PLACE ? y : job.y_in + to->y_in + (place_t)row * to->y_in_step;
    const int contiguous = SIZE > 1 && SPLITS == 1 && count >= LANES && to->y_step == 1 && to->y_in_step == 1;
    if (SCALES && contiguous && terms == 1 && first->width == 1 && first->row_step == 1) {
        store_results(job, output, y, y_in, count, 0, job.a + first->a + row, load_element(job.x + first->x, X_TYPE));
        return;
    }

    real sums[(TILE + LANES - 1) / LANES * LANES] __attribute__((aligned(sizeof(cells))));
    for (int r = 0; r < count; r += LANES) *(cells *)(sums + r) = SPREAD(cells, 0);
    for (int t = part / COLUMN_WAYS; t < terms; t += TERM_WAYS) {
        if (first[t].width > 0) OWN(multiply)(job, sums, first[t], row, count, part % COLUMN_WAYS);
        if (first[t].width < 0)
            for (int r = 0; r < count; r++) sums[r] = __builtin_nanf("");
    }
    if (contiguous) {
        store_results(job, output, y, y_in, count, sums, 0, 0);
        return;
    }
    for (int r = 0; r < count; r++) {
        const place_t element = ((place_t)(index / SPLITS) * VECTORS + v) * TILE + r;
        real sum = sums[r], rest = GAMMA_OF(job, output);
        if (SPLITS > 1 && !completes(job.partials + first_word, element, part, SPLITS, &sum)) continue;
        if (BETA_OF(job, output) != 0) rest += BETA_OF(job, output) * load_element(y_in + (place_t)r * to->y_in_step, Y_TYPE);
        store_element(y + (place_t)r * to->y_step, rest + ALPHA_OF(job, output) * sum);
    }
}

INLINE void OWN(run)(const job_t job, GLOBAL const int *range, int first_unit, place_t first_word) {
    for (int index = range[0], end = range[1]; index < end; index++)
        for (int v = 0; v < VECTORS; v++) OWN(tile)(job, job.units[first_unit + index], v, index, first_word);
}
