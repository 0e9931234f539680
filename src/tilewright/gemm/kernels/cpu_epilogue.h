// From finished sums to C: the epilogue, one rounding, and the store in C's layout.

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

// At least `count` elements of an extra as floats, from element `first` of the `length` that start at `start`.
INLINE void read_extra(float *to, const job_t *job, const int extra, long start, long first, long count, long length) {
    const int type = TYPE_OF(extra, job->codes);
    const long bytes = type == FP32 ? 4 : 2;
    for (long i = 0; i < count; i += LANES) {
        floats values = ABSENT_VALUE(extra) - (floats){0};
        if (type) {
            const void *from = (const char *)job->extras[extra] + (start + first + i) * bytes;
            const long left = length - first - i;
            if (left < LANES) from = __builtin_memcpy(to + i, from, left * bytes);
            values = type == FP32 ? load_floats(from, FP32) : type == BF16 ? load_floats(from, BF16) : load_floats(from, FP16);
        }
        *(floats *)(to + i) = values;
    }
}

INLINE outputs rounded(floats values) {
#if C_TYPE == FP16
    return to_fp16(values);
#elif C_TYPE == BF16
    return to_bf16(values);
#else
    return (outputs)values;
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

#if EPILOGUE
// A loop over lanes may read this far past the last column.
enum { SIDE = (ROWS > COLUMNS ? ROWS : COLUMNS) + 2 * LANES };

#define IS_ALONG_ROWS(extra) (AXES_OF(extra) != OF_MN && (AXES_OF(extra) == OF_M) != SWAP)

// The final store: a slot's sums into C, from row i and column j. With WIDE_SUMS the cells hold the bits of floats, as
// `add_parts` leaves them.
OUTLINE void store(const job_t *job, const product_t *product, const cell_t *sums, long i, long j, long rows,
                   long columns) {
    const window_t *whole = &job->whole.window;
    // The caller's sizes, and the rows of earlier matrices in a batch.
    const long m = SWAP ? whole->n : whole->m, n = SWAP ? whole->m : whole->n;
    const long before = SCHEDULER == BATCHED ? product->group * m : 0;
    float values[OPERANDS + 1][SIDE];
    UNROLLED for (int e = 0; e < OPERANDS; e++) {
        const long start = AXES_OF(e) == OF_M ? before : AXES_OF(e) == OF_GN ? product->group * n : 0;
        if (IS_ALONG_ROWS(e)) read_extra(values[e], job, e, start, i, rows, whole->m);
        else if (AXES_OF(e) != OF_MN) read_extra(values[e], job, e, start, j, columns, whole->n);
    }
    for (long row = 0; row < rows; row += ROW_PAIR)
        for (long column = 0; column < columns; column += LANES * COLUMN_PAIR) {
            const long count = least(LANES, (columns - column) / COLUMN_PAIR);
            const long c_row = (i + row) / ROW_PAIR, c_column = (j + column) / COLUMN_PAIR;
            UNROLLED for (int e = 0; e < OPERANDS; e++) {
                if (AXES_OF(e) != OF_MN) continue;
                if (!SWAP) read_extra(values[e], job, e, (before + c_row) * (n / PAIR), c_column, count, n / PAIR);
                else for (long lane = 0; lane < count; lane++)
                    read_extra(values[e] + lane, job, e, (before + c_column + lane) * (n / PAIR), c_row, 1, n / PAIR);
            }
            typedef float bits_of_float __attribute__((may_alias));
#define CELL(which) sums[(row + (SWAP ? which : 0)) * COLUMNS + column + lane * COLUMN_PAIR + (SWAP ? 0 : which)]
#define SUM(which) (INTEGERS && !WIDE_SUMS ? (float)(int)CELL(which) : *(const bits_of_float *)&CELL(which))
#define VALUE(e, which) values[e][IS_ALONG_ROWS(e) ? row + which : AXES_OF(e) == OF_MN ? lane : column + lane * COLUMN_PAIR + which]
            float results[LANES];
            EACH_LANE_AT_ONCE for (long lane = 0; lane < LANES; lane++) results[lane] = APPLY_EPILOGUE(SUM, VALUE);
            put(product->c, c_row, c_column, rounded(*(const floats *)results), count);
        }
}
#else
OUTLINE void store(const job_t *job, const product_t *product, const cell_t *sums, long i, long j, long rows,
                   long columns) {
    for (long row = 0; row < rows; row++)
        for (long column = 0; column < columns; column += LANES)
            put(product->c, i + row, j + column, rounded(*(const floats *)(sums + row * COLUMNS + column)),
                least(LANES, columns - column));
}
#endif

// Whether `store` would only copy whole vectors, which the micro-kernel can do from its registers.
INLINE int stores_itself(const micro_t *micro) {
    const int copies = !EPILOGUE && sizeof(out_t) == sizeof(cell_t);
    return !DOT && copies && C_BY_ROW && !C_PIECE && micro->columns % LANES == 0;
}

// For a tile with no k. The rows of no group have no epilogue.
OUTLINE void store_zeros(const job_t *job, const tile_t *tile) {
    static const cell_t zeros[SLOT + 2 * LANES];
    if (SCHEDULER == SLICED) {
        const long rows = tile->rows / ROW_PAIR, columns = tile->columns / COLUMN_PAIR;
        for (long i = 0; i < rows; i++)
            for (long j = 0; j < columns; j += LANES)
                put(tile->of->c, tile->i / ROW_PAIR + i, tile->j / COLUMN_PAIR + j, (outputs){0}, least(LANES, columns - j));
        return;
    }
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
        cells total[SLOT / LANES + 3] = {0};
#if WIDE_SUMS
        long long wide[SLOT] = {0};
        for (long count = 0; count < p->split; count++, part += tiles * p->sums_cells)
            for (int cell = 0; cell < SLOT; cell++) wide[cell] += (int)part[cell];
        float nearest[SLOT];
        for (int cell = 0; cell < SLOT; cell++) nearest[cell] = wide[cell];
        __builtin_memcpy(total, nearest, sizeof nearest);
#else
        for (long count = 0; count < p->split; count++, part += tiles * p->sums_cells)
            for (int v = 0; v < SLOT / LANES; v++) total[v] += ((const cells *)part)[v];
#endif
        store(job, tile.of, (const cell_t *)total, tile.i + i, tile.j + j, least(ROWS, tile.rows - i),
              least(COLUMNS, tile.columns - j));
    }
}
