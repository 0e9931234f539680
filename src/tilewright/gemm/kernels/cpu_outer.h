// The micro-kernel of outer products.
//
// For each cell along k it loads VECTORS vectors from a row of B, and multiplies them by ROWS broadcast
// cells of A.

// STRIDE is the cells of one turn of the loop, and TURN its k. BUNCH rows of A share a pointer, for want of
// registers.
enum { COLUMNS = VECTORS * LANES, SLOT = ROWS * COLUMNS, STRIDE = 4, TURN = STRIDE * DEPTH, BUNCH = 3 };

// Bytes in place are aligned to nothing. A_DEPTH is the k that one of these holds.
typedef cell_t a_t __attribute__((aligned(1), may_alias));
enum { A_DEPTH = DEPTH };
#if B_IN_PLACE
typedef in_t b_t;
#define LOAD_B(r, v)                                                                                         \
    flipped_if(FLIPPED, load_across(r->b + (B_PIECE ? r->b_apart[v] : v * LANES), r->b_line, B_TYPE))
#else
typedef cell_t b_t;
#define LOAD_B(r, v) (*(const cells *)(r->b + v * LANES))
#endif

// Clang unrolls only a loop whose count it knows before inlining.
#define EACH_ROW UNROLLED for (int i = 0; i < ROWS; i++) if (i < rows)
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++) if (v < vectors)

typedef struct {
    cells sums[ROWS][VECTORS];
    const a_t *a[(ROWS + BUNCH - 1) / BUNCH];
    const b_t *b;
    long a_bytes, b_line, b_apart[VECTORS];
} registers_t;

INLINE const a_t *moved(const a_t *at, long bytes) { return (const a_t *)((const char *)at + bytes); }

INLINE void add_outer_product(registers_t *r, const int rows, const int vectors, const int l) {
    cells b[VECTORS];
    EACH_VECTOR {
        if (LOOKAHEAD && v * LANES % LINE == 0) __builtin_prefetch(r->b + LOOKAHEAD * COLUMNS + v * LANES);
        b[v] = LOAD_B(r, v);
    }
    OPAQUE(r->a_bytes);
    EACH_ROW {
        const a_t *at = A_BY_ROW ? moved(r->a[i / BUNCH], i % BUNCH * r->a_bytes) + l : r->a[0] + i;
        const cells a = *at - (cells){0};
        EACH_VECTOR r->sums[i][v] = multiply_add(a, b[v], r->sums[i][v]);
    }
    r->b += B_IN_PLACE ? DEPTH * r->b_line : COLUMNS;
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
    r.a_bytes = micro->a_line * sizeof(a_t), r.b_line = B_IN_PLACE && B_PIECE ? B_PIECE : micro->b_line;
    r.b = (const b_t *)micro->b + (B_IN_PLACE && B_PIECE ? 0 : column);
    EACH_VECTOR r.b_apart[v] = micro->b_apart[column / LANES + v];
    EACH_ROW {
        if (i % BUNCH == 0) r.a[i / BUNCH] = moved(micro->a, (row + i) * (A_BY_ROW ? r.a_bytes : 4));
        EACH_VECTOR r.sums[i][v] = (FLIPPED ? micro->offsets[row + i] : 0) - (cells){0};
    }

    long left = parts(micro->depth, DEPTH);
    if (vectors == VECTORS) {
        ahead_t ahead = micro->ahead;
        ROLLED for (; left >= STRIDE; left -= STRIDE) {
            fetch_ahead(&ahead);
            add_outer_products(&r, rows, vectors, STRIDE);
        }
        micro->ahead = ahead;
    }
    ROLLED for (; left; left--) add_outer_products(&r, rows, vectors, 1);

    const cell_t *earlier = micro->sums + row * COLUMNS + column;
    if (micro->resumes) {
        EACH_ROW EACH_VECTOR r.sums[i][v] += *(const cells *)(earlier + i * COLUMNS + v * LANES);
    }
    const long to_line = micro->to_line;
    cell_t *to = micro->to + row * to_line + column;
    EACH_ROW EACH_VECTOR *(cells *)(to + i * to_line + v * LANES) = r.sums[i][v];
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
