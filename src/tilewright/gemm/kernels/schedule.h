// The GPU's tile scheduler: which tile of which product a job is.
//
// Jobs are counted through the groups in order, and within a group in the swizzle's order. A job covers JOB_M x JOB_N
// of Z. A block asks for its jobs in rising order, so it walks the groups once, and nothing is prepared for it.
// With a GRAIN, a group's jobs share its columns of Z evenly in multiples of that, and so may be narrower.
// With WHOLE_WARPS every thread of a warp asks at once, and they look at 32 groups at a time.
// With TILE_GRID all jobs run at once, and their order does not matter. The grid's three axes are then the rows,
// the columns and, if SPLITS_K, the parts of k, which spares each block some divisions before its first load.

#include "swizzle.h"

typedef struct {
    matrix_t x, y;
    GLOBAL output_t *z;
    // The tile's corner; and where its group ends, past which it stores nothing.
    int row, column, row_end, column_end;
    // It has `steps` L1 tiles along k from `first` on. With none, its sums are zeros.
    int first, steps;
    int group, found;
} job_t;

typedef struct {
    GLOBAL const void *x, *y;
    GLOBAL void *z;
    GLOBAL const void *table;
    int wide, count, width, k, groups, band, direction, splits;
    // The group that the walk has come to, its first row of A, and the jobs before it.
    int group, start, before;
    // The kernel ahead may yet write the ends, so no copy of them may stay in a cache that it does not reach.
    int unsettled;
} schedule_t;

#define SCHEDULE {X, Y, Z, table, (codes & 15) == INT64, count, width, k, SCHEDULER == LISTED ? count : groups, band, direction, splits}

INLINE GLOBAL const entry_t *entry_at(const schedule_t *own, int group) {
    return (GLOBAL const entry_t *)own->table + group;
}

// The rows that the last end leaves are one more group.
INLINE int groups_of(const schedule_t *own) { return own->groups + (SCHEDULER == SLICED); }

INLINE int end_of(const schedule_t *own, int group) {
    if (SCHEDULER != SLICED || group >= own->groups) return own->count;
#define END(type) (own->unsettled ? ((GLOBAL const volatile type *)own->table)[group] : ((GLOBAL const type *)own->table)[group])
    if (!own->wide) return min((int)END(int), own->count);
    const ulong end = END(ulong);
    return end >> 63 ? 0 : end < own->count ? (int)end : own->count;
}

INLINE int jobs_of(const schedule_t *own, int group, uint rows) {
    if (GROUPED && group >= groups_of(own)) return 0;
    const uint m = SCHEDULER == LISTED ? entry_at(own, group)->m : rows;
    const uint n = SCHEDULER == LISTED ? entry_at(own, group)->n : own->width;
    return PARTS(SWAP ? n : m, JOB_M) * PARTS(SWAP ? m : n, JOB_N);
}

#if WHOLE_WARPS
INLINE void skip_groups(schedule_t *own, int index) {
    const int lane = THREAD_ID % 32;
    for (int passed = 32; passed == 32 && own->group < groups_of(own); own->group += passed) {
        int end = max(own->start, end_of(own, own->group + lane));
        if (SCHEDULER == SLICED) UNROLLED for (int gap = 1; gap < 32; gap *= 2) end = max(end, __shfl_up_sync(~0u, end, gap));
        const int below = __shfl_up_sync(~0u, end, 1);
        const int jobs = jobs_of(own, own->group + lane, end - (lane ? below : own->start));
        int through = jobs;
        UNROLLED for (int gap = 1; gap < 32; gap *= 2) {
            const int earlier = __shfl_up_sync(~0u, through, gap);
            if (lane >= gap) through += earlier;
        }
        const bool behind = own->before + through <= index;
        passed = __popc(__ballot_sync(~0u, behind));
        own->before += __reduce_add_sync(~0u, behind ? jobs : 0);
        own->start = __reduce_max_sync(~0u, behind ? end : own->start);
    }
}
#endif

// Comes to the group that holds the job, and returns the row of A at which it ends.
INLINE int walk(schedule_t *own, int index) {
    if (SCHEDULER == BATCHED) {
        const int jobs = jobs_of(own, 0, own->count);
        own->group = min(index / jobs, own->groups), own->before = own->group * jobs;
        return own->count;
    }
#if WHOLE_WARPS
    skip_groups(own, index);
#endif
    for (; own->group < groups_of(own); own->group++) {
        const int end = max(own->start, end_of(own, own->group)), jobs = jobs_of(own, own->group, end - own->start);
        if (index < own->before + jobs) return end;
        own->before += jobs, own->start = end;
    }
    return 0;
}

typedef struct { int first, count; } span_t;

INLINE span_t share_of(int whole, int part, int parts) {
    const int each = whole / parts, spare = whole - each * parts;
    const span_t span = {part * each + min(part, spare), each + (part < spare)};
    return span;
}

// A split of k may be cut further, and `cut` of `cuts` says which piece. A job that is not `found` has no steps,
// and stores nothing.
INLINE job_t job_at(schedule_t *own, int index, int cut, int cuts) {
    int m = own->count, n = own->width, k = own->k, start = 0, end = m, exists = 1;
    GLOBAL const char *x = (GLOBAL const char *)own->x, *y = (GLOBAL const char *)own->y;
    GLOBAL char *z = (GLOBAL char *)own->z;
    if (GROUPED) {
        end = walk(own, index), start = SCHEDULER == SLICED ? own->start : 0;
        exists = own->group < groups_of(own), index -= own->before;
    }
    if (SCHEDULER == LISTED && exists) {
        GLOBAL const entry_t *entry = entry_at(own, own->group);
        x += entry->offsets[SWAP], y += entry->offsets[!SWAP], z += entry->offsets[2];
        end = m = entry->m, n = entry->n, k = entry->k;
    }
    job_t job = {{(GLOBAL const input_t *)x, SWAP ? n : m, k, LAYOUT(X)},
                 {(GLOBAL const input_t *)y, SWAP ? m : n, k, LAYOUT(Y)}};
    // The rows of no group have no matrix, and must not point past the last.
    const int matrix = min(own->group, own->groups - 1);
    if (SCHEDULER == BATCHED || (SCHEDULER == SLICED && SWAP)) job.x.at += matrix * (SWAP ? stride_of_b(job.x) : elements_of(job.x));
    if (SCHEDULER == BATCHED || (SCHEDULER == SLICED && !SWAP)) job.y.at += matrix * (SWAP ? elements_of(job.y) : stride_of_b(job.y));

    const uint height = exists ? end - start : 1;
    const int rows = PARTS(SWAP ? (uint)n : height, JOB_M), columns = PARTS(SWAP ? height : (uint)n, JOB_N);
#if TILE_GRID
    const int splits = SPLITS_K ? own->splits : 1, split = SPLITS_K ? blockIdx.z : 0;
    job.row = index, job.column = blockIdx.y, exists = job.row < rows && job.column < columns;
#else
    const int splits = GROUPED ? 1 : own->splits, split = GROUPED ? 0 : index / (rows * columns);
    swizzled(exists ? index - split * rows * columns : 0, rows, columns, own->band, own->direction, &job.row, &job.column);
#endif
    job.group = own->group, job.found = exists && split < splits;
    job.z = (GLOBAL output_t *)z + (ulong)(SCHEDULER == BATCHED ? matrix : split) * m * (n / PAIR);
    job.row = job.row * JOB_M + (SWAP ? 0 : start), job.row_end = !job.found ? 0 : SWAP ? n : end;
    job.column_end = SWAP ? end : n;
#if GRAIN
    const span_t grains = share_of(PARTS(SWAP ? height : (uint)n, GRAIN), job.column, columns);
    job.column = grains.first * GRAIN + (SWAP ? start : 0);
    job.column_end = min(job.column_end, job.column + grains.count * GRAIN);
#else
    job.column = job.column * JOB_N + (SWAP ? start : 0);
#endif

    const int steps = job.found && (SCHEDULER != SLICED || own->group < own->groups) ? PARTS((uint)k, TILE_K) : 0;
    const span_t own_steps = share_of(steps, split * cuts + cut, splits * cuts);
    job.first = own_steps.first, job.steps = own_steps.count;
    return job;
}

// As its results lie in C, where a gated pair is one element.
INLINE job_t stored_as(job_t job) {
    if (SWAP) job.row /= PAIR, job.row_end /= PAIR, job.x.size /= PAIR;
    else job.column /= PAIR, job.column_end /= PAIR, job.y.size /= PAIR;
    return job;
}

INLINE int next_job(schedule_t *own, int *index, job_t *job) {
    if (!GROUPED) return 0;
    *job = job_at(own, *index += BLOCK_COUNT, 0, 1);
    return job->found;
}

// PoCL must not meet a barrier under a branch, even a constant one.
#if GROUPED
#define BETWEEN_JOBS() BARRIER()
#else
#define BETWEEN_JOBS()
#endif

// The body of a kernel with a block for each job, or in a grouped product for every so-many-th.
#define RUN_JOBS(compute, stages)                                \
    schedule_t schedule = SCHEDULE;                              \
    const epilogue_t epilogue = EPILOGUE_ARGUMENTS;              \
    int index = BLOCK_ID;                                        \
    if (GROUPED) AWAIT_PREVIOUS();                               \
    job_t job = job_at(&schedule, index, 0, 1);                  \
    AWAIT_PREVIOUS();                                            \
    do {                                                         \
        compute(job, epilogue, stages);                          \
        BETWEEN_JOBS();                                          \
    } while (next_job(&schedule, &index, &job))
