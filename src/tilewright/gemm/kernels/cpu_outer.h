// The micro-kernel of outer products, and the packing that feeds it.
//
// For each k it loads VECTORS vectors from a row of B, and multiplies them by ROWS broadcast elements of A.
// A packed block of B is a run of panels, each depth x COLUMNS by rows. A packed block of A keeps A's
// layout, since a broadcast can come from anywhere: it is whole rows, or a run of strips, each
// ROWS x depth by columns. Padding holds anything, because its lanes and rows are never stored.

// STRIDE is the k of one turn of the loop. BUNCH rows of A share a pointer, for want of registers.
enum { COLUMNS = VECTORS * LANES, SLOT = ROWS * COLUMNS, STRIDE = 4, BUNCH = 3 };

typedef float a_t;
#if B_IN_PLACE
typedef in_t b_t;
#define LOAD_B load
#else
typedef float b_t;
#define LOAD_B(from) (*(const floats *)(from))
#endif

// Groups of `width` elements from each of `depth` lines, each group's lines one after another. Where
// the width is no whole number of vectors, a store spills onto what is stored next, or onto a spare line.
INLINE void pack_groups(float *to, const in_t *from, const in_t *end, long line, long count, long depth,
                        const int width, long group) {
    for (long l = 0; l < depth; l++, from += line, to += width) {
        long i = 0;
        float *next = to;
        for (const long safe = least(count, end - from - LANES); i + width <= safe; i += width, next += group)
            UNROLLED for (int v = 0; v < width; v += LANES) {
                if (v % LINE == 0) __builtin_prefetch(from + 4 * line + i + v, 0, 2);
                *(floats *)(next + v) = load(from + i + v);
            }
        for (; i < count; i += width, next += group)
            for (long v = 0; v < least(width, count - i); v += LANES)
                *(floats *)(next + v) = load_before(from + i + v, end);
    }
}

OUTLINE void pack_a(float *to, const in_t *from, const in_t *end, long line, long rows, long depth,
                    long pitch) {
    if (!A_BY_ROW) return pack_groups(to, from, end, line, rows, depth, ROWS, ROWS * pitch);
    for (long i = 0; i < rows; i++, from += line, to += pitch)
        for (long l = 0; l < depth; l += LANES) {
            __builtin_prefetch(from + 2 * line + l, 0, 2);
            *(floats *)(to + l) = load_before(from + l, end);
        }
}

OUTLINE void pack_b(float *to, const in_t *from, const in_t *end, long line, long columns, long depth,
                    long pitch) {
    if (B_BY_ROW) return pack_groups(to, from, end, line, columns, depth, COLUMNS, COLUMNS * pitch);
    for (long j = 0; j < columns; j += LANES)
        for (long l = 0; l < depth; l += LANES) {
            float *corner = to + j / COLUMNS * COLUMNS * pitch + l * COLUMNS + j % COLUMNS;
            const in_t *at = from + j * line + l;
            floats square[LANES];
            if (end - at >= (LANES - 1) * line + LANES) {
                UNROLLED for (int i = 0; i < LANES; i++, at += line) {
                    __builtin_prefetch(at + LANES * line, 0, 2);
                    square[i] = load(at);
                }
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) *(floats *)(corner + i * COLUMNS) = square[i];
            } else {
                for (long i = 0; i < least(LANES, columns - j); i++, at += line) {
                    const floats column = load_before(at, end);
                    for (int lane = 0; lane < LANES; lane++) corner[lane * COLUMNS + i] = column[lane];
                }
            }
        }
}

// Clang unrolls only a loop whose count it knows before inlining.
#define EACH_ROW UNROLLED for (int i = 0; i < ROWS; i++) if (i < rows)
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++) if (v < vectors)

typedef struct {
    floats sums[ROWS][VECTORS];
    const float *a[(ROWS + BUNCH - 1) / BUNCH];
    const b_t *b;
    long a_bytes, b_line;
} registers_t;

INLINE const float *moved(const float *at, long bytes) { return (const float *)((const char *)at + bytes); }

INLINE void add_outer_product(registers_t *r, const int rows, const int vectors, const int l) {
    floats b[VECTORS];
    EACH_VECTOR {
        if (LOOKAHEAD && v * LANES % LINE == 0) __builtin_prefetch(r->b + LOOKAHEAD * COLUMNS + v * LANES);
        b[v] = LOAD_B(r->b + v * LANES);
    }
    OPAQUE(r->a_bytes);
    EACH_ROW {
        const float *at = A_BY_ROW ? moved(r->a[i / BUNCH], i % BUNCH * r->a_bytes) + l : r->a[0] + i;
        const floats a = *at - (floats){0};
        EACH_VECTOR r->sums[i][v] = multiply_add(a, b[v], r->sums[i][v]);
    }
    r->b += B_IN_PLACE ? r->b_line : COLUMNS;
    if (B_IN_PLACE) OPAQUE(r->b);
    if (!A_BY_ROW) r->a[0] = moved(r->a[0], r->a_bytes);
}

INLINE void add_outer_products(registers_t *r, const int rows, const int vectors, const int count) {
    UNROLLED for (int l = 0; l < STRIDE; l++) if (l < count) add_outer_product(r, rows, vectors, l);
    EACH_ROW {
        if (!A_BY_ROW || i % BUNCH) continue;
        r->a[i / BUNCH] += count;
        OPAQUE(r->a[i / BUNCH]);
    }
}

// The part of a micro-tile that begins at one of its rows and one of its columns.
INLINE void multiply_part(micro_t *micro, long row, long column, const int rows, const int vectors) {
    registers_t r;
    r.a_bytes = micro->a_line * sizeof(float), r.b_line = micro->b_line;
    r.b = (const b_t *)micro->b + column;
    EACH_ROW {
        if (i % BUNCH == 0) r.a[i / BUNCH] = moved(micro->a, (row + i) * (A_BY_ROW ? r.a_bytes : 4));
        EACH_VECTOR r.sums[i][v] = (floats){0};
    }

    long left = micro->depth;
    if (vectors == VECTORS) {
        ahead_t ahead = micro->ahead;
        ROLLED for (; left >= STRIDE; left -= STRIDE) {
            fetch_ahead(&ahead);
            add_outer_products(&r, rows, vectors, STRIDE);
        }
        micro->ahead = ahead;
    }
    ROLLED for (; left; left--) add_outer_products(&r, rows, vectors, 1);

    const float *earlier = micro->sums + row * COLUMNS + column;
    if (micro->resumes) {
        EACH_ROW EACH_VECTOR r.sums[i][v] += *(const floats *)(earlier + i * COLUMNS + v * LANES);
    }
    const long to_line = micro->to_line;
    float *to = micro->to + row * to_line + column;
    EACH_ROW EACH_VECTOR *(floats *)(to + i * to_line + v * LANES) = r.sums[i][v];
}

OUTLINE void multiply_whole(micro_t *micro) { multiply_part(micro, 0, 0, ROWS, VECTORS); }

// An edge is cut into parts whose sides are whole, 4, 2 or 1, which keeps the kernels few.
INLINE long multiply_rows(micro_t *micro, long row, long column, const int vectors) {
    const long left = micro->rows - row;
    if (vectors < VECTORS && left == ROWS) return multiply_part(micro, row, column, ROWS, vectors), ROWS;
    if (ROWS > 4 && left >= 4) return multiply_part(micro, row, column, 4, vectors), 4;
    if (ROWS > 2 && left >= 2) return multiply_part(micro, row, column, 2, vectors), 2;
    return multiply_part(micro, row, column, 1, vectors), 1;
}

OUTLINE void multiply_edge(micro_t *micro) {
    for (long done = 0, left = parts(micro->columns, LANES); left;) {
        const long vectors = left == VECTORS ? VECTORS : left >= 2 ? 2 : 1;
        for (long row = 0; row < micro->rows;)
            row += vectors == VECTORS            ? multiply_rows(micro, row, done, VECTORS)
                   : VECTORS > 2 && vectors == 2 ? multiply_rows(micro, row, done, 2)
                                                 : multiply_rows(micro, row, done, 1);
        done += vectors * LANES, left -= vectors;
    }
}

INLINE void multiply(micro_t *micro) {
    if (micro->rows == ROWS && micro->columns > COLUMNS - LANES) multiply_whole(micro);
    else multiply_edge(micro);
}
