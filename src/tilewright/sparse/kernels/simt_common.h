// What the SIMT kernels share: their arguments, and the rows too long for their main part.
//
// The first `piece_count` blocks each sum one piece of a long row; the others are the main part's.
// A row of several pieces leaves partial sums in scratch. On CUDA the block that arrives last adds
// them. OpenCL promises no order between blocks, so there a second launch does. Either way they
// are added in a fixed order, and a result is the same on every run.
//
// BLOCK: threads a block. UNROLL: loads in flight a thread. PIECES: whether there are long rows.

#include "simt.h"
#include "format.h"

#define ARGUMENTS(tile_t, row_t)                                                                        \
    GLOBAL const char *RESTRICT stream, GLOBAL const tile_t *RESTRICT tiles,                            \
        GLOBAL const row_t *RESTRICT row_data, GLOBAL const run_t *RESTRICT pieces, GLOBAL real *partials, \
        GLOBAL uint *arrivals, int tile_count, int piece_count, GLOBAL const real *RESTRICT x,          \
        GLOBAL real *RESTRICT y, real alpha, real beta

#define MAIN_BLOCK (BLOCK_ID - (PIECES ? piece_count : 0))

// Opens a kernel: declares `exchange`, and gives the piece blocks their work.
#define SUM_PIECES_OR_GO_ON()                                                                     \
    SHARED real exchange[EXCHANGE_SLOTS(BLOCK)], warp_sums[BLOCK / 32];                           \
    if (PIECES && BLOCK_ID < piece_count) {                                                       \
        sum_piece(stream, pieces, partials, arrivals, x, y, alpha, beta, exchange, warp_sums);    \
        return;                                                                                   \
    }

// With beta = 0, y is not read: it may hold NaNs.
INLINE void store(GLOBAL real *y, int row, real sum, real alpha, real beta) {
    y[row] = beta == 0 ? alpha * sum : alpha * sum + beta * y[row];
}

// A run's entries first, first + stride, ... below `end`, `count` at most, times their x.
// All loads are issued before any is used; a place past `end` gives 0.
#define DEFINE_PRODUCTS(name, column_t)                                                             \
    INLINE void name(real *products, int count, GLOBAL const char *tile, int entries, int first,    \
                     int stride, int end, GLOBAL const real *x) {                                   \
        GLOBAL const real *values = (GLOBAL const real *)tile + first;                              \
        GLOBAL const column_t *columns = (GLOBAL const column_t *)(tile + VALUE_BYTES(entries)) + first; \
        PIN(values); PIN(columns); PIN(x);                                                          \
        uint at[16];                                                                                \
        _Pragma("unroll") for (int u = 0; u < count; u++)                                           \
            at[u] = first + u * stride < end ? LOAD_ONCE(columns + u * stride) : 0;                 \
        _Pragma("unroll") for (int u = 0; u < count; u++)                                           \
            products[u] = first + u * stride < end ? LOAD_ONCE(values + u * stride) : 0;            \
        ISSUE_LOADS();                                                                              \
        real gathered[16];                                                                          \
        _Pragma("unroll") for (int u = 0; u < count; u++)                                           \
            gathered[u] = first + u * stride < end ? LOAD(x + at[u]) : 0;                           \
        _Pragma("unroll") for (int u = 0; u < count; u++) products[u] *= gathered[u];               \
    }
DEFINE_PRODUCTS(short_products, ushort)
DEFINE_PRODUCTS(wide_products, uint)

INLINE void run_products(real *products, int count, GLOBAL const char *stream, run_t run, int first, int stride,
                         int end, GLOBAL const real *x) {
    GLOBAL const char *tile = TILE_START(stream, run);
    if (run.base == WIDE) wide_products(products, count, tile, run.entries, first, stride, end, x);
    else short_products(products, count, tile, run.entries, first, stride, end, x + run.base);
}

// The sum of a run's entries first, first + stride, ... below `end`, times their x.
INLINE real run_sum(int unroll, GLOBAL const char *stream, run_t run, int first, int stride, int end,
                    GLOBAL const real *x) {
    real sum = 0;
#pragma unroll 1
    for (; first < end; first += unroll * stride) {
        real products[16];
        run_products(products, unroll, stream, run, first, stride, end, x);
#pragma unroll
        for (int u = 0; u < unroll; u++) sum += products[u];
    }
    return sum;
}

INLINE void sum_piece(GLOBAL const char *stream, GLOBAL const run_t *pieces, GLOBAL real *partials,
                      GLOBAL uint *arrivals, GLOBAL const real *x, GLOBAL real *y, real alpha, real beta,
                      LOCAL real *exchange, LOCAL real *warp_sums) {
    const run_t piece = LOAD(pieces + BLOCK_ID);
    real sum = lane_sum(run_sum(4, stream, piece, THREAD_ID, BLOCK, piece.entries, x), 32, exchange);
    if (THREAD_ID % 32 == 0) warp_sums[THREAD_ID / 32] = sum;
    BARRIER();
    sum = lane_sum(THREAD_ID < BLOCK / 32 ? warp_sums[THREAD_ID] : 0, BLOCK / 32, exchange);
    if (THREAD_ID == 0) {
        if (piece.pieces == 1) store(y, piece.first_row, sum, alpha, beta);
        else partials[BLOCK_ID] = sum;
    }
#ifdef __OPENCL_VERSION__
    // Without it PoCL takes thread 0's branch above for every thread, as this path joins the main one.
    BARRIER();
#else
    if (piece.pieces == 1 || THREAD_ID >= 32) return;
    // The count wraps to zero at the last arrival, ready for the next call.
    uint arrived = 0;
    if (THREAD_ID == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(arrived)
                     : "l"(__cvta_generic_to_global(arrivals + piece.first_piece)), "r"(piece.pieces - 1)
                     : "memory");
    __syncwarp();
    if (__shfl_sync(~0u, arrived, 0) != piece.pieces - 1) return;
    sum = 0;
#pragma unroll 4
    for (int p = THREAD_ID; p < piece.pieces; p += 32) sum += __ldcg(partials + piece.first_piece + p);
    sum = lane_sum(sum, 32, exchange);
    if (THREAD_ID == 0) store(y, piece.first_row, sum, alpha, beta);
#endif
}

#ifdef __OPENCL_VERSION__
// A block for each row of several pieces; `firsts` lists their first pieces.
KERNEL(32) finish(GLOBAL const run_t *pieces, GLOBAL const int *firsts, GLOBAL const real *partials,
                  GLOBAL const real *x, GLOBAL real *y, real alpha, real beta) {
    SHARED real exchange[32];
    const run_t piece = pieces[firsts[BLOCK_ID]];
    real sum = 0;
    for (int p = THREAD_ID; p < piece.pieces; p += 32) sum += partials[piece.first_piece + p];
    sum = lane_sum(sum, 32, exchange);
    if (THREAD_ID == 0) store(y, piece.first_row, sum, alpha, beta);
}
#endif
