// New values for a packed matrix on the CPU: each thread takes an equal share of the map. See `scatter.h`.

#include <stddef.h>

#include "team.h"

#define INLINE static inline __attribute__((always_inline))
#define GLOBAL

#include "scatter.h"

typedef struct {
    REAL *stream;
    const int *units, *sources;
    const REAL *values;
    size_t count, threads;
} job_t;

static void scatter_share(void *argument, int me) {
    const job_t job = *(const job_t *)argument;
    for (size_t unit = job.count * me / job.threads; unit < job.count * (me + 1) / job.threads; unit++) {
        const int *sources = job.sources + unit * UNIT_NUMBERS;
        const size_t first = (size_t)job.units[unit] * UNIT_NUMBERS;
        _Pragma("GCC unroll 8") for (int i = 0; i < UNIT_NUMBERS; i++)
            put_number(job.stream, first + i, job.values, sources[i]);
    }
}

void scatter(REAL *stream, const int *units, const int *sources, int count, int threads, const REAL *values) {
    run_team(threads, scatter_share, &(job_t){stream, units, sources, values, count, threads});
}
