// The micro-kernel of dot products, for A by rows and B by columns, both read where they lie.
//
// Each of ROWS x VECTORS elements of C has a vector of sums along k, whose lanes are added at the end.
// At an edge the last row or column is repeated, and not stored.

// TURN is the k of one turn of the loop, and A_DEPTH that of one `a_t`.
enum { COLUMNS = VECTORS, SLOT = (ROWS * COLUMNS + LANES - 1) / LANES * LANES, TURN = RUN, A_DEPTH = 1 };

typedef in_t a_t;
typedef in_t b_t;

// The last `count` elements before `stop`, after zeros. A line's first step is at least a vector long, so
// the load stays within the line.
INLINE cells load_last(const in_t *stop, long count, const int type) {
    return (cells)((ints)load_along(stop - RUN, type) & ~first_bytes((RUN - count) * SHARE));
}

// A line that is shorter than a vector, as the end of a copy that is not.
OUTLINE const in_t *lengthened(in_t copy[RUN], const in_t *from, long count) {
    __builtin_memset(copy, 0, RUN * sizeof *copy);
    return __builtin_memcpy(copy + RUN - count, from, count * sizeof *copy);
}

#define ADD_PRODUCTS(read)                                                                                   \
    do {                                                                                                     \
        cells right[COLUMNS];                                                                                \
        UNROLLED for (int j = 0; j < COLUMNS; j++) right[j] = flipped_if(FLIPPED, read(b[j], B_TYPE));       \
        UNROLLED for (int i = 0; i < ROWS; i++) {                                                            \
            const cells left = read(a[i], A_TYPE);                                                           \
            UNROLLED for (int j = 0; j < COLUMNS; j++)                                                       \
                sums[i * COLUMNS + j] = multiply_add(left, right[j], sums[i * COLUMNS + j]);                 \
        }                                                                                                    \
    } while (0)

INLINE void store_totals(micro_t *micro, cells sums[SLOT]) {
    UNROLLED for (int i = 0; i < SLOT; i += LANES) {
        cells *to = (cells *)(micro->sums + i);
        cells total = totals(sums + i);
        if (micro->resumes) total += *to;
        *to = total;
    }
}

#if WEIGHT_BITS
// A step starts on a block, and a micro-tile's columns lie within one.
INLINE void add_block(cells sums[SLOT], const in_t *const a[ROWS], long l, const char *block, long column) {
    UNROLLED for (int along = 0; along < BLOCK_K; along += LANES) {
        cells left[ROWS];
        UNROLLED for (int i = 0; i < ROWS; i++) left[i] = load_along(a[i] + l + along, A_TYPE);
        UNROLLED for (int j = 0; j < COLUMNS; j++) {
            const cells right = weights_at(block, column + j, along);
            UNROLLED for (int i = 0; i < ROWS; i++) sums[i * COLUMNS + j] = multiply_add(left[i], right, sums[i * COLUMNS + j]);
        }
    }
}

OUTLINE void multiply(micro_t *micro) {
    enum { AHEAD_BYTES = (WEIGHT_BYTES * COLUMNS + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS };
    const in_t *a[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) a[i] = (const in_t *)micro->a + least(i, micro->rows - 1) * micro->a_line;
    const char *block = weight_block(*micro->weights, micro->j, micro->l);
    const long column = micro->j % BLOCK_COLUMNS, depth = micro->depth;
    // Each micro-tile fetches its share of the next 64 columns, in the order of memory.
    const char *ahead = weight_block(*micro->weights, micro->j + BLOCK_COLUMNS, micro->l);
    ahead += column / COLUMNS * parts(depth, BLOCK_K) * AHEAD_BYTES;
    cells sums[SLOT];
    UNROLLED for (int i = 0; i < SLOT; i++) sums[i] = (cells){0};
    long l = 0;
    for (; l + BLOCK_K <= depth; l += BLOCK_K, block += WEIGHT_BYTES, ahead += AHEAD_BYTES) {
        UNROLLED for (int at = 0; at < AHEAD_BYTES; at += LINE_BYTES) __builtin_prefetch(ahead + at, 0, 2);
        add_block(sums, a, l, block, column);
    }
    ROLLED for (; l < depth; l += LANES)
        UNROLLED for (int i = 0; i < ROWS; i++) {
            in_t last[RUN];
            gather(last, a[i] + l, least(LANES, depth - l), RUN, 0, 0);
            UNROLLED for (int j = 0; j < COLUMNS; j++)
                sums[i * COLUMNS + j] += load_along(last, A_TYPE) * weights_at(block, column + j, l % BLOCK_K);
        }
    store_totals(micro, sums);
}
#else
OUTLINE void multiply(micro_t *micro) {
    const long depth = micro->depth, line = micro->a_line;
    const in_t *a[ROWS], *b[COLUMNS];
    UNROLLED for (int i = 0; i < ROWS; i++) a[i] = (const in_t *)micro->a + least(i, micro->rows - 1) * line;
    UNROLLED for (int j = 0; j < COLUMNS; j++)
        b[j] = (const in_t *)micro->b + least(j, micro->columns - 1) * line;
    in_t copies[ROWS + COLUMNS][RUN];
    if (SCHEDULER == LISTED && line < RUN) {
        UNROLLED for (int i = 0; i < ROWS; i++) a[i] = lengthened(copies[i], a[i], depth);
        UNROLLED for (int j = 0; j < COLUMNS; j++) b[j] = lengthened(copies[ROWS + j], b[j], depth);
    }
    cells sums[SLOT];
    UNROLLED for (int i = 0; i < SLOT; i++)
        sums[i] = (cells){FLIPPED && i < ROWS * COLUMNS ? micro->offsets[i / COLUMNS] : 0};

    // Later columns, in the order of memory. A step is all of k then.
    const in_t *ahead = b[0] + LOOKAHEAD * line;
    long l = 0;
#define WHOLE(from, type) load_along(from + l, type)
    for (; l <= depth - RUN; l += RUN) {
        fetch_ahead(&micro->ahead);
        if (LOOKAHEAD) UNROLLED for (int j = 0; j < COLUMNS; j++) __builtin_prefetch(ahead + l * COLUMNS + j * RUN);
        OPAQUE(l);
        ADD_PRODUCTS(WHOLE);
    }
#define REST(from, type) load_last(from + depth, depth - l, type)
    if (l < depth) ADD_PRODUCTS(REST);
    store_totals(micro, sums);
}
#endif
