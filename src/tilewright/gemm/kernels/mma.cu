// Z = X Y with mma.sync, on Ampere and newer. gpu.h has the arguments; Z lies by rows.
//
// Shared memory holds STAGES stages, each an L1 tile of X (TILE_M x TILE_K) and of Y (TILE_N x TILE_K). They lie
// as they do in memory, with each line 16 bytes longer, so that eight lines fall in different banks.
//
// A block has one job. All its threads copy, X_VECTOR or Y_VECTOR elements at a time, ahead of the arithmetic.
// Its WARPS_M x WARPS_N warps each own a rectangle of the tile, and take STEP_K of k into registers at a time.

#include "tensor_cores.h"

constexpr int THREADS = 32 * WARPS_M * WARPS_N, DOWN = TILE_M / WARPS_M / 16, ACROSS = TILE_N / WARPS_N / 16;

template <int extent, bool along_k, int vector> struct Staged {
    static constexpr int lines = along_k ? extent : TILE_K, length = along_k ? TILE_K : extent;
    static constexpr int stride = length + 8, elements = lines * stride, vectors = lines * length / vector;

    // The tile at `start` and `depth` of a matrix of `size` by k, with zeros outside it.
    INLINE void load(ushort *tile, const ushort *matrix, int size, int k, int pitch, int start, int depth) {
        const int first_line = along_k ? start : depth, first = along_k ? depth : start;
        const int lines_left = (along_k ? size : k) - first_line, length_left = pitch - first;
        const ushort *corner = matrix + (long long)first_line * pitch + first;
        _Pragma("unroll 16") for (int round = 0; round < PARTS(vectors, THREADS); round++) {
            const uint i = round * THREADS + THREAD_ID;
            if (vectors % THREADS && i >= vectors) break;
            const int line = i / (length / vector), along = i % (length / vector) * vector;
            const bool inside = line < lines_left && along < length_left;
            const ushort *from = corner + (long long)line * pitch + along;
            ushort *to = tile + line * stride + along;
            if constexpr (vector == 1) *to = inside ? __ldcg(from) : 0;
            else if constexpr (vector == 8)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                             ::"r"(shared_address(to)), "l"(from), "r"(inside * 16) : "memory");
            else
                asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                             ::"r"(shared_address(to)), "l"(from), "n"(2 * vector), "r"(inside * 2 * vector) : "memory");
        }
    }

    // Four 8 x 8 blocks of the 16 x 16 at `start` and `depth`: two at its first eight of k, then two at the rest.
    INLINE void fragments(uint (&four)[4], const ushort *tile, int start, int depth) {
        const int lane = THREAD_ID % 32;
        start += lane & 8, depth += lane / 16 * 8;
        const int line = (along_k ? start : depth) + lane % 8;
        const uint from = shared_address(tile + line * stride + (along_k ? depth : start));
#define LOAD_MATRICES(how)                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(from) : "memory")
        if (along_k) LOAD_MATRICES("");
        else LOAD_MATRICES(".trans");
    }
};
typedef Staged<TILE_M, X_ALONG_K, X_VECTOR> x_tile;
typedef Staged<TILE_N, Y_ALONG_K, Y_VECTOR> y_tile;
constexpr int STAGE = x_tile::elements + y_tile::elements;

INLINE void multiply(float (&sums)[4], const uint (&x)[4], uint y_low, uint y_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_INPUT "." PTX_INPUT ".f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y_low), "r"(y_high));
}

KERNEL(THREADS) gemm(ARGUMENTS) {
    extern __shared__ __align__(16) ushort stages[];
    const job_t job = BLOCK_JOB;
    const int row = THREAD_ID / 32 / WARPS_N * DOWN * 16, column = THREAD_ID / 32 % WARPS_N * ACROSS * 16;
    const auto load = [&](int step) {
        if (step < job.steps) {
            ushort *stage = stages + step % STAGES * STAGE;
            const int depth = (job.first + step) * TILE_K;
            x_tile::load(stage, (const ushort *)X, m, k, x_pitch, job.row * TILE_M, depth);
            y_tile::load(stage + x_tile::elements, (const ushort *)Y, n, k, y_pitch, job.column * TILE_N, depth);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    float sums[DOWN][2 * ACROSS][4] = {};
    AWAIT_PREVIOUS();
    _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; step++) load(step);
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++) {
        if (STAGES == 1) {
            BARRIER();
            load(step);
        }
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES > 1 ? STAGES - 2 : 0) : "memory");
        BARRIER();
        const ushort *stage = stages + step % STAGES * STAGE;
        UNROLLED for (int first = 0; first < TILE_K; first += STEP_K) {
            uint x[STEP_K / 16][DOWN][4], y[STEP_K / 16][ACROSS][4];
            UNROLLED for (int d = 0; d < STEP_K / 16 && first + 16 * d < TILE_K; d++) {
                UNROLLED for (int i = 0; i < DOWN; i++) x_tile::fragments(x[d][i], stage, row + 16 * i, first + 16 * d);
                UNROLLED for (int j = 0; j < ACROSS; j++)
                    y_tile::fragments(y[d][j], stage + x_tile::elements, column + 16 * j, first + 16 * d);
            }
            // Into the stage that every warp left before the barrier.
            if (STAGES > 1 && !first) load(step + STAGES - 1);
            UNROLLED for (int d = 0; d < STEP_K / 16 && first + 16 * d < TILE_K; d++)
                UNROLLED for (int i = 0; i < DOWN; i++)
                    UNROLLED for (int j = 0; j < 2 * ACROSS; j++)
                        multiply(sums[i][j], x[d][i], y[d][j / 2][j % 2], y[d][j / 2][j % 2 + 2]);
        }
    }
    ADMIT_NEXT();
    UNROLLED for (int i = 0; i < DOWN; i++)
        UNROLLED for (int j = 0; j < 2 * ACROSS; j++)
            store_block((output_t *)Z + (long long)job.split * m * n, m, n, job.row * TILE_M + row + 16 * i,
                        job.column * TILE_N + column + 8 * j, sums[i][j]);
}
