// From finished sums to C: the form's last step, one rounding, and the store in C's layout.

#if C_TYPE == FP16 || C_TYPE == BF16
typedef unsigned short out_t;
#elif C_TYPE == FP32
typedef float out_t;
#else
typedef unsigned out_t;
#endif
typedef VECTOR_OF(out_t) outputs;

INLINE out_t *output_at(matrix_t c, long line, long along) {
    return (out_t *)c.at + place(OF_C, c, line, along);
}

// For powers within a float's exponent, to 2 parts in 10^7.
INLINE floats two_to(floats power) {
    // Here a float's last bit is worth 1, so the sum is rounded to a whole number and ends in it.
    const floats shifted = power + 0x1.8p23f, x = power - (shifted - 0x1.8p23f);
    // The quintic through (0, 1) whose worst relative error from -1/2 to 1/2 is least.
    const floats high = 0.0555073374f + x * (0.00967151266f + x * 0.00132647269f);
    const floats near = 1 + x * (0.693146978f + x * (0.240222421f + x * high));
    return (floats)((words)near + ((words)shifted << 23));
}

INLINE floats gelu(floats x) {
    const floats power = x * (GELU_LINEAR + GELU_CUBIC * x * x);
    // Beyond these the result is x or nothing. A NaN fails both tests, and so is divided by 1.
    const ints counts = power > -30.0f, vanishes = power > 120.0f;
    const floats kept = (floats)choose(counts, (words)power & ~(words)vanishes, (words)(-30 - (floats){0}));
    return (floats)((words)(x / (1 + two_to(kept))) & ~(words)vanishes);
}

// At least `count` elements of a bias or a scale as floats, from element `first` of its `length`.
INLINE void read_vector(float *to, const void *vector, int type, long first, long count, long length) {
    const long bytes = type == FP32 ? 4 : 2;
    for (long i = 0; i < count; i += LANES) {
        floats values = (FORM == SCALED) - (floats){0};
        if (type) {
            const void *from = (const char *)vector + (first + i) * bytes;
            const long left = length - first - i;
            if (left < LANES) from = __builtin_memcpy(to + i, from, left * bytes);
            values = load_floats(from, type);
        }
        *(floats *)(to + i) = values;
    }
}

// `first` and `second` are the elements of the caller's vectors that go with the sums. With WIDE_SUMS the
// cells hold the bits of floats, as `add_parts` leaves them.
INLINE outputs finished(cells sums, floats first, floats second) {
#if C_TYPE == INT32
    return sums;
#else
#if WIDE_SUMS
    const floats values = (floats)sums * first * second;
#elif FORM == SCALED
    const floats values = __builtin_convertvector((ints)sums, floats) * first * second;
#elif FORM == GELU
    const floats values = gelu(sums + first);
#else
    const floats values = sums;
#endif
#if C_TYPE == FP16
    return to_fp16(values);
#elif C_TYPE == BF16
    return to_bf16(values);
#else
    return values;
#endif
#endif
}

// The first `count` lanes, along row i from column j.
INLINE void put(matrix_t c, long i, long j, outputs values, long count) {
    if (C_BY_ROW && count == LANES) {
        const long left = rest_of_piece(OF_C, j);
        if (left >= LANES) return (void)(*(outputs *)output_at(c, i, j) = values);
        if (2 * C_PIECE == LANES && left == C_PIECE) {
            __builtin_memcpy(output_at(c, i, j), &values, sizeof values / 2);
            __builtin_memcpy(output_at(c, i, j + left), (out_t *)&values + left, sizeof values / 2);
            return;
        }
    }
    for (long lane = 0; lane < count; lane++)
        *(C_BY_ROW ? output_at(c, i, j + lane) : output_at(c, j + lane, i)) = values[lane];
}

// The final store: a slot's sums into C, from row i and column j.
OUTLINE void store(const job_t *job, const product_t *product, const cell_t *sums, long i, long j, long rows,
                   long columns) {
    const matrix_t c = product->c;
    const window_t *w = &product->window;
    const int first_type = job->codes & 15, second_type = job->codes >> 4;
    float by_row[ROWS + LANES], by_column[COLUMNS + LANES];
    const int has_rows = FORM == SCALED || (FORM == GELU && SWAP);
    const int has_columns = FORM == SCALED || (FORM == GELU && !SWAP);
    if (has_rows)
        read_vector(by_row, SWAP ? job->first : job->second, SWAP ? first_type : second_type, i, rows, w->m);
    if (has_columns)
        read_vector(by_column, SWAP ? job->second : job->first, SWAP ? second_type : first_type, j, columns,
                    w->n);
    for (long row = 0; row < rows; row++)
        for (long column = 0; column < columns; column += LANES) {
            const floats of_row = (has_rows ? by_row[row] : 0) - (floats){0};
            const floats of_columns = has_columns ? *(const floats *)(by_column + column) : (floats){0};
            const cells own = *(const cells *)(sums + row * COLUMNS + column);
            const outputs values = finished(own, SWAP ? of_row : of_columns, SWAP ? of_columns : of_row);
            put(c, i + row, j + column, values, least(LANES, columns - column));
        }
}

// Whether `store` would only copy whole vectors, which the micro-kernel can do from its registers.
INLINE int stores_itself(const micro_t *micro) {
    const int copies = FORM != GELU && FORM != SCALED && sizeof(out_t) == sizeof(cell_t);
    return !DOT && copies && C_BY_ROW && !C_PIECE && micro->columns % LANES == 0;
}

// For a tile with no k.
OUTLINE void store_zeros(const job_t *job, const tile_t *tile) {
    static const cell_t zeros[SLOT + LANES];
    for (long i = 0; i < tile->rows; i += ROWS)
        for (long j = 0; j < tile->columns; j += COLUMNS)
            store(job, tile->of, zeros, tile->i + i, tile->j + j, least(ROWS, tile->rows - i),
                  least(COLUMNS, tile->columns - j));
}

#if C_PIECE
// A member's share of the padding, which follows each line and, in each column of blocks, the last line.
static void clear_padding(const job_t *job, long member) {
    const matrix_t c = job->whole.c;
    const long pieces = parts(c.length, C_PIECE), members = job->members;
    const long beside = pieces * C_PIECE - c.length, below = rounded_up(c.lines, C_GROUP) - c.lines;
    for (long i = c.lines * member / members; beside && i < c.lines * (member + 1) / members; i++)
        __builtin_memset(output_at(c, i, c.length), 0, beside * sizeof(out_t));
    for (long i = pieces * member / members; below && i < pieces * (member + 1) / members; i++)
        __builtin_memset(output_at(c, c.lines, i * C_PIECE), 0, below * C_PIECE * sizeof(out_t));
}
#endif

// The last phase where k is split. Each member adds and stores its share of all the micro-tiles.
static void add_parts(void *argument, int member) {
    const job_t *job = argument;
    const plan_t *p = job->plan;
    const window_t *w = &job->whole.window;
    const long tiles = w->tile_rows * w->tile_columns, members = job->members;
    const long slots = parts(w->tile_m, ROWS) * parts(w->tile_n, COLUMNS);
    for (long x = tiles * slots * member / members; x < tiles * slots * (member + 1) / members; x++) {
        const tile_t tile = nth_tile(p, &job->whole, x / slots);
        const long slot = x % slots, panels = parts(tile.columns, COLUMNS);
        const long i = slot / panels * ROWS, j = slot % panels * COLUMNS;
        if (i >= tile.rows) continue;
        const cell_t *part = job->sums + x / slots * p->sums_cells + slot * SLOT;
        cells total[SLOT / LANES + 1] = {0};
#if WIDE_SUMS
        long long wide[SLOT] = {0};
        for (long count = 0; count < p->split; count++, part += tiles * p->sums_cells)
            for (int cell = 0; cell < SLOT; cell++) wide[cell] += (int)part[cell];
        float rounded[SLOT];
        for (int cell = 0; cell < SLOT; cell++) rounded[cell] = wide[cell];
        __builtin_memcpy(total, rounded, sizeof rounded);
#else
        for (long count = 0; count < p->split; count++, part += tiles * p->sums_cells)
            for (int v = 0; v < SLOT / LANES; v++) total[v] += ((const cells *)part)[v];
#endif
        store(job, tile.of, (const cell_t *)total, tile.i + i, tile.j + j, least(ROWS, tile.rows - i),
              least(COLUMNS, tile.columns - j));
    }
}
