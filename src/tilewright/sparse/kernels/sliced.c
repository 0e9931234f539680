// Sliced ELL on the CPU.
//
// A tile is a slice WIDTH lanes wide, summed in WIDTH / VECTOR vectors. Padding has the value 0
// and the slice's first column, so the inner loop needs no mask. If x is infinite or NaN there,
// padding makes a NaN; so a slice with any NaN is summed again, row by row, without its padding.
//
// MOVE: the type of `row_data`, the moves. SORTED: whether there are any.

#include "cpu_common.h"

#define VECTORS (WIDTH / VECTOR)
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++)

INLINE long row_at(job_t job, long place) { return place + (SORTED ? ((const MOVE *)job.row_data)[place] : 0); }

static __attribute__((noinline, cold)) void sum_exactly(const job_t *job, const slice_t *slice) {
    const real *values = (const real *)TILE_START(job->stream, *slice);
    const char *columns = (const char *)values + VALUE_BYTES(slice->depth * WIDTH);
    const int wide = slice->base == WIDE, lanes = 1 << slice->log_lanes;
    const real *x = job->x + (wide ? 0 : slice->base);
    for (int i = 0; i < slice->rows; i++) {
        const long row = row_at(*job, slice->first + i);
        real sum = 0;
        for (int j = 0; j < job->indptr[row + 1] - job->indptr[row]; j++) {
            const int at = j / lanes * WIDTH + i * lanes + j % lanes;
            sum += values[at] * x[column_at(columns, at, wide)];
        }
        store(*job, row, sum);
    }
}

INLINE void sum_steps(vector *sums, const real *values, long entries, const real *x, int wide) {
    const char *columns = (const char *)values + VALUE_BYTES(entries);
    for (long at = 0; at < entries; at += WIDTH) {
        prefetch(values, at, WIDTH, wide);
        EACH_VECTOR sums[v] += *(const vector *)(values + at + v * VECTOR) * gather(x, columns, at + v * VECTOR, wide);
    }
}

static void sum_tiles(job_t job, int first, int end) {
    const job_t cold_job = job;
    for (const slice_t *slice = (const slice_t *)job.tiles + first; first < end; first++, slice++) {
        const real *values = (const real *)TILE_START(job.stream, *slice);
        const long place = slice->first;
        vector sums[VECTORS];
        EACH_VECTOR sums[v] = (vector){0};
        if (slice->base == WIDE) sum_steps(sums, values, slice->depth * WIDTH, job.x, 1);
        else sum_steps(sums, values, slice->depth * WIDTH, job.x + slice->base, 0);

        vector all = sums[0];
        EACH_VECTOR if (v) all += sums[v];
        if (__builtin_expect(__builtin_isnan(vector_sum(all)), 0)) {
            sum_exactly(&cold_job, slice);
        } else if (slice->rows == WIDTH && !SORTED) {
            vector *y = (vector *)(job.y + place);
            if (job.beta == 0) EACH_VECTOR y[v] = job.alpha * sums[v];
            else EACH_VECTOR y[v] = job.alpha * sums[v] + job.beta * y[v];
        } else if (slice->rows == WIDTH && job.beta == 0) {
            EACH_VECTOR {
                const vector scaled = job.alpha * sums[v];
                UNROLLED for (int i = 0; i < VECTOR; i++) job.y[row_at(job, place + v * VECTOR + i)] = scaled[i];
            }
        } else {
            real lanes[WIDTH];
            EACH_VECTOR *(vector *)(lanes + v * VECTOR) = sums[v];
            for (int i = 0; i < slice->rows; i++) {
                real sum = 0;
                for (int lane = i << slice->log_lanes; lane < (i + 1) << slice->log_lanes; lane++) sum += lanes[lane];
                store(job, row_at(job, place + i), sum);
            }
        }
    }
}
