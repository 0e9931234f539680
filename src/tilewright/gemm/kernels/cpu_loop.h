// The main loop: one tile, over all of k or one part of it.

// Where a block lies: the elements from line to line, and from one strip or panel to the next.
typedef struct {
    const void *at;
    long line, group;
} block_t;

INLINE block_t a_block(const job_t *job, member_t *member, const tile_t *tile, long block, long blocks) {
    const plan_t *p = job->plan;
#if !DOT
    if (p->a_source != IN_PLACE) {
        const long index = tile->row * blocks + block;
        cell_t *at = job->a_blocks + (p->a_source == PACKED ? member->number : index) * p->a_cells;
        if (p->a_source == PACKED && member->a_held != index) pack_a(p, tile, block, at);
        member->a_held = index;
        return (block_t){at, A_BY_ROW ? p->a_pitch : ROWS, ROWS * p->a_pitch};
    }
#endif
    const matrix_t a = tile->of->a;
    const long l = block * p->tile_k, line = a.stride / A_DEPTH;
    return A_BY_ROW ? (block_t){input_at(OF_A, a, tile->i, l), line, ROWS * line}
                    : (block_t){input_at(OF_A, a, l, tile->i), line, ROWS};
}

INLINE block_t b_block(const job_t *job, member_t *member, const tile_t *tile, long block, long blocks) {
    const plan_t *p = job->plan;
#if B_IN_PLACE
    const matrix_t b = tile->of->b;
    const long l = block * p->tile_k;
    return B_BY_ROW ? (block_t){input_at(OF_B, b, l, tile->j), b.stride, COLUMNS}
                    : (block_t){input_at(OF_B, b, tile->j, l), b.stride, COLUMNS * b.stride};
#else
    const long index = tile->column * blocks + block;
    cell_t *at = job->b_blocks + (p->b_source == PACKED ? member->number : index) * p->b_cells;
    if (p->b_source == PACKED && member->b_held != index) pack_b(p, tile, block, at);
    member->b_held = index;
    return (block_t){at, COLUMNS, COLUMNS * p->b_pitch};
#endif
}

// One step over k, for every micro-tile of a tile. It begins at `first` in the blocks, and `l` in k.
typedef struct {
    block_t a, b;
    long first, l, depth;
    int resumes, finishes;
} step_t;

// A panel of B in place whose last vector would reach past the matrix is read from a copy.
INLINE void keep_inside_b(const job_t *job, const member_t *member, const in_t *end, micro_t *micro) {
    const in_t *from = micro->b;
    const long lines = rounded_up(micro->depth, DEPTH);
    if (end - from >= (lines - 1) * micro->b_line + rounded_up(micro->columns, LANES)) return;
    in_t *copy = (in_t *)(job->b_blocks + member->number * job->plan->b_cells);
    for (long l = 0; l < micro->depth; l++, from += micro->b_line)
        if (end - from >= COLUMNS) __builtin_memcpy(copy + l * COLUMNS, from, COLUMNS * sizeof(in_t));
        else __builtin_memcpy(copy + l * COLUMNS, from, micro->columns * sizeof(in_t));
    micro->b = copy, micro->b_line = COLUMNS;
}

INLINE void find_panel(const job_t *job, const member_t *member, const tile_t *tile, const step_t *step,
                       long panel, micro_t *micro) {
    micro->columns = least(COLUMNS, tile->columns - panel * COLUMNS);
    if (B_IN_PLACE && WEIGHT_BITS) {
        micro->weights = &tile->of->b, micro->j = tile->j + panel * COLUMNS, micro->l = step->l;
        return;
    }
    if (B_IN_PLACE && B_PIECE) {
        micro->b = input_at(OF_B, tile->of->b, step->l, 0);
        for (int v = 0; v < VECTORS; v++)
            micro->b_apart[v] = place(OF_B, tile->of->b, 0, tile->j + panel * COLUMNS + v * LANES);
        return;
    }
    const long lines = B_IN_PLACE ? step->first : step->first / DEPTH;
    micro->b = (const b_t *)step->b.at + panel * step->b.group + lines * (DOT ? 1 : step->b.line);
    micro->b_line = step->b.line;
    if (B_IN_PLACE && !DOT && (micro->columns % LANES || step->depth % DEPTH))
        keep_inside_b(job, member, input_end(tile->of->b), micro);
}

INLINE const a_t *strip_at(const step_t *step, long strip) {
    const block_t a = step->a;
    return (const a_t *)a.at + strip * a.group + step->first / A_DEPTH * (A_BY_ROW ? 1 : a.line);
}

// The slot and the patch of C that a micro-tile will need when it ends.
INLINE void fetch_sums(const tile_t *tile, const step_t *step, const micro_t *micro, long i, long j) {
    for (int x = 0; micro->resumes && x < SLOT; x += LINE) __builtin_prefetch(micro->sums + x, 0, 2);
    if (DOT || !C_BY_ROW || C_PIECE || !step->finishes) return;
    for (long row = 0; row < micro->rows; row++)
        for (int x = 0; x < COLUMNS; x += LINE_BYTES / sizeof(out_t))
            __builtin_prefetch(output_at(tile->of->c, i + row, j) + x, 0, 2);
}

INLINE ahead_t next_strip(const step_t *step, long strip, long panels) {
    const long bytes = parts(step->depth, A_DEPTH) * sizeof(a_t), turns = panels * step->depth / TURN;
    return patch(strip_at(step, strip + 1), ROWS, bytes, step->a.line * sizeof(a_t), turns);
}

INLINE ahead_t next_rows_of_b(const plan_t *p, const tile_t *tile, const step_t *step, long micro_tiles) {
    const matrix_t b = tile->of->b;
    const long l = least(step->l + (B_IN_PLACE ? step->depth : p->tile_k), b.lines);
    return patch(input_at(OF_B, b, l, tile->j), least(step->depth, b.lines - l), tile->columns * sizeof(in_t),
                 b.stride * sizeof(in_t), micro_tiles * step->depth / TURN);
}

INLINE void multiply_step(const job_t *job, const member_t *member, const tile_t *tile, const step_t *step,
                          cell_t *sums) {
    const plan_t *p = job->plan;
    const long strips = parts(tile->rows, ROWS), panels = parts(tile->columns, COLUMNS);
    // The operand that streams in from memory is the outer loop, so each part of it is read at one go.
    const int by_panel = !DOT && (B_IN_PLACE || p->prefetch == FETCH_B);
    micro_t micro;
    micro.a_line = step->a.line, micro.depth = step->depth, micro.resumes = step->resumes;
    micro.ahead = p->prefetch == FETCH_B ? next_rows_of_b(p, tile, step, strips * panels) : (ahead_t){0};
    for (long outer = 0; outer < (by_panel ? panels : strips); outer++) {
        if (A_BY_ROW && p->prefetch == FETCH_A) micro.ahead = next_strip(step, outer, panels);
        for (long inner = 0; inner < (by_panel ? strips : panels); inner++) {
            const long strip = by_panel ? inner : outer, panel = by_panel ? outer : inner;
            const long i = tile->i + strip * ROWS, j = tile->j + panel * COLUMNS;
            micro.rows = least(ROWS, tile->rows - strip * ROWS);
            micro.a = strip_at(step, strip);
#if FLIPPED
            micro.offsets = job->offsets + member->number * p->offset_cells + strip * ROWS;
            if (!panel) find_offsets(&micro, input_end(tile->of->a));
#endif
            if (!by_panel || !strip) find_panel(job, member, tile, step, panel, &micro);
            micro.sums = sums + (strip * panels + panel) * p->slot_cells;
            const int direct = step->finishes && stores_itself(&micro);
            micro.to = direct ? (cell_t *)output_at(tile->of->c, i, j) : micro.sums;
            micro.to_line = direct ? tile->of->c.stride : COLUMNS;
            if (p->prefetch == FETCH_A) fetch_sums(tile, step, &micro, i, j);
            multiply(&micro);
            if (step->finishes && !direct) store(job, tile->of, micro.sums, i, j, micro.rows, micro.columns);
        }
    }
}

// A step over a B in place goes only as far as its lines are evenly spaced.
INLINE long even_lines(long l) {
    return B_IN_PLACE && B_PIECE && !B_PIECES_FIRST ? B_GROUP - l % B_GROUP : __LONG_MAX__;
}

// A product's tasks count the tiles of k's first part, then those of its second, and so on.
OUTLINE void multiply_task(const job_t *job, member_t *member, const product_t *product, long task) {
    const plan_t *p = job->plan;
    const long k = product->window.k, blocks = GROUPED ? parts(k, p->tile_k) : p->blocks;
    const long tiles = product->window.tile_rows * product->window.tile_columns;
    const long split = GROUPED ? 1 : p->split, part = GROUPED ? 0 : task / tiles;
    const long begin = blocks * part / split, end = blocks * (part + 1) / split;
    const tile_t tile = nth_tile(p, product, task - part * tiles);
    if (GROUPED && !k) return store_zeros(job, &tile);
    cell_t *sums = job->sums + (split > 1 ? task : member->number) * p->sums_cells;
    for (long block = begin; block < end; block++) {
        step_t step = {a_block(job, member, &tile, block, blocks), b_block(job, member, &tile, block, blocks)};
        for (const long depth = depth_of(p, &tile, block); step.first < depth; step.first += step.depth) {
            step.l = block * p->tile_k + step.first;
            step.depth = least(least(p->step, depth - step.first), even_lines(step.l));
            step.resumes = block > begin || step.first;
            step.finishes = split == 1 && step.l + step.depth == k;
            multiply_step(job, member, &tile, &step, sums);
        }
    }
}
