// One of `elements.h` on the CPU. Each thread takes an equal range.

#include "cpu.h"
#include "elements.h"

typedef struct {
    arguments_t arguments;
    int size, threads;
} job_t;

static void run_share(void *argument, int me) {
    const job_t job = *(const job_t *)argument;
    const size_t end = share_start(job.size, me + 1, job.threads);
    _Pragma("omp simd") for (size_t i = share_start(job.size, me, job.threads); i < end; i++)
        ELEMENT(job.arguments, i, job.size);
}

void elementwise(int threads, int size, PARAMETERS) { run_team(threads, run_share, &(job_t){ARGUMENTS, size, threads}); }
