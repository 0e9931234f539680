// Z = X Y by multiply-adds in float32 or int32, for CUDA and OpenCL. gpu.h has the arguments; Z lies by rows.
//
// Shared memory holds STAGES (1 or 2) stages, each an L1 tile of X and of Y, widened: TILE_K lines of TILE_M or
// TILE_N. A tile that was transposed on its way in has lines 4 elements longer, to spread the banks.
//
// A block has one job at a time. Its threads copy X_VECTOR or Y_VECTOR (1 or 4) elements at a time; with two stages they
// fetch the next tiles into registers before the arithmetic, and put them away after. A thread owns ROWS x COLUMNS
// sums, in 4 x 4 blocks spread evenly over the tile, and goes along k in unrolled runs of STEP_K.
// SLICES sets of threads each take a part of the tiles' k, and at the end add their sums through shared memory.
// WHOLE_K says that TILE_K divides k, and Z_VECTOR (1 or 4) how many elements of Z are stored at once.

#define JOB_M TILE_M
#define JOB_N TILE_N
#include "gpu.h"
#include "epilogue.h"
#include "schedule.h"

#define DOWN (TILE_M / ROWS)
#define ACROSS (TILE_N / COLUMNS)
#define THREADS (DOWN * ACROSS * SLICES)
#define RUN (SLICES > 1 ? 16 : TILE_K)
#define SLICE_K (TILE_K / SLICES)
#define SHARED_SUMS (SLICES > 1 ? SLICES * TILE_M * TILE_N : 0)
#define X_STRIDE (TILE_M + 4 * X_ALONG_K)
#define Y_STRIDE (TILE_N + 4 * Y_ALONG_K)
#define STAGE (TILE_K * (X_STRIDE + Y_STRIDE))
#define X_ROUNDS PARTS(TILE_M * TILE_K / X_VECTOR, THREADS)
#define Y_ROUNDS PARTS(TILE_N * TILE_K / Y_VECTOR, THREADS)

#if INTEGER
typedef uchar4 inputs_t;
typedef uint4 sums_t;
#elif X_TYPE == FP8
typedef uchar4 inputs_t;
typedef float4 sums_t;
#elif X_TYPE == FP32
typedef float4 inputs_t;
typedef float4 sums_t;
#else
typedef ushort4 inputs_t;
typedef float4 sums_t;
#endif
#if OUTPUT == INT32
typedef uint4 outputs_t;
#elif OUTPUT == FP32
typedef float4 outputs_t;
#else
typedef ushort4 outputs_t;
#endif

// An input as a job sees it: its tiles have `extent` rows or columns from `start` on.
typedef struct {
    matrix_t matrix;
    int start, extent, along_k, vector, type, is_weights;
} side_t;

// Whether this thread copies a vector in this round, and where that is in the tile.
INLINE int place(side_t side, int round, int *outer, int *depth) {
    const uint whole = (side.along_k ? TILE_K : side.extent) / side.vector, all = side.extent * TILE_K / side.vector;
    // Neighbours along k are put in few banks, so a warp takes a short run of each of many lines.
    const uint vectors = side.along_k && whole * side.vector % RUN == 0 ? RUN / side.vector : whole;
    const uint i = round * THREADS + THREAD_ID, lines = all / whole, abreast = THREADS / vectors;
    int line = i / vectors % lines, along = (i / vectors / lines * vectors + i % vectors) * side.vector;
    // The same, with the thread's part apart from the round's.
    if (THREADS % vectors == 0 && (lines % abreast == 0 || abreast % lines == 0)) {
        const uint own = (uint)THREAD_ID / vectors, before = round * abreast;
        line = before % lines + own % lines;
        along = ((before / lines + own / lines) * vectors + (uint)THREAD_ID % vectors) * side.vector;
    }
    *outer = side.along_k ? line : along, *depth = side.along_k ? along : line;
    return all % THREADS == 0 || i < all;
}

#if WEIGHT_BITS
INLINE input_t weight_at(matrix_t b, uint j, uint l) {
    GLOBAL const char *block = weight_block(b, j, l);
    j %= BLOCK_COLUMNS, l %= BLOCK_K;
    const uint word = ((GLOBAL const ushort *)(block + WORDS_AT(j, l)))[l % 8];
    GLOBAL const input_t *factors = (GLOBAL const input_t *)(block + CODE_BYTES) + SCALE_AT(j, l);
    const float code = (int)(word << (32 - WEIGHT_BITS * (1 + l % RUN_K / 8))) >> (32 - WEIGHT_BITS);
    const float weight = (code - (WEIGHT_ZEROS ? widen(factors[BLOCK_COLUMNS], Y_TYPE) : 0)) * widen(factors[0], Y_TYPE);
    return Y_TYPE == FP32 ? weight : half_of(weight, Y_TYPE);
}
#endif

// Rows and columns past the edge repeat the last, since their sums are not stored. Past k there are zeros.
INLINE void fetch(input_t *elements, side_t side, int round, int first) {
    int outer, depth;
    const int mine = place(side, round, &outer, &depth);
    const matrix_t matrix = side.matrix;
    outer = min(side.start + outer, side.along_k ? matrix.size - 1 : pitch_of(matrix) - side.vector);
    // With no blocks, the part that is the same at every step is apart from the part that is the same for every thread.
    const int apart = matrix.group ? 0 : first, along_k = first + depth - apart;
    GLOBAL const input_t *from = matrix.at;
    from += side.along_k ? offset_of(matrix, outer, along_k) : offset_of(matrix, along_k, outer);
    if (!matrix.group) from += side.along_k ? offset_of(matrix, 0, apart) : offset_of(matrix, apart, 0);
    UNROLLED for (int i = 0; i < side.vector; i++) elements[i] = 0;
    if (!mine || (!WHOLE_K && first + depth >= matrix.k)) return;
#if WEIGHT_BITS
    if (side.is_weights) {
        UNROLLED for (int i = 0; i < side.vector; i++) elements[i] = weight_at(matrix, outer, first + depth + i);
        return;
    }
#endif
    if (side.vector == 1) elements[0] = *from;
    else {
        const inputs_t four = *(GLOBAL const inputs_t *)from;
        elements[0] = four.x, elements[1] = four.y, elements[2] = four.z, elements[3] = four.w;
    }
}

INLINE void put(LOCAL sum_t *tile, const input_t *elements, side_t side, int round) {
    int outer, depth;
    if (!place(side, round, &outer, &depth)) return;
    const int stride = side.extent + 4 * side.along_k;
    LOCAL sum_t *to = tile + depth * stride + outer;
    if (side.along_k || side.vector == 1) {
        UNROLLED for (int i = 0; i < side.vector; i++) to[i * stride] = widen(elements[i], side.type);
    } else {
        sums_t four;
        four.x = widen(elements[0], side.type), four.y = widen(elements[1], side.type);
        four.z = widen(elements[2], side.type), four.w = widen(elements[3], side.type);
        *(LOCAL sums_t *)to = four;
    }
}

INLINE void copy(LOCAL sum_t *tile, side_t side, int rounds, int first) {
    _Pragma("unroll 4") for (int round = 0; round < rounds; round++) {
        input_t elements[4];
        fetch(elements, side, round, first);
        put(tile, elements, side, round);
    }
}

INLINE void read_fours(sum_t *values, int count, LOCAL const sum_t *from, int threads) {
    UNROLLED for (int i = 0; i < count; i += 4) {
        const sums_t four = *(LOCAL const sums_t *)(from + i * threads);
        values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
}

INLINE void multiply(sum_t sums[ROWS][COLUMNS], LOCAL const sum_t *x_line, LOCAL const sum_t *y_line, int steps) {
    UNROLLED for (int step = 0; step < steps; step++) {
        sum_t x[ROWS], y[COLUMNS];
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

INLINE void store_four(const job_t *job, epilogue_t epilogue, const sum_t *sums, int row, int column) {
    if (row >= job->row_end || column >= job->column_end) return;
    GLOBAL output_t *to = job->z + ((ulong)row * job->y.size + column) / PAIR;
    output_t done[4];
    UNROLLED for (int i = 0; i < 4; i += PAIR)
        done[i / PAIR] = narrow(finish(epilogue, job->group, row, column + i, sums[i], sums[i + PAIR - 1]));
#if Z_VECTOR == 4 && PAIR == 1
    outputs_t four;
    four.x = done[0], four.y = done[1], four.z = done[2], four.w = done[3];
    *(GLOBAL outputs_t *)to = four;
#else
    UNROLLED for (int i = 0; i < 4; i += PAIR)
        if (column + i < job->column_end) to[i / PAIR] = done[i / PAIR];
#endif
}

// A thread's sums, of which the first is at `row` and `column` of the tile.
INLINE void store(const job_t *job, epilogue_t epilogue, sum_t sums[ROWS][COLUMNS], int row, int column,
                  LOCAL sum_t *shared) {
#if SLICES > 1
    BARRIER();
#endif
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < COLUMNS; j += 4) {
            const int down = row + i / 4 * 4 * DOWN + i % 4, across = column + j * ACROSS;
            sums_t four;
            four.x = sums[i][j], four.y = sums[i][j + 1], four.z = sums[i][j + 2], four.w = sums[i][j + 3];
            if (SLICES == 1) store_four(job, epilogue, sums[i] + j, job->row + down, job->column + across);
            else *(LOCAL sums_t *)(shared + (THREAD_ID / (DOWN * ACROSS) * TILE_M + down) * TILE_N + across) = four;
        }
#if SLICES > 1
    BARRIER();
    for (int at = 4 * THREAD_ID; at < TILE_M * TILE_N; at += 4 * THREADS) {
        sum_t total[4] = {0}, part[4];
        UNROLLED for (int slice = 0; slice < SLICES; slice++) {
            read_fours(part, 4, shared + slice * TILE_M * TILE_N + at, 0);
            UNROLLED for (int i = 0; i < 4; i++) total[i] += part[i];
        }
        store_four(job, epilogue, total, job->row + at / TILE_N, job->column + at % TILE_N);
    }
#endif
}

INLINE void compute(const job_t job, epilogue_t epilogue, LOCAL sum_t *stages) {
    const side_t x = {job.x, job.row, TILE_M, X_ALONG_K, X_VECTOR, X_TYPE, 0};
    const side_t y = {job.y, job.column, TILE_N, Y_ALONG_K, Y_VECTOR, Y_TYPE, WEIGHT_BITS != 0};
    const int slice = SLICES > 1 ? THREAD_ID / (DOWN * ACROSS) : 0, thread = THREAD_ID - slice * DOWN * ACROSS;
#if DOWN % 4 == 0 && ACROSS % 8 == 0
    // A warp is 4 x 8 threads, which read the fewest different words.
    const int row = ((uint)thread / 32 / (ACROSS / 8) * 4 + (uint)thread % 32 / 8) * 4;
    const int column = ((uint)thread / 32 % (ACROSS / 8) * 8 + (uint)thread % 8) * 4;
#else
    const int row = (uint)thread / ACROSS * 4, column = (uint)thread % ACROSS * 4;
#endif
    sum_t sums[ROWS][COLUMNS];
    UNROLLED for (int i = 0; i < ROWS * COLUMNS; i++) sums[i / COLUMNS][i % COLUMNS] = 0;
    if (STAGES == 2 && job.steps) {
        copy(stages, x, X_ROUNDS, job.first * TILE_K);
        copy(stages + TILE_K * X_STRIDE, y, Y_ROUNDS, job.first * TILE_K);
    }
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++) {
        LOCAL sum_t *stage = stages + (step & (STAGES - 1)) * STAGE;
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
        LOCAL const sum_t *x_line = stage + slice * SLICE_K * X_STRIDE + row;
        LOCAL const sum_t *y_line = stage + TILE_K * X_STRIDE + slice * SLICE_K * Y_STRIDE + column;
        _Pragma("unroll 1") for (int run = 0; run < SLICE_K / STEP_K; run++) {
            multiply(sums, x_line, y_line, STEP_K);
            x_line += STEP_K * X_STRIDE, y_line += STEP_K * Y_STRIDE;
        }
        multiply(sums, x_line, y_line, SLICE_K % STEP_K);
#if STAGES == 2
        stage = stages + (~step & 1) * STAGE;
        UNROLLED for (int round = 0; round < X_ROUNDS; round++) put(stage, x_next[round], x, round);
        UNROLLED for (int round = 0; round < Y_ROUNDS; round++) put(stage + TILE_K * X_STRIDE, y_next[round], y, round);
#endif
    }
    ADMIT_NEXT();
    store(&job, epilogue, sums, row, column, stages);
}

KERNEL(THREADS) gemm(ARGUMENTS) {
    DECLARE_SHARED(memory, 4 * (STAGES * STAGE > SHARED_SUMS ? STAGES * STAGE : SHARED_SUMS));
    RUN_JOBS(compute, (LOCAL sum_t *)memory);
}
