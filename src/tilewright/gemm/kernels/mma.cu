// Z = X Y with mma.sync, on Ampere and newer. gpu.h has the arguments; Z lies by rows.
//
// Shared memory holds STAGES stages, each an L1 tile of X (TILE_M x TILE_K) and of Y (TILE_N x TILE_K). They lie
// as they do in memory, with each line 16 bytes longer, so that eight lines fall in different banks.
//
// A block has one job at a time. All its threads copy, X_VECTOR or Y_VECTOR elements at a time, ahead of the
// arithmetic. Its WARPS_M x WARPS_N warps each own a rectangle of the tile, and take STEP_K of k into registers at once.

#define JOB_M TILE_M
#define JOB_N TILE_N
#include "tensor_cores.h"

constexpr int THREADS = 32 * WARPS_M * WARPS_N, DOWN = TILE_M / WARPS_M / 16, ACROSS = TILE_N / WARPS_N / 16;

template <int extent, bool along_k, int vector> struct Staged {
    static constexpr int lines = along_k ? extent : TILE_K, length = along_k ? TILE_K : extent;
    static constexpr int stride = length + 16 / ITEM, elements = lines * stride, vectors = lines * length / vector;
    // Bytes can be transposed only in pairs. So of 16 rows or columns, the instruction's first 8 are the even ones.
    static constexpr bool interleaved = INTEGER && !along_k;

    // The tile at `start` and `depth`, with zeros outside the matrix.
    INLINE void load(input_t *tile, matrix_t matrix, int start, int depth) {
        const int first_line = along_k ? start : depth, first = along_k ? depth : start;
        const int lines_left = lines_of(matrix) - first_line, length_left = length_of(matrix) - first;
        const input_t *corner = matrix.at + offset_of(matrix, first_line, first);
        _Pragma("unroll 16") for (int round = 0; round < PARTS(vectors, THREADS); round++) {
            const uint i = round * THREADS + THREAD_ID;
            if (vectors % THREADS && i >= vectors) break;
            const int line = i / (length / vector), along = i % (length / vector) * vector;
            const bool inside = line < lines_left && along < length_left;
            const input_t *from = matrix.group ? matrix.at + offset_of(matrix, first_line + line, first + along)
                                               : corner + offset_of(matrix, line, along);
            input_t *to = tile + line * stride + along;
            if constexpr (vector == 1) *to = inside ? __ldcg(from) : 0;
            else if constexpr (ITEM * vector == 16)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                             ::"r"(shared_address(to)), "l"(from), "r"(inside * 16) : "memory");
            else
                asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                             "n"(ITEM * vector), "r"(inside * ITEM * vector) : "memory");
        }
    }

    // Four blocks of the 16 x DEPTH at `start` and `depth`: two in its first half of k, then two in the rest.
    INLINE void fragments(uint (&four)[4], const input_t *tile, int start, int depth) {
        const int lane = THREAD_ID % 32;
        depth += lane / 16 * (DEPTH / 2);
        if (interleaved) depth += (lane & 6) * 2 + (lane & 8) / 4 + (lane & 1);
        else start += lane & 8, (along_k ? start : depth) += lane % 8;
        const uint from = shared_address(tile + (along_k ? start * stride + depth : depth * stride + start));
#define LOAD_MATRICES(how)                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(from) : "memory")
        if (along_k) LOAD_MATRICES("");
        else LOAD_MATRICES(".trans");
        if (interleaved) UNROLLED for (int i = 0; i < 4; i += 2) {
            const uint even = __byte_perm(four[i], four[i + 1], 0x6420);
            four[i + 1] = __byte_perm(four[i], four[i + 1], 0x7531), four[i] = even;
        }
    }
};
typedef Staged<TILE_M, X_ALONG_K, X_VECTOR> x_tile;
#if WEIGHT_BITS
// Whole blocks of weights, as they lie in memory. Past k the last is repeated, and meets zeros.
struct y_tile {
    static constexpr int deep = TILE_K / BLOCK_K, blocks = TILE_N / BLOCK_COLUMNS * deep, elements = blocks * WEIGHT_BYTES / ITEM;
    static constexpr bool interleaved = false;

    INLINE void load(input_t *tile, matrix_t matrix, int start, int depth) {
        UNROLLED for (int block = 0; block < blocks; block++) {
            const char *from = weight_block(matrix, start + block / deep * BLOCK_COLUMNS, depth + block % deep * BLOCK_K);
            for (int at = 16 * THREAD_ID; at < WEIGHT_BYTES; at += 16 * THREADS)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                             ::"r"(shared_address(tile) + block * WEIGHT_BYTES + at), "l"(from + at) : "memory");
        }
    }

    INLINE void fragments(uint (&four)[4], const input_t *tile, uint start, int depth) {
        const int block = start / BLOCK_COLUMNS * deep + depth / BLOCK_K;
        weight_fragments(four, (const char *)tile + block * WEIGHT_BYTES, start % BLOCK_COLUMNS, depth % BLOCK_K);
    }
};
#else
typedef Staged<TILE_N, Y_ALONG_K, Y_VECTOR> y_tile;
#endif
constexpr int STAGE = x_tile::elements + y_tile::elements;

// A warp's rectangle, whose corner in Z is `row` and `column`.
INLINE void store(const job_t &job, epilogue_t epilogue, const sum_t (&sums)[DOWN][2 * ACROSS][4], int row, int column) {
    const int lane = THREAD_ID % 32;
    UNROLLED for (int i = 0; i < 2 * DOWN; i++) {
        const int half = i % 2, down = row + i / 2 * 16 + (x_tile::interleaved ? lane / 4 * 2 + half : lane / 4 + 8 * half);
        UNROLLED for (int j = 0; j < 2 * ACROSS; j++) {
            const int across = column + (y_tile::interleaved ? j / 2 * 16 + lane % 4 * 4 + j % 2 * 2 : 8 * j + lane % 4 * 2);
            const auto sum = [&](int e) {
                return y_tile::interleaved ? sums[i / 2][j / 2 * 2 + e][2 * half + j % 2] : sums[i / 2][j][2 * half + e];
            };
            const result_t result = finish(epilogue, job.group, down, across, sum(0), sum(1));
            if (PAIR > 1) store_one(stored_as(job), down, across / 2, result);
            else store_pair(job, down, across, {result, finish(epilogue, job.group, down, across + 1, sum(1), 0)});
        }
    }
}

INLINE void compute(const job_t &job, epilogue_t epilogue, input_t *stages) {
    const int row = THREAD_ID / 32 / WARPS_N * DOWN * 16, column = THREAD_ID / 32 % WARPS_N * ACROSS * 16;
    const auto load = [&](int step) {
        if (step < job.steps) {
            input_t *stage = stages + step % STAGES * STAGE;
            x_tile::load(stage, job.x, job.row, (job.first + step) * TILE_K);
            y_tile::load(stage + x_tile::elements, job.y, job.column, (job.first + step) * TILE_K);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    sum_t sums[DOWN][2 * ACROSS][4] = {};
    _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; step++) load(step);
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++) {
        if (STAGES == 1) {
            BARRIER();
            load(step);
        }
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES > 1 ? STAGES - 2 : 0) : "memory");
        BARRIER();
        const input_t *stage = stages + step % STAGES * STAGE;
        UNROLLED for (int first = 0; first < TILE_K; first += STEP_K) {
            uint x[STEP_K / DEPTH][DOWN][4], y[STEP_K / DEPTH][ACROSS][4];
            UNROLLED for (int d = 0; d < STEP_K / DEPTH && first + DEPTH * d < TILE_K; d++) {
                UNROLLED for (int i = 0; i < DOWN; i++) x_tile::fragments(x[d][i], stage, row + 16 * i, first + DEPTH * d);
                UNROLLED for (int j = 0; j < ACROSS; j++)
                    y_tile::fragments(y[d][j], stage + x_tile::elements, column + 16 * j, first + DEPTH * d);
            }
            // Into the stage that every warp left before the barrier.
            if (STAGES > 1 && !first) load(step + STAGES - 1);
            UNROLLED for (int d = 0; d < STEP_K / DEPTH && first + DEPTH * d < TILE_K; d++)
                UNROLLED for (int i = 0; i < DOWN; i++)
                    UNROLLED for (int j = 0; j < 2 * ACROSS; j++)
                        multiply_in_warp(sums[i][j], x[d][i], y[d][j / 2][j % 2], y[d][j / 2][j % 2 + 2]);
        }
    }
    ADMIT_NEXT();
    store(job, epilogue, sums, job.row + row, job.column + column);
}

KERNEL(THREADS) gemm(ARGUMENTS) {
    extern __shared__ __align__(16) input_t stages[];
    RUN_JOBS(compute, stages);
}
