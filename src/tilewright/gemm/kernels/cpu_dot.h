// The micro-kernel of dot products, for A by rows and B by columns, both read where they lie.
//
// Each of ROWS x VECTORS elements of C has a vector of sums along k, whose lanes are added at the end.
// At an edge the last row or column is repeated, and not stored.

enum { COLUMNS = VECTORS, SLOT = (ROWS * COLUMNS + LANES - 1) / LANES * LANES, STRIDE = LANES };

typedef in_t a_t;
typedef in_t b_t;

#define LANE_NUMBER(unused, lane) lane

// The last `count` elements before `stop`, after zeros. A line's first step is at least a vector long, so
// the load stays within the line.
INLINE floats load_last(const in_t *stop, int count) {
    return (floats)((ints)load(stop - LANES) & ((ints){EACH_LANE(LANE_NUMBER, )} >= LANES - count));
}

#define ADD_PRODUCTS(read)                                                                                   \
    do {                                                                                                     \
        floats right[COLUMNS];                                                                               \
        UNROLLED for (int j = 0; j < COLUMNS; j++) right[j] = read(b[j]);                                    \
        UNROLLED for (int i = 0; i < ROWS; i++) {                                                            \
            const floats left = read(a[i]);                                                                  \
            UNROLLED for (int j = 0; j < COLUMNS; j++)                                                       \
                sums[i * COLUMNS + j] = multiply_add(left, right[j], sums[i * COLUMNS + j]);                 \
        }                                                                                                    \
    } while (0)

OUTLINE void multiply(micro_t *micro) {
    const long depth = micro->depth, line = micro->a_line;
    const in_t *a[ROWS], *b[COLUMNS];
    UNROLLED for (int i = 0; i < ROWS; i++) a[i] = (const in_t *)micro->a + least(i, micro->rows - 1) * line;
    UNROLLED for (int j = 0; j < COLUMNS; j++)
        b[j] = (const in_t *)micro->b + least(j, micro->columns - 1) * line;
    floats sums[SLOT];
    UNROLLED for (int i = 0; i < SLOT; i++) sums[i] = (floats){0};

    long l = 0;
#define WHOLE(from) load(from + l)
    for (; l <= depth - LANES; l += LANES) {
        fetch_ahead(&micro->ahead);
        OPAQUE(l);
        ADD_PRODUCTS(WHOLE);
    }
#define REST(from) load_last(from + depth, depth - l)
    if (l < depth) ADD_PRODUCTS(REST);

    UNROLLED for (int i = 0; i < SLOT; i += LANES) {
        floats *to = (floats *)(micro->sums + i);
        floats total = totals(sums + i);
        if (micro->resumes) total += *to;
        *to = total;
    }
}
