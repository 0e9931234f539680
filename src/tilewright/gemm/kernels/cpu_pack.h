// Packing for the micro-kernel of outer products.
//
// A packed block of B is a run of panels, each depth x COLUMNS cells by rows. A packed block of A keeps A's
// layout, since a broadcast can come from anywhere: it is whole rows, or a run of strips, each ROWS x depth
// by columns. Padding holds anything, because its lanes and rows are never stored. But where k ends within
// a cell, the rest of A's is zeros.

// So many lines are taken together, to go through a matrix in about the order of its memory.
INLINE long lines_at_once(const operand_t of, long lines, const int unit) {
    return !of.piece ? unit : of.pieces_first ? lines : rounded_up(least(of.group, 16), unit);
}

// Blocks give the processor short runs, so those that are packed next are fetched for it.
INLINE void fetch_next(const operand_t of, matrix_t x, long line, long along, long unblocked_lines) {
    __builtin_prefetch(input_at(of, x, line + (of.piece ? 16 : unblocked_lines), along), 0, 2);
}

// Groups of `width` cells from `depth` lines, each group's lines one after another. Where the width is
// no whole number of vectors, a store spills onto what is stored next, or onto a spare line.
INLINE void pack_groups(cell_t *to, const operand_t of, const matrix_t x, long first_line, long first,
                        long count, long depth, const int width, long group) {
    const long batch = lines_at_once(of, depth, DEPTH), line = x.stride;
    for (long top = 0; top < depth; top += batch) {
        long i = 0;
        cell_t *next = to + top / DEPTH * width;
        if (!of.piece && top + DEPTH <= depth) {
            const in_t *from = input_at(of, x, first_line + top, first);
            const long safe = least(count, input_end(x) - from - (DEPTH - 1) * line - LANES);
            for (; i + width <= safe; i += width, next += group)
                UNROLLED for (int v = 0; v < width; v += LANES) {
                    UNROLLED for (int d = 0; d < DEPTH; d++)
                        if (v % LINE == 0) __builtin_prefetch(from + (4 * DEPTH + d) * line + i + v, 0, 2);
                    *(cells *)(next + v) = flipped_if(of.flips, load_across(from + i + v, line, of.type));
                }
        }
        for (; i < count; i += width, next += group)
            for (long l = top; l < least(top + batch, depth); l += DEPTH)
                for (long v = 0; v < least(width, count - i); v += LANES) {
                    if (of.piece) fetch_next(of, x, first_line + l, first + i + v, 0);
                    *(cells *)(next + (l - top) / DEPTH * width + v) =
                        read_across(of, x, first_line + l, first + i + v, least(width, LANES));
                }
    }
}

INLINE void pack_rows(cell_t *to, const matrix_t a, long first_row, long first, long rows, long depth,
                      long pitch) {
    const long batch = lines_at_once(OF_A, rows, 1);
    for (long top = 0; top < rows; top += batch)
        for (long l = 0; l < depth; l += RUN)
            for (long i = top; i < (A_PIECE ? least(top + batch, rows) : top + 1); i++) {
                fetch_next(OF_A, a, first_row + i, first + l, 2);
                *(cells *)(to + i * pitch + l / DEPTH) = read_along(OF_A, a, first_row + i, first + l);
            }
    for (long i = 0; depth % DEPTH && i < rows; i++)
        __builtin_memset((char *)(to + i * pitch) + depth * SHARE, 0, sizeof *to);
}

INLINE void store_transposed(cell_t *corner, cells square[LANES]) {
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) *(cells *)(corner + i * COLUMNS) = square[i];
}

INLINE void pack_columns(cell_t *to, const matrix_t b, long first_column, long first, long columns,
                         long depth, long pitch) {
    for (long j = 0; j < columns; j += LANES)
        for (long l = 0; l < depth; l += RUN) {
            cell_t *corner = to + j / COLUMNS * COLUMNS * pitch + l / DEPTH * COLUMNS + j % COLUMNS;
#if WEIGHT_BITS
            cells weights[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                const unsigned long column = least(first_column + j + i, b.lines - 1), along = first + l;
                weights[i] = weights_at(weight_block(b, column, along), column % BLOCK_COLUMNS, along % BLOCK_K);
            }
            store_transposed(corner, weights);
            continue;
#endif
            const in_t *at = input_at(OF_B, b, first_column + j, first + l);
            if (!B_PIECE && input_end(b) - at >= (LANES - 1) * b.stride + RUN) {
                cells square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++, at += b.stride) {
                    __builtin_prefetch(at + LANES * b.stride, 0, 2);
                    square[i] = flipped_if(FLIPPED, load_along(at, B_TYPE));
                }
                store_transposed(corner, square);
            } else {
                cells square[LANES];
                ROLLED for (int i = 0; i < LANES; i++) {
                    const long column = first_column + least(j + i, columns - 1);
                    if (B_PIECE) fetch_next(OF_B, b, column, first + l, 0);
                    square[i] = read_along(OF_B, b, column, first + l);
                }
                store_transposed(corner, square);
            }
        }
}

OUTLINE void pack_a(const plan_t *p, const tile_t *tile, long block, cell_t *to) {
    const long l = block * p->tile_k, depth = depth_of(p, tile, block);
    if (A_BY_ROW) pack_rows(to, tile->of->a, tile->i, l, tile->rows, depth, p->a_pitch);
    else pack_groups(to, OF_A, tile->of->a, l, tile->i, tile->rows, depth, ROWS, ROWS * p->a_pitch);
}

OUTLINE void pack_b(const plan_t *p, const tile_t *tile, long block, cell_t *to) {
    const long l = block * p->tile_k, depth = depth_of(p, tile, block), pitch = p->b_pitch;
    if (B_BY_ROW) pack_groups(to, OF_B, tile->of->b, l, tile->j, tile->columns, depth, COLUMNS, COLUMNS * pitch);
    else pack_columns(to, tile->of->b, tile->j, l, tile->columns, depth, pitch);
}

// A phase of its own, which packs every block of an operand for all the members.
static void repack(void *argument, int member) {
    const job_t *job = argument;
    const plan_t *p = job->plan;
    const long of_a = p->a_source == REPACKED ? job->whole.window.tile_rows * p->blocks : 0;
    const long of_b = p->b_source == REPACKED ? job->whole.window.tile_columns * p->blocks : 0;
    for (long i = of_a * member / job->members; i < of_a * (member + 1) / job->members; i++) {
        const tile_t tile = tile_at(&job->whole, i / p->blocks, 0);
        pack_a(p, &tile, i % p->blocks, job->a_blocks + i * p->a_cells);
    }
    for (long i = of_b * member / job->members; i < of_b * (member + 1) / job->members; i++) {
        const tile_t tile = tile_at(&job->whole, 0, i / p->blocks);
        pack_b(p, &tile, i % p->blocks, job->b_blocks + i * p->b_cells);
    }
}
