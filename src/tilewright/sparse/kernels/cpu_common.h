// What the CPU kernels share: the entry point, the threads, and rows too long for the main part.
//
// The work is cut into threads x chunks shares of equal cost; share s is the pieces from
// shares[2s] and the tiles from shares[2s + 1], up to those of the next share. A thread works through
// its own shares, which stay in its cache from call to call, and with chunks > 1 it then takes
// those that others have not reached. Partial sums of long rows are added last, in a fixed order.
//
// The including file defines sum_tiles.

#include <omp.h>
#include <stddef.h>

typedef REAL real;

#include "format.h"
#include "cpu_vectors.h"

typedef struct {
    const char *stream;
    const void *tiles, *row_data;
    const int *indptr;
    const real *x;
    real *y;
    real alpha, beta;
} job_t;

static void sum_tiles(job_t job, int first, int end);

// With beta = 0, y is not read: it may hold NaNs.
INLINE void store(job_t job, long row, real sum) {
    job.y[row] = job.beta == 0 ? job.alpha * sum : job.alpha * sum + job.beta * job.y[row];
}

static __attribute__((noinline)) void sum_share(const job_t *job, const run_t *pieces, real *partials,
                                                const int *share) {
    for (int p = share[0]; p < share[2]; p++) {
        const run_t piece = pieces[p];
        const char *start = TILE_START(job->stream, piece), *columns = start + VALUE_BYTES(piece.entries);
        partials[p] = piece.base == WIDE
                          ? dot(4, (const real *)start, columns, 0, piece.entries, job->x, 1)
                          : dot(4, (const real *)start, columns, 0, piece.entries, job->x + piece.base, 0);
        if (piece.pieces == 1) store(*job, piece.first_row, partials[p]);
    }
    sum_tiles(*job, share[1], share[3]);
}

void spmv(const char *stream, const void *tiles, const void *row_data, const run_t *pieces, real *partials,
          const int *indptr, const int *shares, int piece_count, int threads, int chunks, const real *x, real *y,
          real alpha, real beta) {
    const job_t job = {stream, tiles, row_data, indptr, x, y, alpha, beta};
    if (threads == 1) {
        for (int s = 0; s < chunks; s++) sum_share(&job, pieces, partials, shares + 2 * s);
    } else if (chunks == 1) {
        // OpenMP may grant fewer threads than asked.
#pragma omp parallel num_threads(threads) firstprivate(job)
        for (int s = omp_get_thread_num(); s < threads; s += omp_get_num_threads())
            sum_share(&job, pieces, partials, shares + 2 * s);
    } else {
        struct { int next; } __attribute__((aligned(64))) queues[threads];
        for (int t = 0; t < threads; t++) queues[t].next = 0;
#pragma omp parallel num_threads(threads) firstprivate(job)
        for (int turn = 0, me = omp_get_thread_num(); turn < threads; turn++) {
            const int owner = (me + turn) % threads;
            int *next = &queues[owner].next, chunk;
            while (__atomic_load_n(next, __ATOMIC_RELAXED) < chunks &&
                   (chunk = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < chunks)
                sum_share(&job, pieces, partials, shares + 2 * (owner * chunks + chunk));
        }
    }
    // Rows of several pieces come first in the table.
    for (int p = 0; p < piece_count && pieces[p].pieces > 1; p += pieces[p].pieces) {
        real sum = 0;
        for (int i = 0; i < pieces[p].pieces; i++) sum += partials[p + i];
        store(job, pieces[p].first_row, sum);
    }
}
