// What one call's threads share, and what each keeps to itself.

// The rows and the columns of sums that make one element of C.
enum { ROW_PAIR = SWAP ? PAIR : 1, COLUMN_PAIR = SWAP ? 1 : PAIR };
enum { IN_PLACE, PACKED, REPACKED };
enum { FETCH_NOTHING, FETCH_A, FETCH_B };

typedef struct {
    long m, n, k, groups;
    // A call's tiles may be smaller than these. Both depths are multiples of DEPTH.
    long tile_m, tile_n, tile_k, step, band, direction;
    long tile_rows, tile_columns, blocks;
    long members, split, prefetch;
    long a_source, b_source;
    // The cells along k that a packed strip and a packed panel have room for.
    long a_pitch, b_pitch;
    // In a block of A, a block of B and a tile's sums; from slot to slot, 0 if a tile has one step; and in
    // the offsets of a tile's rows.
    long a_cells, b_cells, sums_cells, slot_cells, offset_cells;
} plan_t;

// The m x n of C from row i and column j, and how it is cut into tiles.
typedef struct {
    long i, j, m, n, k;
    long tile_m, tile_n, tile_rows, tile_columns;
} window_t;

typedef struct {
    window_t window;
    matrix_t a, b, c;
    long group;
} product_t;

// A group that has an output. Its tasks come before `end`, and after those of the entry before it.
typedef struct {
    window_t window;
    long group, end;
} entry_t;

// How many of a run of tasks have been taken, alone in the pair of lines that a processor fetches together.
typedef struct {
    long taken, unused[15];
} run_t;

typedef struct {
    const plan_t *plan;
    run_t *runs;
    entry_t *entries;
    cell_t *a_blocks, *b_blocks, *sums, *offsets;
    const void *table, *extras[EXTRAS + 1];
    int codes;
    long members, tasks;
    product_t whole;
} job_t;

// A member, and the blocks that it packed last, which its next tile may share.
typedef struct {
    long number, a_held, b_held;
} member_t;

typedef struct {
    const product_t *of;
    long row, column;
    long i, j, rows, columns;
} tile_t;

INLINE tile_t tile_at(const product_t *product, long row, long column) {
    const window_t *w = &product->window;
    const long i = row * w->tile_m, j = column * w->tile_n;
    const long rows = least(w->tile_m, w->m - i), columns = least(w->tile_n, w->n - j);
    return (tile_t){product, row, column, w->i + i, w->j + j, rows, columns};
}

INLINE tile_t nth_tile(const plan_t *p, const product_t *product, long index) {
    const long rows = product->window.tile_rows, columns = product->window.tile_columns;
    // No one has seen a list's sizes beforehand, and a swizzle counts in 32 bits.
    if (SCHEDULER == LISTED && rows * columns > __INT_MAX__)
        return tile_at(product, index / columns, index % columns);
    int row, column;
    swizzled(index, rows, columns, p->band, p->direction, &row, &column);
    return tile_at(product, row, column);
}

INLINE long depth_of(const plan_t *p, const tile_t *tile, long block) {
    return least(p->tile_k, tile->of->window.k - block * p->tile_k);
}

// One step of one micro-tile. Its products, plus `sums` if it resumes, go to `to`.
typedef struct {
    const void *a, *b;
    long a_line, b_line;
    long rows, columns, depth;
    ahead_t ahead;
    long resumes;
    cell_t *sums, *to;
    long to_line;
    // What each row's sums start from, if B is flipped.
    cell_t *offsets;
    // From `b` to each of its vectors, if it is read in place from blocks.
    long b_apart[VECTORS];
    // Quantized weights that are read in place, and where the step starts in them.
    const matrix_t *weights;
    long j, l;
} micro_t;
