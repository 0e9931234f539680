// out[entry] = u[row] . v[column] for each entry, on the CPU. See `cpu_rows.h`.
//
// Four entries at a time share the loads of u, and the shuffles that add up their lanes.

#include "cpu_rows.h"

#define AT_ONCE 4

typedef struct {
    const unit_t *units;
    const segment_t *segments;
    const int *columns;
    int unit_count, rows, v_rows, entries, k, batch;
    const element_t *u, *v;
    value_t *out;
    long next;
} job_t;

typedef __typeof__((cells){0} < (cells){0}) mask_t;

#define SAME(x, lane) (lane)
#define ACROSS(width, lane) ((lane) ^ (width))

// The first four lanes are the sums of the four vectors' lanes.
INLINE cells add_lanes(cells sums[AT_ONCE]) {
    TRADE(sums[0], sums[2], 2);
    TRADE(sums[1], sums[3], 2);
    sums[0] += sums[2], sums[1] += sums[3];
    TRADE(sums[0], sums[1], 1);
    cells total = sums[0] + sums[1];
    if (LANES > 8) total += __builtin_shufflevector(total, total, EACH_LANE(ACROSS, 8 % LANES));
    if (LANES > 4) total += __builtin_shufflevector(total, total, EACH_LANE(ACROSS, 4 % LANES));
    return total;
}

INLINE void run_segment(const job_t job, segment_t segment, const int *columns) {
    const size_t k = job.k, whole = k / VECTOR * VECTOR, pitch = PITCH(job.batch, k);
    const mask_t is_new = (cells){EACH_LANE(SAME, 0)} >= (real)(whole + VECTOR - k);
    const element_t *left = job.u + segment.row * pitch;
    for (int e = 0; e < segment.length; e += AT_ONCE) {
        const int count = MIN(AT_ONCE, segment.length - e);
        const element_t *rights[AT_ONCE];
        cells sums[AT_ONCE];
        EACH(j, AT_ONCE) rights[j] = job.v + columns[e + MIN(j, count - 1)] * pitch, sums[j] = (cells){0};
        if (PREFETCH) for (int j = 0; j < count; j++) prefetch(job.v + columns[e + j + PREFETCH] * pitch, MIN(k, 256));
        for (size_t at = 0; at < whole; at += VECTOR) {
            const cells factor = load_vector(left + at);
            EACH(j, AT_ONCE) sums[j] += factor * load_vector(rights[j] + at);
        }
        if (whole < k) EACH(j, AT_ONCE)
            sums[j] += (cells)((mask_t)(load_vector(left + k - VECTOR) * load_vector(rights[j] + k - VECTOR)) & is_new);
        const cells totals = add_lanes(sums);
#if IS_HALF(VALUE_TYPE)
        const halves results = rounded(totals);
#else
        const cells results = totals;
#endif
        EACH(j, AT_ONCE) if (j < count) job.out[(size_t)segment.first_entry + e + j] = results[j];
    }
}

INLINE job_t of_member(job_t job, size_t member) {
    job.u += BLOCK_START(member, job.rows, job.k), job.v += BLOCK_START(member, job.v_rows, job.k);
    job.out += member * job.entries;
    return job;
}

static void run_member(void *argument, int me) {
    job_t *shared = argument;
    for (long turn; (turn = next_turn(&shared->next)) < (long)shared->unit_count * APART(shared->batch);) {
        const job_t job = of_member(*shared, turn / shared->unit_count);
        const unit_t unit = job.units[turn % job.unit_count];
        const int *columns = job.columns + unit.first_column;
        for (int index = unit.first_segment; index < unit.first_segment + unit.segments; index++) {
            const segment_t segment = job.segments[index];
            for (int member = 0; member < TOGETHER(job.batch); member++) run_segment(of_member(job, member), segment, columns);
            columns += segment.length;
        }
    }
}

void sddmm(const unit_t *units, const segment_t *segments, const int *columns, int unit_count, int rows, int v_rows,
           int entries, int k, int batch, int threads, const element_t *u, const element_t *v, value_t *out) {
    run_team(threads, run_member, &(job_t){units, segments, columns, unit_count, rows, v_rows, entries, k, batch, u, v, out, 0});
}
