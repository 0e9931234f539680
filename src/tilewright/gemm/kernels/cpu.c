// C = A B on the CPU, summed in float32.
//
// Layout. An output tile is cut into strips of ROWS rows and panels of COLUMNS columns, and a strip and a
// panel meet in a micro-tile, whose sums fit in registers. Between steps over k they wait in a slot of
// scratch, so C is written once. A block is what a tile needs of A or B for L1's k. It is read in place,
// or packed by the thread that needs it, or repacked with all the others before any is multiplied.
//
// Who does what. A thread computes whole tiles, or one part of a tile's k where k is split. It begins
// with a run of its own, the same on every call so that its cache stays warm, and then helps the others.
// A last phase adds the parts in order. No sum depends on which thread made it.
//
// Parameters. IN and OUT are the types; A_BY_ROW, B_BY_ROW and C_BY_ROW the layouts; LANES the floats in
// a vector; ROWS x VECTORS the vectors of sums. DOT picks the micro-kernel, B_IN_PLACE says that B is not
// packed, and LOOKAHEAD how many rows ahead a packed B is brought into the first cache. With SWAP the
// caller's B is A here, and its A is B. The rest, in plan_t, needs no new binary.

#include "team.h"
#include "cpu_vector.h"
#include "cpu_ahead.h"
#include "swizzle.h"

enum { IN_PLACE, PACKED, REPACKED };
enum { FETCH_NOTHING, FETCH_A, FETCH_B };

typedef struct {
    long m, n, k;
    long tile_m, tile_n, tile_k, step, band, direction;
    long tile_rows, tile_columns, blocks;
    long members, split, prefetch;
    long a_source, b_source;
    // The k that a packed strip and a packed panel have room for.
    long a_pitch, b_pitch;
    // In a block of A, a block of B and a tile's sums; and from slot to slot, 0 if a tile has one step.
    long a_floats, b_floats, sums_floats, slot_floats;
} plan_t;

// How many of a member's run have been taken, alone in the pair of lines that a processor fetches together.
typedef struct {
    long taken, unused[15];
} run_t;

typedef struct {
    plan_t plan;
    run_t *runs;
    float *a_blocks, *b_blocks, *sums;
    const in_t *a, *b;
    out_t *c;
} job_t;

// One step of one micro-tile. Its products, plus `sums` if it resumes, go to `to`.
typedef struct {
    const void *a, *b;
    long a_line, b_line;
    long rows, columns, depth;
    ahead_t ahead;
    long resumes;
    float *sums, *to;
    long to_line;
} micro_t;

#if DOT
#include "cpu_dot.h"
#else
#include "cpu_outer.h"
#endif

// Where a block lies: the elements from line to line, and from one strip or panel to the next.
typedef struct {
    const void *at;
    long line, group;
} block_t;

typedef struct {
    long row, column;
    long i, j, rows, columns;
} tile_t;

INLINE tile_t tile_at(const plan_t *p, long row, long column) {
    const long i = row * p->tile_m, j = column * p->tile_n;
    return (tile_t){row, column, i, j, least(p->tile_m, p->m - i), least(p->tile_n, p->n - j)};
}

INLINE tile_t nth_tile(const plan_t *p, long index) {
    int row, column;
    swizzled(index, p->tile_rows, p->tile_columns, p->band, p->direction, &row, &column);
    return tile_at(p, row, column);
}

INLINE long depth_of(const plan_t *p, long block) { return least(p->tile_k, p->k - block * p->tile_k); }

INLINE block_t a_in_place(const job_t *job, const tile_t *tile, long block) {
    const long m = job->plan.m, k = job->plan.k, l = block * job->plan.tile_k;
    return A_BY_ROW ? (block_t){job->a + tile->i * k + l, k, ROWS * k}
                    : (block_t){job->a + l * m + tile->i, m, ROWS};
}

INLINE block_t b_in_place(const job_t *job, const tile_t *tile, long block) {
    const long n = job->plan.n, k = job->plan.k, l = block * job->plan.tile_k;
    return B_BY_ROW ? (block_t){job->b + l * n + tile->j, n, COLUMNS}
                    : (block_t){job->b + tile->j * k + l, k, COLUMNS * k};
}

#if !DOT
INLINE void pack_a_block(const job_t *job, const tile_t *tile, long block, float *to) {
    const plan_t *p = &job->plan;
    const block_t from = a_in_place(job, tile, block);
    pack_a(to, from.at, job->a + p->m * p->k, from.line, tile->rows, depth_of(p, block), p->a_pitch);
}

INLINE void pack_b_block(const job_t *job, const tile_t *tile, long block, float *to) {
    const plan_t *p = &job->plan;
    const block_t from = b_in_place(job, tile, block);
    pack_b(to, from.at, job->b + p->k * p->n, from.line, tile->columns, depth_of(p, block), p->b_pitch);
}

static void repack(void *argument, int member) {
    const job_t *job = argument;
    const plan_t *p = &job->plan;
    const long of_a = p->a_source == REPACKED ? p->tile_rows * p->blocks : 0;
    const long of_b = p->b_source == REPACKED ? p->tile_columns * p->blocks : 0;
    for (long i = of_a * member / p->members; i < of_a * (member + 1) / p->members; i++) {
        const tile_t tile = tile_at(p, i / p->blocks, 0);
        pack_a_block(job, &tile, i % p->blocks, job->a_blocks + i * p->a_floats);
    }
    for (long i = of_b * member / p->members; i < of_b * (member + 1) / p->members; i++) {
        const tile_t tile = tile_at(p, 0, i / p->blocks);
        pack_b_block(job, &tile, i % p->blocks, job->b_blocks + i * p->b_floats);
    }
}
#endif

// A member, and the blocks that it packed last, which its next tile may share.
typedef struct {
    long number, a_held, b_held;
} member_t;

INLINE block_t a_block(const job_t *job, member_t *member, const tile_t *tile, long block) {
#if !DOT
    const plan_t *p = &job->plan;
    if (p->a_source != IN_PLACE) {
        const long index = tile->row * p->blocks + block;
        float *at = job->a_blocks + (p->a_source == PACKED ? member->number : index) * p->a_floats;
        if (p->a_source == PACKED && member->a_held != index) pack_a_block(job, tile, block, at);
        member->a_held = index;
        return (block_t){at, A_BY_ROW ? p->a_pitch : ROWS, ROWS * p->a_pitch};
    }
#endif
    return a_in_place(job, tile, block);
}

INLINE block_t b_block(const job_t *job, member_t *member, const tile_t *tile, long block) {
#if B_IN_PLACE
    return b_in_place(job, tile, block);
#else
    const plan_t *p = &job->plan;
    const long index = tile->column * p->blocks + block;
    float *at = job->b_blocks + (p->b_source == PACKED ? member->number : index) * p->b_floats;
    if (p->b_source == PACKED && member->b_held != index) pack_b_block(job, tile, block, at);
    member->b_held = index;
    return (block_t){at, COLUMNS, COLUMNS * p->b_pitch};
#endif
}

// A panel of B in place whose last vector would reach past the matrix is read from a copy.
INLINE void keep_inside_b(const job_t *job, const member_t *member, micro_t *micro) {
    const in_t *from = micro->b, *end = job->b + job->plan.k * job->plan.n;
    if (end - from >= (micro->depth - 1) * micro->b_line + parts(micro->columns, LANES) * LANES) return;
    in_t *copy = (in_t *)(job->b_blocks + member->number * job->plan.b_floats);
    for (long l = 0; l < micro->depth; l++, from += micro->b_line)
        if (end - from >= COLUMNS) __builtin_memcpy(copy + l * COLUMNS, from, COLUMNS * sizeof(in_t));
        else __builtin_memcpy(copy + l * COLUMNS, from, micro->columns * sizeof(in_t));
    micro->b = copy, micro->b_line = COLUMNS;
}

// The final store: a slot's finished sums, rounded once, into C from row i and column j.
OUTLINE void store(const job_t *job, const float *sums, long i, long j, long rows, long columns) {
    const long down = C_BY_ROW ? job->plan.n : 1, across = C_BY_ROW ? 1 : job->plan.m;
    for (long row = 0; row < rows; row++)
        for (long column = 0; column < columns; column += LANES) {
            const outputs values = narrowed(*(const floats *)(sums + row * COLUMNS + column));
            out_t *to = job->c + (i + row) * down + (j + column) * across;
            const long count = least(LANES, columns - column);
            if (C_BY_ROW && count == LANES) *(outputs *)to = values;
            else for (long lane = 0; lane < count; lane++) to[lane * across] = values[lane];
        }
}

// Whether `store` would only copy whole vectors, which the micro-kernel can do from its registers.
INLINE int stores_itself(const micro_t *micro) {
    return !DOT && OUT == FP32 && C_BY_ROW && micro->columns % LANES == 0;
}

// The slot and the patch of C that a micro-kernel will need when it ends.
INLINE void fetch_sums(const micro_t *micro) {
    for (int i = 0; micro->resumes && i < SLOT; i += LINE) __builtin_prefetch(micro->sums + i, 0, 2);
    for (long i = 0; micro->to != micro->sums && i < micro->rows; i++)
        for (int j = 0; j < COLUMNS; j += LINE) __builtin_prefetch(micro->to + i * micro->to_line + j, 0, 2);
}

// One step over k, for every micro-tile of a tile. It begins at `first` in the blocks, and `l` in k.
typedef struct {
    block_t a, b;
    long first, l, depth;
    int resumes, finishes;
} step_t;

INLINE ahead_t next_strip(const step_t *step, long strip, long panels) {
    const a_t *at = (const a_t *)step->a.at + (strip + 1) * step->a.group + step->first;
    const long turns = panels * step->depth / STRIDE;
    return patch(at, ROWS, step->depth * sizeof *at, step->a.line * sizeof *at, turns);
}

INLINE ahead_t next_rows_of_b(const job_t *job, const tile_t *tile, const step_t *step, long micro_tiles) {
    const plan_t *p = &job->plan;
    const long l = least(step->l + (B_IN_PLACE ? step->depth : p->tile_k), p->k);
    return patch(job->b + l * p->n + tile->j, least(step->depth, p->k - l), tile->columns * sizeof(in_t),
                 p->n * sizeof(in_t), micro_tiles * step->depth / STRIDE);
}

INLINE void multiply_step(const job_t *job, const member_t *member, const tile_t *tile, const step_t *step,
                          float *sums) {
    const plan_t *p = &job->plan;
    const block_t a = step->a, b = step->b;
    const long strips = parts(tile->rows, ROWS), panels = parts(tile->columns, COLUMNS);
    // The operand that streams in from memory is the outer loop, so each part of it is read at one go.
    const int by_panel = !DOT && (B_IN_PLACE || p->prefetch == FETCH_B);
    micro_t micro = {.a_line = a.line, .depth = step->depth, .resumes = step->resumes};
    if (p->prefetch == FETCH_B) micro.ahead = next_rows_of_b(job, tile, step, strips * panels);
    for (long outer = 0; outer < (by_panel ? panels : strips); outer++) {
        if (A_BY_ROW && p->prefetch == FETCH_A) micro.ahead = next_strip(step, outer, panels);
        for (long inner = 0; inner < (by_panel ? strips : panels); inner++) {
            const long strip = by_panel ? inner : outer, panel = by_panel ? outer : inner;
            const long i = tile->i + strip * ROWS, j = tile->j + panel * COLUMNS;
            micro.rows = least(ROWS, tile->rows - strip * ROWS);
            micro.a = (const a_t *)a.at + strip * a.group + step->first * (A_BY_ROW ? 1 : a.line);
            if (!by_panel || !strip) {
                micro.columns = least(COLUMNS, tile->columns - panel * COLUMNS);
                micro.b = (const b_t *)b.at + panel * b.group + step->first * (DOT ? 1 : b.line);
                micro.b_line = b.line;
                if (B_IN_PLACE && !DOT && micro.columns % LANES) keep_inside_b(job, member, &micro);
            }
            micro.sums = sums + (strip * panels + panel) * p->slot_floats;
            const int direct = step->finishes && stores_itself(&micro);
            micro.to = direct ? (float *)job->c + i * p->n + j : micro.sums;
            micro.to_line = direct ? p->n : COLUMNS;
            if (p->prefetch == FETCH_A) fetch_sums(&micro);
            multiply(&micro);
            if (step->finishes && !direct) store(job, micro.sums, i, j, micro.rows, micro.columns);
        }
    }
}

// The main loop. Tasks count the tiles of k's first part, then those of its second, and so on.
OUTLINE void multiply_task(const job_t *job, member_t *member, long task) {
    const plan_t *p = &job->plan;
    const long tiles = p->tile_rows * p->tile_columns, part = task / tiles;
    const long begin = p->blocks * part / p->split, end = p->blocks * (part + 1) / p->split;
    const tile_t tile = nth_tile(p, task % tiles);
    float *sums = job->sums + (p->split > 1 ? task : member->number) * p->sums_floats;
    for (long block = begin; block < end; block++) {
        step_t step = {a_block(job, member, &tile, block), b_block(job, member, &tile, block)};
        for (const long depth = depth_of(p, block); step.first < depth; step.first += p->step) {
            step.l = block * p->tile_k + step.first, step.depth = least(p->step, depth - step.first);
            step.resumes = block > begin || step.first;
            step.finishes = p->split == 1 && step.l + step.depth == p->k;
            multiply_step(job, member, &tile, &step, sums);
        }
    }
}

// The tile scheduler.
static void take_tasks(void *argument, int number) {
    const job_t *job = argument;
    const long members = job->plan.members;
    const long tasks = job->plan.tile_rows * job->plan.tile_columns * job->plan.split;
    member_t member = {number, -1, -1};
    if (tasks == members) return multiply_task(job, &member, number);
    for (long turn = 0; turn < members; turn++) {
        const long owner = (number + turn) % members;
        const long begin = tasks * owner / members, end = tasks * (owner + 1) / members;
        long *taken = &job->runs[owner].taken;
        // Looking first leaves a finished run's line shared.
        for (long task; begin + __atomic_load_n(taken, __ATOMIC_RELAXED) < end;)
            if ((task = begin + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end)
                multiply_task(job, &member, task);
    }
}

// Each member adds and stores its share of all the micro-tiles.
static void add_parts(void *argument, int member) {
    const job_t *job = argument;
    const plan_t *p = &job->plan;
    const long tiles = p->tile_rows * p->tile_columns;
    const long slots = parts(p->tile_m, ROWS) * parts(p->tile_n, COLUMNS);
    for (long x = tiles * slots * member / p->members; x < tiles * slots * (member + 1) / p->members; x++) {
        const tile_t tile = nth_tile(p, x / slots);
        const long slot = x % slots, panels = parts(tile.columns, COLUMNS);
        const long i = slot / panels * ROWS, j = slot % panels * COLUMNS;
        if (i >= tile.rows) continue;
        const float *part = job->sums + x / slots * p->sums_floats + slot * SLOT;
        floats total[SLOT / LANES + 1] = {0};
        for (long count = 0; count < p->split; count++, part += tiles * p->sums_floats)
            for (int v = 0; v < SLOT / LANES; v++) total[v] += ((const floats *)part)[v];
        store(job, (const float *)total, tile.i + i, tile.j + j, least(ROWS, tile.rows - i),
              least(COLUMNS, tile.columns - j));
    }
}

void gemm(const plan_t *plan, run_t *runs, float *a_blocks, float *b_blocks, float *sums, const in_t *a,
          const in_t *b, out_t *c) {
    job_t job = {*plan, runs, a_blocks, b_blocks, sums, SWAP ? b : a, SWAP ? a : b, c};
    const int members = plan->members;
#if !DOT
    if (plan->a_source == REPACKED || plan->b_source == REPACKED) run_team(members, repack, &job);
#endif
    for (int i = 0; i < members; i++) runs[i].taken = 0;
    if (members > 1) run_team(members, take_tasks, &job);
    else take_tasks(&job, 0);
    if (plan->split > 1) run_team(members, add_parts, &job);
}
