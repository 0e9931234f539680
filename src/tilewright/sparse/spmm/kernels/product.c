// y = alpha A x + beta y for blocks of vectors, on the CPU. See `cpu_rows.h`.
//
// A segment's sums stay in STACK vector registers. All units are done for one tile before the next tile, and then the
// next of the batch. INDIRECT: whether an entry's value is at `sources[entry]`.

#include "cpu_rows.h"

#define TILE (STACK * VECTOR)
// Few sums leave the multipliers waiting, so then entries take turns among several sets.
#define SETS (STACK <= 2 ? 2 : 1)

typedef struct {
    const unit_t *units;
    const segment_t *segments;
    const int *columns, *sources;
    int unit_count, rows, x_rows, k, values_apart, batch;
    const value_t *values;
    const element_t *x;
    element_t *y;
    real alpha, beta;
    long next;
} job_t;

INLINE real value_at(const value_t *values, const int *sources, size_t entry) {
    const value_t value = values[INDIRECT ? (size_t)sources[entry] : entry];
#if IS_HALF(VALUE_TYPE)
    const halves codes = {value};
    return widened(codes, VALUE_TYPE)[0];
#else
    return value;
#endif
}

// Leaves out the first `skipped` lanes, which another vector has written.
INLINE void store_vector(element_t *to, cells numbers, int skipped) {
#if IS_HALF(TYPE)
    const halves elements = rounded(numbers);
    if (VECTOR == LANES && skipped <= 0) *(halves *)to = elements;
#else
    const cells elements = numbers;
    if (VECTOR == LANES && skipped <= 0) *(cells *)to = elements;
#endif
    else if (skipped < VECTOR) {
        const union { __typeof__(elements) whole; element_t at[LANES]; } spilled = {elements};
        for (int i = skipped < 0 ? 0 : skipped; i < VECTOR; i++) to[i] = spilled.at[i];
    }
}

// `last` is where the tile's last vector starts, and the tile before has written its first `overlap` columns.
INLINE void run_segment(const job_t job, segment_t segment, const int *columns, int last, int overlap) {
#define OFFSET(s) ((s) == STACK - 1 ? last : (s) * VECTOR)
#define ADD_ENTRY(set, e)                                                                            \
    do {                                                                                             \
        const real value = value_at(job.values, job.sources, (size_t)segment.first_entry + (e));     \
        const element_t *row = job.x + columns[e] * pitch;                                           \
        if (PREFETCH) prefetch(job.x + columns[(e) + PREFETCH] * pitch, TILE);                       \
        EACH(s, STACK) sums[set][s] += value * load_vector(row + OFFSET(s));                         \
    } while (0)
    const size_t pitch = PITCH(job.batch, job.k);
    element_t *to = job.y + segment.row * pitch;
    cells sums[SETS][STACK];
    EACH(set, SETS) EACH(s, STACK) sums[set][s] = (cells){0};
    int e = 0;
    for (; e + SETS <= segment.length; e += SETS) EACH(set, SETS) ADD_ENTRY(set, e + set);
    if (SETS > 1 && e < segment.length) ADD_ENTRY(0, e);
    const real beta = segment.continues ? 1 : job.beta;
    if (SETS > 1) EACH(s, STACK) sums[0][s] += sums[SETS - 1][s];
    EACH(s, STACK) sums[0][s] *= job.alpha;
    // Another thread may be writing the columns of the overlap, whose sums are dropped.
    if (beta != 0) EACH(s, STACK) sums[0][s] += beta * load_vector(to + OFFSET(s));
    EACH(s, STACK) store_vector(to + OFFSET(s), sums[0][s], overlap ? overlap - s * VECTOR : s * VECTOR - OFFSET(s));
}

INLINE job_t of_member(job_t job, size_t member) {
    job.values += member * job.values_apart;
    job.x += BLOCK_START(member, job.x_rows, job.k), job.y += BLOCK_START(member, job.rows, job.k);
    return job;
}

INLINE void run_unit(const job_t job, unit_t unit, int last, int overlap) {
    const int *columns = job.columns + unit.first_column;
    for (int index = unit.first_segment; index < unit.first_segment + unit.segments; index++) {
        const segment_t segment = job.segments[index];
        for (int member = 0; member < TOGETHER(job.batch); member++)
            run_segment(of_member(job, member), segment, columns, last, overlap);
        columns += segment.length;
    }
}

static void run_member(void *argument, int me) {
    job_t *shared = argument;
    const int k = shared->k, tiles = (k + TILE - 1) / TILE;
    for (long turn; (turn = next_turn(&shared->next)) < (long)shared->unit_count * tiles * APART(shared->batch);) {
        const size_t pass = turn / shared->unit_count;
        job_t job = of_member(*shared, pass / tiles);
        const int wanted = pass % tiles * TILE, start = tiles > 1 ? MIN(wanted, k - TILE) : 0;
        job.x += start, job.y += start;
        const unit_t unit = job.units[turn % job.unit_count];
        if (k >= TILE && start == wanted) run_unit(job, unit, TILE - VECTOR, 0);
        else run_unit(job, unit, MIN(k, TILE) - VECTOR, wanted - start);
    }
}

// k is more than STACK - 1 vectors.
void product(const unit_t *units, const segment_t *segments, const int *columns, const int *sources, int unit_count,
             int rows, int x_rows, int k, int values_apart, int batch, int threads, const value_t *values,
             const element_t *x, element_t *y, real alpha, real beta) {
    job_t job = {units, segments, columns, sources, unit_count, rows, x_rows, k, values_apart, batch, values, x, y, alpha, beta, 0};
    run_team(threads, run_member, &job);
}
