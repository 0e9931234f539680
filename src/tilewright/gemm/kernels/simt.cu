// Z = X Y by fused multiply-adds in float32, for CUDA and OpenCL. gpu.h has the arguments; Z lies by rows.
//
// Shared memory holds STAGES (1 or 2) stages, each an L1 tile of X and of Y as floats: TILE_K lines of TILE_M or
// TILE_N. A tile that was turned round on its way in has lines 4 floats longer, to spread the banks.
//
// A block has one job. Its threads copy X_VECTOR or Y_VECTOR (1 or 4) elements at a time; with two stages they
// fetch the next tiles into registers before the arithmetic, and put them away after. A thread owns ROWS x COLUMNS
// sums, in 4 x 4 blocks spread evenly over the tile, and goes along k in unrolled runs of STEP_K.
// WHOLE_K says that TILE_K divides k, and Z_VECTOR that 4 divides n.

#include "gpu.h"

#define DOWN (TILE_M / ROWS)
#define ACROSS (TILE_N / COLUMNS)
#define THREADS (DOWN * ACROSS)
#define X_STRIDE (TILE_M + 4 * X_ALONG_K)
#define Y_STRIDE (TILE_N + 4 * Y_ALONG_K)
#define STAGE (TILE_K * (X_STRIDE + Y_STRIDE))
#define X_ROUNDS PARTS(TILE_M * TILE_K / X_VECTOR, THREADS)
#define Y_ROUNDS PARTS(TILE_N * TILE_K / Y_VECTOR, THREADS)

#if INPUT == FP32
typedef float4 inputs_t;
#else
typedef ushort4 inputs_t;
#endif
#if OUTPUT == FP32
typedef float4 outputs_t;
#else
typedef ushort4 outputs_t;
#endif

// An input as a block sees it: `size` by k, of which its tiles have `extent` from `start` on.
typedef struct {
    GLOBAL const input_t *matrix;
    int size, k, pitch, start, extent, along_k, vector;
} side_t;

// Whether this thread copies a vector in this round, and where that is in the tile.
INLINE int place(side_t side, int round, int *outer, int *depth) {
    const uint vectors = (side.along_k ? TILE_K : side.extent) / side.vector, all = side.extent * TILE_K / side.vector;
    const uint i = round * THREADS + THREAD_ID;
    const int line = THREADS % vectors ? i / vectors : round * (THREADS / vectors) + (uint)THREAD_ID / vectors;
    const int along = (THREADS % vectors ? i : (uint)THREAD_ID) % vectors * side.vector;
    *outer = side.along_k ? line : along, *depth = side.along_k ? along : line;
    return all % THREADS == 0 || i < all;
}

// Rows and columns past the edge repeat the last, since their sums are not stored. Past k there are zeros.
INLINE void fetch(input_t *elements, side_t side, int round, int first) {
    int outer, depth;
    const int mine = place(side, round, &outer, &depth);
    outer = min(side.start + outer, side.along_k ? side.size - 1 : side.pitch - side.vector);
    GLOBAL const input_t *from = side.matrix;
    from += side.along_k ? (ulong)outer * side.pitch + depth : (ulong)depth * side.pitch + outer;
    from += side.along_k ? (ulong)first : (ulong)first * side.pitch;
    UNROLLED for (int i = 0; i < side.vector; i++) elements[i] = 0;
    if (!mine || (!WHOLE_K && first + depth >= side.k)) return;
    if (side.vector == 1) elements[0] = *from;
    else {
        const inputs_t four = *(GLOBAL const inputs_t *)from;
        elements[0] = four.x, elements[1] = four.y, elements[2] = four.z, elements[3] = four.w;
    }
}

INLINE void put(LOCAL float *tile, const input_t *elements, side_t side, int round) {
    int outer, depth;
    if (!place(side, round, &outer, &depth)) return;
    const int stride = side.extent + 4 * side.along_k;
    LOCAL float *to = tile + depth * stride + outer;
    if (side.along_k || side.vector == 1) {
        UNROLLED for (int i = 0; i < side.vector; i++) to[i * stride] = widen(elements[i]);
    } else {
        float4 four;
        four.x = widen(elements[0]), four.y = widen(elements[1]);
        four.z = widen(elements[2]), four.w = widen(elements[3]);
        *(LOCAL float4 *)to = four;
    }
}

INLINE void copy(LOCAL float *tile, side_t side, int rounds, int first) {
    _Pragma("unroll 4") for (int round = 0; round < rounds; round++) {
        input_t elements[4];
        fetch(elements, side, round, first);
        put(tile, elements, side, round);
    }
}

INLINE void read_fours(float *values, int count, LOCAL const float *from, int threads) {
    UNROLLED for (int i = 0; i < count; i += 4) {
        const float4 four = *(LOCAL const float4 *)(from + i * threads);
        values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
}

INLINE void multiply(float sums[ROWS][COLUMNS], LOCAL const float *x_line, LOCAL const float *y_line, int steps) {
    UNROLLED for (int step = 0; step < steps; step++) {
        float x[ROWS], y[COLUMNS];
        read_fours(x, ROWS, x_line + step * X_STRIDE, DOWN);
        read_fours(y, COLUMNS, y_line + step * Y_STRIDE, ACROSS);
        // To and fro, so that each operation shares an operand with the last and reads one register fewer.
        UNROLLED for (int i = 0; i < ROWS; i++)
            UNROLLED for (int next = 0; next < COLUMNS; next++) {
                const int j = i % 2 ? COLUMNS - 1 - next : next;
                sums[i][j] += x[i] * y[j];
            }
    }
}

KERNEL(THREADS) gemm(ARGUMENTS) {
    DECLARE_SHARED(memory, 4 * STAGES * STAGE);
    LOCAL float *stages = (LOCAL float *)memory;
    const job_t job = BLOCK_JOB;
    const side_t x = {(GLOBAL const input_t *)X, m, k, x_pitch, job.row * TILE_M, TILE_M, X_ALONG_K, X_VECTOR};
    const side_t y = {(GLOBAL const input_t *)Y, n, k, y_pitch, job.column * TILE_N, TILE_N, Y_ALONG_K, Y_VECTOR};
#if DOWN % 4 == 0 && ACROSS % 8 == 0
    // A warp is 4 x 8 threads, which read the fewest different words.
    const int row = (THREAD_ID / 32 / (ACROSS / 8) * 4 + THREAD_ID % 32 / 8) * 4;
    const int column = (THREAD_ID / 32 % (ACROSS / 8) * 8 + THREAD_ID % 8) * 4;
#else
    const int row = THREAD_ID / ACROSS * 4, column = THREAD_ID % ACROSS * 4;
#endif
    float sums[ROWS][COLUMNS];
    UNROLLED for (int i = 0; i < ROWS * COLUMNS; i++) sums[i / COLUMNS][i % COLUMNS] = 0;
    AWAIT_PREVIOUS();
#if STAGES == 2
    copy(stages, x, X_ROUNDS, job.first * TILE_K);
    copy(stages + TILE_K * X_STRIDE, y, Y_ROUNDS, job.first * TILE_K);
#endif
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++) {
        LOCAL float *stage = stages + (step & (STAGES - 1)) * STAGE;
        BARRIER();
#if STAGES == 2
        // The last step fetches its own tiles again, which costs less than a branch.
        const int next = (job.first + min(step + 1, job.steps - 1)) * TILE_K;
        input_t x_next[X_ROUNDS][X_VECTOR], y_next[Y_ROUNDS][Y_VECTOR];
        UNROLLED for (int round = 0; round < X_ROUNDS; round++) fetch(x_next[round], x, round, next);
        UNROLLED for (int round = 0; round < Y_ROUNDS; round++) fetch(y_next[round], y, round, next);
#else
        copy(stage, x, X_ROUNDS, (job.first + step) * TILE_K);
        copy(stage + TILE_K * X_STRIDE, y, Y_ROUNDS, (job.first + step) * TILE_K);
        BARRIER();
#endif
        LOCAL const float *x_line = stage + row, *y_line = stage + TILE_K * X_STRIDE + column;
        _Pragma("unroll 1") for (int run = 0; run < TILE_K / STEP_K; run++) {
            multiply(sums, x_line, y_line, STEP_K);
            x_line += STEP_K * X_STRIDE, y_line += STEP_K * Y_STRIDE;
        }
        multiply(sums, x_line, y_line, TILE_K % STEP_K);
#if STAGES == 2
        stage = stages + (~step & 1) * STAGE;
        UNROLLED for (int round = 0; round < X_ROUNDS; round++) put(stage, x_next[round], x, round);
        UNROLLED for (int round = 0; round < Y_ROUNDS; round++) put(stage + TILE_K * X_STRIDE, y_next[round], y, round);
#endif
    }
    ADMIT_NEXT();
    GLOBAL output_t *z = (GLOBAL output_t *)Z + (ulong)job.split * m * n;
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < COLUMNS; j += 4) {
            const int at_row = x.start + row + i / 4 * 4 * DOWN + i % 4, at_column = y.start + column + j * ACROSS;
            if (at_row >= m || at_column >= n) continue;
            GLOBAL output_t *to = z + (ulong)at_row * n + at_column;
#if Z_VECTOR
            outputs_t four;
            four.x = narrow(sums[i][j]), four.y = narrow(sums[i][j + 1]);
            four.z = narrow(sums[i][j + 2]), four.w = narrow(sums[i][j + 3]);
            *(GLOBAL outputs_t *)to = four;
#else
            UNROLLED for (int e = 0; e < 4; e++)
                if (at_column + e < n) to[e] = narrow(sums[i][j + e]);
#endif
        }
}
