// Z = X Y on Hopper's tensor cores. gpu.h has the arguments, and wgmma.h.j2 the instruction.
//
// Shared memory: STAGES stages, each an L1 tile of X (TILE_M x TILE_K) and of Y (TILE_N x TILE_K); then BUFFERS
// boxes of output for each consumer warp; then the sums that other blocks send; then the barriers. A tile is cut
// into slabs of X_WIDTH or Y_WIDTH elements of every line, each in the swizzle of that width.
//
// A PERSISTENT block takes every so-many-th job. One thread of its last warp is the producer: it has the copy
// engine fill the stages. GROUPS warpgroups are the consumers: each multiplies its rows of the tile, committing
// every STEP_K of k, and each warp stores its own 16 rows. A stage is given back once the next one's first
// products are under way.
//
// A cluster is CLUSTER_M x CLUSTER_N tiles, by CLUSTER_K pieces of k. Blocks that need the same tile of an input
// each load some of its lines for all. Pieces of k are summed in the block that owns the warp's rows; such a
// cluster is not persistent.
//
// With Z_STAGED, 16-bit output goes through shared memory in boxes of Z_WIDTH columns, and on by the copy engine
// if Z_MAPPED. A block's last tile has the stages for that. With DEFER the others wait in registers, and are stored
// while the next tile is multiplied. If REGISTERS is not 0, the producer is a whole warpgroup that gives up its
// registers so that a consumer has that many. PREFETCH stages are fetched to the L2 cache before the launch ahead ends.

#include "tensor_cores.h"
#include "hopper.h"

constexpr int WARPS = 4 * GROUPS, STRIPS = TILE_M / 64 / GROUPS, SUMS = TILE_N / 2;
constexpr int SHARERS = CLUSTER_M * CLUSTER_N, CLUSTER = SHARERS * CLUSTER_K;
constexpr int X_BYTES = 2 * TILE_M * TILE_K, Y_BYTES = 2 * TILE_N * TILE_K;
constexpr int STAGE_BYTES = X_BYTES + PARTS(Y_BYTES, 1024) * 1024, BOX_BYTES = 2 * 16 * Z_WIDTH;
constexpr int BOXES = STRIPS * TILE_N / Z_WIDTH;
constexpr int OWNED = PARTS(WARPS, CLUSTER_K), SENT_BYTES = 4 * 32 * STRIPS * SUMS;
// Places in shared memory.
constexpr int LAST_BYTES = Z_STAGED * WARPS * BOXES * BOX_BYTES;
constexpr int OUTBOX = STAGES * STAGE_BYTES > LAST_BYTES ? STAGES * STAGE_BYTES : LAST_BYTES;
constexpr int INBOX = OUTBOX + WARPS * BUFFERS * BOX_BYTES;
constexpr int FULL = INBOX + OWNED * (CLUSTER_K - 1) * SENT_BYTES;
constexpr int EMPTY = FULL + 8 * STAGES, ARRIVED = EMPTY + 8 * STAGES;

// An input's tile of `extent` rows or columns, loaded in boxes of `box_lines` lines by `sharers` blocks.
template <int extent, bool along_k, int width, int box_lines, int sharers> struct Staged {
    static constexpr int lines = along_k ? extent : TILE_K, slabs = (along_k ? TILE_K : extent) / width;
    static constexpr int line_bytes = 2 * width, slab_bytes = lines * line_bytes;

    // Calls act(along, line, offset in the tile) for this block's boxes of the tile at `start` and `depth`.
    template <class Act> INLINE void boxes(int start, int depth, int sharer, Act act) {
        UNROLLED for (int slab = 0; slab < slabs; slab++)
            UNROLLED for (int box = 0; box < lines / box_lines / sharers; box++) {
                const int line = (box * sharers + sharer) * box_lines;
                act((along_k ? depth : start) + slab * width, (along_k ? start : depth) + line,
                    slab * slab_bytes + line * line_bytes);
            }
    }

    INLINE void load(const map_t &map, int start, int depth, int sharer, ushort ranks, uint to, uint barrier) {
        boxes(start, depth, sharer, [&](int along, int line, int offset) {
            if (sharers > 1) multicast_box(map, along, line, to + offset, barrier, ranks);
            else load_box(map, along, line, to + offset, barrier);
        });
    }

    INLINE void prefetch(const map_t &map, int start, int depth, int sharer) {
        boxes(start, depth, sharer, [&](int along, int line, int) { prefetch_box(map, along, line); });
    }

    INLINE constexpr int offset(int start, int depth) {
        const int along = along_k ? depth : start, line = along_k ? start : depth;
        return along / width * slab_bytes + line * line_bytes + along % width * 2;
    }

    // From the low end: the address and the strides between slabs and between eights of lines, each in units
    // of 16 bytes; and the swizzle.
    INLINE ulong descriptor(uint sixteens) {
        constexpr uint swizzle = width == 64 ? 1 : width == 32 ? 2 : 3;
        constexpr uint slabs_apart = along_k ? 1 : slab_bytes / 16, eights_apart = 8 * line_bytes / 16;
        return (ulong)(swizzle << 30 | eights_apart) << 32 | (sixteens + (slabs_apart << 16));
    }
};
typedef Staged<TILE_M, X_ALONG_K, X_WIDTH, X_BOX_LINES, CLUSTER_N> x_tile;
typedef Staged<TILE_N, Y_ALONG_K, Y_WIDTH, Y_BOX_LINES, CLUSTER_M> y_tile;

// A place in the ring of stages.
struct Turn {
    int stage = 0, phase = 0;
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, phase ^= 1;
    }
};

// This block's place in its cluster, and its jobs.
struct Schedule {
    int rows, columns, band, direction, steps, splits;
    int rank = CLUSTER > 1 ? cluster_rank() : 0;
    int down = rank % CLUSTER_M, across = rank / CLUSTER_M % CLUSTER_N, cut = rank / SHARERS;

    // Calls act(job, whether it is the last) for each, with `row` and `column` in elements.
    template <class Act> __device__ __forceinline__ void each(Act act) const {
        int index = blockIdx.x / CLUSTER;
        for (bool last = false; !last;) {
            job_t job = job_at(index, rows, columns, band, direction, steps, splits, cut, CLUSTER_K);
            job.row = (job.row * CLUSTER_M + down) * TILE_M, job.column = (job.column * CLUSTER_N + across) * TILE_N;
            last = !PERSISTENT || (index += gridDim.x / CLUSTER) >= rows * columns * splits;
            act(job, last);
        }
    }
};

INLINE void produce(const map_t &x, const map_t &y, const Schedule &own, uint shared) {
    ushort x_ranks = 0;
    UNROLLED for (int i = 0; i < CLUSTER_N; i++) x_ranks |= 1 << (own.cut * SHARERS + i * CLUSTER_M + own.down);
    const ushort y_ranks = ((1 << CLUSTER_M) - 1) << (own.rank - own.down);
    Turn turn;
    bool waited = false;
    own.each([&](const job_t &job, bool) {
        if (!waited) {
            // The kernel ahead may yet write the inputs. It writes through the L2 cache, so they can be fetched there.
            for (int step = job.first; step < job.first + min(job.steps, PREFETCH); step++) {
                x_tile::prefetch(x, job.row, step * TILE_K, own.across);
                y_tile::prefetch(y, job.column, step * TILE_K, own.down);
            }
            AWAIT_PREVIOUS();
            waited = true;
        }
        _Pragma("unroll 1") for (int step = job.first; step < job.first + job.steps; step++, turn.advance()) {
            const uint to = shared + turn.stage * STAGE_BYTES, full = shared + FULL + 8 * turn.stage;
            AWAIT(shared + EMPTY + 8 * turn.stage, turn.phase ^ 1, "cta");
            arrive_expecting(full, X_BYTES + Y_BYTES);
            x_tile::load(x, job.row, step * TILE_K, own.across, x_ranks, to, full);
            y_tile::load(y, job.column, step * TILE_K, own.down, y_ranks, to + X_BYTES, full);
        }
    });
    // Other blocks arrive at these barriers, so this one must outlast them.
    if (SHARERS > 1)
        for (int i = 0; i < STAGES; i++, turn.advance()) AWAIT(shared + EMPTY + 8 * turn.stage, turn.phase ^ 1, "cta");
}

// A warp's rows of a finished tile, rounded, on their way out through shared memory.
struct Outgoing {
    const map_t &map;
    output_t *z;
    int m, n;
    char *buffers;
    int row, column, buffer = 0;
    uint pairs[BOXES][Z_WIDTH / 4];

    static constexpr int width = Z_BY_ROW ? Z_WIDTH : 16;

    INLINE int offset(int line, int along) {
        const int plain = 2 * (line * width + along);
        return plain ^ (plain >> 3 & (2 * width - 16));
    }

    __device__ __forceinline__ void take(const float (&sums)[STRIPS][SUMS], int box) {
        const float *first = sums[box * Z_WIDTH / TILE_N] + box * Z_WIDTH % TILE_N / 2;
        UNROLLED for (int i = 0; i < Z_WIDTH / 4; i++) pairs[box][i] = narrow_pair(first[2 * i], first[2 * i + 1]);
    }

    // Through the warp's own few buffers, in turn.
    __device__ __forceinline__ void store(int box) {
        if (Z_MAPPED) await_stores<BUFFERS ? BUFFERS - 1 : 0>();
        __syncwarp();
        store_through(box, buffers + buffer * BOX_BYTES);
        if (++buffer == BUFFERS) buffer = 0;
    }

    __device__ __forceinline__ void store_through(int box, const char *from) {
        const int lane = THREAD_ID % 32;
        const int box_row = row + box * Z_WIDTH / TILE_N * 64, box_column = column + box * Z_WIDTH % TILE_N;
        const int line = Z_BY_ROW ? box_row : box_column, along = Z_BY_ROW ? box_column : box_row;
        UNROLLED for (int i = 0; i < Z_WIDTH / 16; i++) {
            const uint *four = pairs[box] + 4 * i;
#if Z_BY_ROW
#define STORE_MATRICES "stmatrix.sync.aligned.m8n8.x4.shared.b16"
            const int to = offset(lane % 16, 16 * i + lane / 16 * 8);
#else
#define STORE_MATRICES "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
            const int to = offset(16 * i + lane / 16 * 8 + lane % 8, lane & 8);
#endif
            asm volatile(STORE_MATRICES " [%0], {%1, %2, %3, %4};" ::"r"(shared_address(from) + to), "r"(four[0]),
                         "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
        }
        if (Z_MAPPED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (Z_MAPPED) {
            if (lane == 0) store_box(map, along, line, shared_address(from));
            return;
        }
        const int lines = Z_BY_ROW ? m : n, length = Z_BY_ROW ? n : m;
        _Pragma("unroll 8") for (int i = lane; i < 16 * Z_WIDTH; i += 32)
            if (line + i / width < lines && along + i % width < length)
                z[(long long)(line + i / width) * length + along + i % width] =
                    *(const output_t *)(from + offset(i / width, i % width));
    }
};

// Returns whether this warp now has the sums of all the cluster's pieces of k.
INLINE bool gather(float (&sums)[STRIPS][SUMS], const Schedule &own, int warp, char *memory) {
    const int owner = warp % CLUSTER_K, slot = warp / CLUSTER_K;
    const char *inbox = memory + INBOX + slot * (CLUSTER_K - 1) * SENT_BYTES + THREAD_ID % 32 * 16;
    const uint arrived = shared_address(memory) + ARRIVED + 8 * slot;
    if (own.cut != owner) {
        const int rank = own.rank + (owner - own.cut) * SHARERS;
        const uint to = in_block(shared_address(inbox) + (own.cut - (own.cut > owner)) * SENT_BYTES, rank);
        const uint barrier = in_block(arrived, rank);
        UNROLLED for (int i = 0; i < STRIPS * SUMS; i += 4) send(sums[i / SUMS] + i % SUMS, to + i * 128, barrier);
        return false;
    }
    AWAIT(arrived, 0, "cluster");
    UNROLLED for (int other = 0; other < CLUSTER_K - 1; other++)
        UNROLLED for (int i = 0; i < STRIPS * SUMS; i += 4) {
            const float4 sent = *(const float4 *)(inbox + other * SENT_BYTES + i * 128);
            float *four = sums[i / SUMS] + i % SUMS;
            four[0] += sent.x, four[1] += sent.y, four[2] += sent.z, four[3] += sent.w;
        }
    return true;
}

INLINE void consume(const map_t &z_map, output_t *z, int m, int n, const Schedule &own, int warp, char *memory) {
    const uint shared = shared_address(memory);
    const int lane = THREAD_ID % 32, first_row = warp / 4 * STRIPS * 64;
    // A descriptor has room for an address within the block, not for the block's place in its cluster.
    const uint within = shared & 0x3ffff;
    const uint x_first = (within + x_tile::offset(first_row, 0)) / 16, y_first = (within + X_BYTES) / 16;
    // The first lanes each tell one of the blocks that fill this one's stages.
    const int across = (own.across + lane - CLUSTER_M + 1) % CLUSTER_N;
    const int filler = lane < CLUSTER_M ? own.rank - own.down + lane : own.cut * SHARERS + across * CLUSTER_M + own.down;
    const auto release = [&](int stage) {
        if (SHARERS == 1 && lane == 0) arrive(shared + EMPTY + 8 * stage);
        if (SHARERS > 1 && lane < CLUSTER_M + CLUSTER_N - 1) arrive_in(shared + EMPTY + 8 * stage, filler);
    };
    Outgoing out = {z_map, z, m, n, memory + OUTBOX + warp * BUFFERS * BOX_BYTES};
    bool holding = false;
    Turn turn;
    AWAIT_PREVIOUS();
    own.each([&](const job_t &job, bool last) {
        float sums[STRIPS][SUMS];
        int previous = 0;
        _Pragma("unroll 1") for (int step = 0; step < job.steps; step++, turn.advance()) {
            const uint x = x_first + turn.stage * (STAGE_BYTES / 16), y = y_first + turn.stage * (STAGE_BYTES / 16);
            AWAIT(shared + FULL + 8 * turn.stage, turn.phase, "cta");
            UNROLLED for (int first = 0; first < TILE_K; first += STEP_K) {
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
                UNROLLED for (int depth = first; depth < first + STEP_K && depth < TILE_K; depth += 16)
                    UNROLLED for (int strip = 0; strip < STRIPS; strip++)
                        MULTIPLY(sums[strip], x_tile::descriptor(x + x_tile::offset(64 * strip, depth) / 16),
                                 y_tile::descriptor(y + y_tile::offset(0, depth) / 16), int(step || depth));
                asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
                if (first) continue;
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step) release(previous);
            }
            previous = turn.stage;
            if (DEFER && holding && step < BOXES) UNROLLED for (int box = 0; box < BOXES; box++)
                if (box == step) out.store(box);
        }
        if (DEFER && holding) UNROLLED for (int box = 0; box < BOXES; box++)
            if (box >= job.steps) out.store(box);
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        // The compiler does not know that the wait is what wrote the sums.
        UNROLLED for (int i = 0; i < STRIPS * SUMS; i++) asm volatile("" : "+f"(sums[i / SUMS][i % SUMS])::"memory");
        release(previous);
        // Until every consumer has done with the stages.
        if (Z_STAGED && last) asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory");

        if (CLUSTER_K > 1 && !gather(sums, own, warp, memory)) return;
        const int row = job.row + first_row + warp % 4 * 16;
        if (Z_STAGED) {
            out.row = row, out.column = job.column, holding = true;
            UNROLLED for (int box = 0; box < BOXES; box++) {
                out.take(sums, box);
                if (last) out.store_through(box, memory + (warp * BOXES + box) * BOX_BYTES);
                else if (!DEFER) out.store(box);
            }
        } else {
            UNROLLED for (int i = 0; i < STRIPS * SUMS; i += 4)
                store_block(z + (long long)job.split * m * n, m, n, row + i / SUMS * 64, job.column + i % SUMS * 2,
                            sums[i / SUMS] + i % SUMS);
        }
    });
    if (Z_MAPPED) await_stores<0>();
}

extern "C" __global__ __launch_bounds__(32 * WARPS + (REGISTERS ? 128 : 32), 1)
#if CLUSTER_M * CLUSTER_N * CLUSTER_K > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
void gemm(const __grid_constant__ map_t x, const __grid_constant__ map_t y,
#if Z_MAPPED
          const __grid_constant__ map_t z,
#endif
          ARGUMENTS) {
#if !Z_MAPPED
    const map_t &z = x;
#endif
    extern __shared__ __align__(1024) char memory[];
    const uint shared = shared_address(memory);
    // Through a shuffle, so that the compiler sees one value for the whole warp.
    const int warp = __shfl_sync(~0u, THREAD_ID / 32, 0), thread = THREAD_ID;
    ADMIT_NEXT();
    if (warp == WARPS && elected()) {
        prefetch_map(x), prefetch_map(y);
        if (Z_MAPPED) prefetch_map(z);
    }
    if (thread < STAGES) {
        start_barrier(shared + FULL + 8 * thread, 1);
        start_barrier(shared + EMPTY + 8 * thread, WARPS * (CLUSTER_M + CLUSTER_N - 1));
    }
    if (CLUSTER_K > 1 && thread < OWNED) {
        start_barrier(shared + ARRIVED + 8 * thread, 1);
        arrive_expecting(shared + ARRIVED + 8 * thread, (CLUSTER_K - 1) * SENT_BYTES);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    if (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");

    const Schedule own = {PARTS(m, TILE_M * CLUSTER_M), PARTS(n, TILE_N * CLUSTER_N), band, direction,
                          PARTS(k, TILE_K), splits};
    if (warp >= WARPS) {
        if (REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 40 : 32));
        if (warp == WARPS && elected()) produce(x, y, own, shared);
    } else {
        if (REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS ? REGISTERS : 24));
        consume(z, (output_t *)Z, m, n, own, warp, memory);
    }
}
