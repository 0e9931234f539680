// New values for a packed matrix on the CPU: each thread takes an equal share of the map. See `scatter.h`.

#include <stddef.h>

#include "team.h"

#define INLINE static inline __attribute__((always_inline))
#define GLOBAL

#include "scatter.h"

#define UNIT_REALS (UNIT / REAL_BYTES)
#define EACH_NUMBER _Pragma("GCC unroll 8") for (int i = 0; i < UNIT_NUMBERS; i++)
// The values are read in an order that the processor cannot foresee. If they are too many for its caches, those of a
// later unit are asked for early.
#define CACHED_UNITS ((12 << 20) / UNIT)
#define AHEAD 64

typedef REAL unit_t __attribute__((vector_size(UNIT), aligned(REAL_BYTES), may_alias));

typedef struct {
    REAL *stream;
    const int *units, *sources;
    const REAL *values;
    size_t count, threads;
} job_t;

static void scatter_share(void *argument, int me) {
    const job_t job = *(const job_t *)argument;
    const size_t prefetching_end = job.count > CACHED_UNITS ? job.count - AHEAD : 0;
    for (size_t unit = job.count * me / job.threads; unit < job.count * (me + 1) / job.threads; unit++) {
        const int *sources = job.sources + unit * UNIT_NUMBERS;
        if (unit < prefetching_end) {
            __builtin_prefetch(job.stream + (size_t)job.units[unit + AHEAD] * UNIT_REALS, 1);
            EACH_NUMBER __builtin_prefetch(job.values + (long)sources[AHEAD * UNIT_NUMBERS + i] * (1 + COMPLEX));
        }
        REAL *to = job.stream + (size_t)job.units[unit] * UNIT_REALS;
        int any = 0;
        EACH_NUMBER any |= sources[i];
        if (any < 0) {
            EACH_NUMBER put_number(to, i, job.values, sources[i]);
            continue;
        }
        // With no padding, it is one store.
        unit_t gathered;
        EACH_NUMBER for (int part = 0; part <= COMPLEX; part++)
            gathered[i * (1 + COMPLEX) + part] = job.values[(size_t)(unsigned)sources[i] * (1 + COMPLEX) + part];
        *(unit_t *)to = gathered + 0;
    }
}

void scatter(REAL *stream, const int *units, const int *sources, int count, int threads, const REAL *values) {
    run_team(threads, scatter_share, &(job_t){stream, units, sources, values, count, threads});
}
