// Sliced ELL, for CUDA and OpenCL.
//
// A warp takes one slice, 32 lanes wide. In each step a thread loads its STACK values and STACK
// columns, each as one word. The slice says how many neighbouring lanes share a row, and they add
// their sums at the end. Padding has a column of all ones, and x is not read for it, so an
// infinity or NaN in x reaches only the rows that use it.
//
// MOVE: the type of `row_data`, the moves. SORTED: whether there are any.

#include "simt_common.h"

#define PACKED(type) struct __attribute__((aligned(sizeof(type) * STACK))) { type at[STACK]; }
typedef PACKED(real) values_t;
typedef PACKED(ushort) short_columns_t;
typedef PACKED(uint) wide_columns_t;

#define DEFINE_SLICE_SUMS(name, columns_t, padding)                                                   \
    INLINE void name(real *sums, GLOBAL const char *tile, int depth, GLOBAL const real *x) {          \
        GLOBAL const values_t *values = (GLOBAL const values_t *)tile + THREAD_ID % 32;               \
        GLOBAL const columns_t *columns =                                                             \
            (GLOBAL const columns_t *)((GLOBAL const values_t *)tile + depth * 32) + THREAD_ID % 32;  \
        PIN(values); PIN(columns); PIN(x);                                                            \
        _Pragma("unroll 1") for (; depth > 0; depth -= UNROLL) {                                      \
            columns_t c[UNROLL];                                                                      \
            values_t v[UNROLL], gathered[UNROLL];                                                     \
            EACH_SLOT c[u].at[r] = padding, v[u].at[r] = 0;                                           \
            EACH_STEP if (u < depth) c[u] = LOAD_ONCE(columns + u * 32), v[u] = LOAD_ONCE(values + u * 32); \
            ISSUE_LOADS();                                                                            \
            EACH_SLOT gathered[u].at[r] = c[u].at[r] != padding ? LOAD(x + c[u].at[r]) : 0;           \
            EACH_SLOT sums[r] += v[u].at[r] * gathered[u].at[r];                                      \
            values += UNROLL * 32, columns += UNROLL * 32;                                            \
        }                                                                                             \
    }
#define EACH_STEP _Pragma("unroll") for (int u = 0; u < UNROLL; u++)
#define EACH_ROW _Pragma("unroll") for (int r = 0; r < STACK; r++)
#define EACH_SLOT EACH_STEP EACH_ROW
DEFINE_SLICE_SUMS(short_sums, short_columns_t, 0xffffu)
DEFINE_SLICE_SUMS(wide_sums, wide_columns_t, 0xffffffffu)

KERNEL(BLOCK) spmv(ARGUMENTS(slice_t, MOVE)) {
    SUM_PIECES_OR_GO_ON()
    const int index = MAIN_BLOCK * (BLOCK / 32) + THREAD_ID / 32;
    // A warp past the end does no work, but stays for OpenCL's barriers.
    slice_t slice = {0};
    if (index < tile_count) slice = LOAD(tiles + index);
    const int lanes = 1 << slice.log_lanes;

    int places[STACK], moves[STACK];
    real sums[STACK];
    EACH_ROW {
        const int n = r * 32 + THREAD_ID % 32, i = n >> slice.log_lanes;
        const bool stores = i < slice.rows && (n & (lanes - 1)) == 0;
        places[r] = stores ? slice.first + i : -1;
        // Not used until the end, so nothing waits for it.
        moves[r] = SORTED && stores ? LOAD_ONCE(row_data + places[r]) : 0;
        sums[r] = 0;
    }
    if (slice.base == WIDE) wide_sums(sums, TILE_START(stream, slice), slice.depth, x);
    else short_sums(sums, TILE_START(stream, slice), slice.depth, x + slice.base);
    EACH_ROW sums[r] = lane_sum(sums[r], lanes, exchange);
    EACH_ROW if (places[r] >= 0) store(y, places[r] + moves[r], sums[r], alpha, beta);
}
