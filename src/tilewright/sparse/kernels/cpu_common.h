// What the CPU kernels share: the entry point, the threads, and rows too long for the main part.
//
// The work is cut into threads x chunks shares of equal cost; share s is the pieces from
// shares[2s] and the tiles from shares[2s + 1], up to those of the next share. A thread works through
// its own shares, which stay in its cache from call to call, and with chunks > 1 it then takes
// those that others have not reached. Partial sums of long rows are added last, in a fixed order.
//
// The including file defines sum_tiles.

#include <stddef.h>

#include "team.h"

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

typedef struct __attribute__((aligned(64))) { int next; } queue_t;

typedef struct {
    job_t job;
    const run_t *pieces;
    real *partials;
    const int *shares;
    queue_t *queues;
    int threads, chunks;
} team_job_t;

static __attribute__((noinline)) void sum_share(const team_job_t *team, int index) {
    const job_t *job = &team->job;
    const run_t *pieces = team->pieces;
    const int *share = team->shares + 2 * index;
    real *partials = team->partials;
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

static void sum_shares(void *argument, int me) {
    const team_job_t *team = argument;
    if (team->chunks == 1) return sum_share(team, me);
    for (int turn = 0; turn < team->threads; turn++) {
        const int owner = (me + turn) % team->threads;
        int *next = &team->queues[owner].next, chunk;
        while (__atomic_load_n(next, __ATOMIC_RELAXED) < team->chunks &&
               (chunk = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < team->chunks)
            sum_share(team, owner * team->chunks + chunk);
    }
}

void spmv(const char *stream, const void *tiles, const void *row_data, const run_t *pieces, real *partials,
          const int *indptr, const int *shares, int piece_count, int threads, int chunks, const real *x, real *y,
          real alpha, real beta) {
    const job_t job = {stream, tiles, row_data, indptr, x, y, alpha, beta};
    queue_t queues[threads];
    for (int t = 0; chunks > 1 && t < threads; t++) queues[t].next = 0;
    run_team(threads, sum_shares, &(team_job_t){job, pieces, partials, shares, queues, threads, chunks});
    // Rows of several pieces come first in the table.
    for (int p = 0; p < piece_count && pieces[p].pieces > 1; p += pieces[p].pieces) {
        real sum = 0;
        for (int i = 0; i < pieces[p].pieces; i++) sum += partials[p + i];
        store(job, pieces[p].first_row, sum);
    }
}
