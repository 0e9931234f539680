// Z = X Y on Hopper's tensor cores. gpu.h has the arguments, and wgmma.h.j2 the instruction.
//
// Shared memory: STAGES stages, each an L1 tile of X (TILE_M x TILE_K) and of Y (TILE_N x TILE_K); then BUFFERS
// boxes of output for each consumer warp; then the sums that other blocks send; the epilogue's vectors; and in
// the last kilobyte the barriers, with the notes and tickets of wgmma_jobs.h.
//
// A PERSISTENT block has one job after another. One thread of its last warp is the producer: it has TMA
// fill the stages. GROUPS warpgroups are the consumers: each multiplies its rows of the tile, committing
// every STEP_K of k, and each TEAM of warps stores its rows. A stage is given back once the next one's first
// products are under way. In a grouped product, a warpgroup whose rows are all past the end multiplies nothing;
// and with a GRAIN a narrower job multiplies only its own grains of columns, and loads only the boxes that hold them.
//
// A cluster is CLUSTER_M x CLUSTER_N tiles, by CLUSTER_K pieces of k. Blocks that need the same tile of an input
// each load some of its lines for all. Pieces of k are summed in the block that owns the warp's rows; such a
// cluster is not persistent.
//
// Quantized weights are X. A warpgroup unpacks the next STEP_K of them into registers while the last is multiplied.
// With WARP_MMA each warp multiplies them by mma.sync instead, which has no least width.
// FP8's instructions keep only about 14 bits of a sum, so each STEP_K is summed apart, and then added in float32.
//
// With Z_STAGED, 16-bit output goes through shared memory in boxes of Z_WIDTH columns, and on by TMA
// if Z_MAPPED. A block's last tile has the stages for that. With DEFER the others wait in registers, and are stored
// while the next tile is multiplied. If REGISTERS is not 0, the producer is a whole warpgroup that gives up its
// registers so that a consumer has that many. PREFETCH stages are fetched to the L2 cache before the launch ahead ends.
//
// If IN_FLIGHT is not 0, at most so many stages are on their way at once. Memory answers out of order, so with more
// requests than it takes to keep it busy, the first stage arrives late and the consumers end with a backlog.
// STREAMS_X: whether X is a layer's weights that are read once, and so need not stay in the L2 cache.

#define JOB_M (TILE_M * CLUSTER_M)
#define JOB_N (TILE_N * CLUSTER_N)
#include "tensor_cores.h"
#include "hopper.h"

constexpr int WARPS = 4 * GROUPS, STRIPS = TILE_M / 64 / GROUPS, SUMS = TILE_N / 2;
constexpr int SHARERS = CLUSTER_M * CLUSTER_N, CLUSTER = SHARERS * CLUSTER_K;
#if WEIGHT_BITS
constexpr int X_LOADED = TILE_M / BLOCK_COLUMNS * (TILE_K / BLOCK_K) * WEIGHT_BYTES, X_BYTES = PARTS(X_LOADED, 1024) * 1024;
#else
constexpr int X_LOADED = ITEM * TILE_M * TILE_K, X_BYTES = X_LOADED;
#endif
// Z_N is the width of a tile's results.
constexpr int Y_BYTES = ITEM * TILE_N * TILE_K, Z_N = TILE_N / (SWAP ? 1 : PAIR);
constexpr bool PROMOTES = X_TYPE == FP8, IS_SYNCHRONOUS = PROMOTES || WARP_MMA;
constexpr int STAGE_BYTES = X_BYTES + PARTS(Y_BYTES, 1024) * 1024, BOX_BYTES = 2 * 16 * Z_WIDTH;
constexpr int BOXES = STRIPS * Z_N / Z_WIDTH, NARROWEST = GRAIN ? GRAIN : TILE_N;
constexpr int OWNED = PARTS(WARPS, CLUSTER_K), SENT_BYTES = 4 * 32 * STRIPS * SUMS;
constexpr int THREADS = 32 * WARPS + (REGISTERS ? 128 : 32);
// Blocks that share no input touch each other's barriers only at the end, so they need not meet before then.
constexpr bool LATE_MEETING = SHARERS == 1 && !GROUPED;
// A small tile's boxes all leave after one fence. A large tile's first leave while the others are made.
constexpr bool TOGETHER = STRIPS * Z_N <= 128;

INLINE constexpr bool is_along_rows(int extra) { return AXES_OF(extra) != OF_MN && (AXES_OF(extra) == OF_M) != SWAP; }
INLINE constexpr bool is_along_columns(int extra) { return AXES_OF(extra) != OF_MN && !is_along_rows(extra); }
// How many of the first so many extras are.
INLINE constexpr int along_columns(int extras) {
#define COUNTED(extra) (extra < extras && is_along_columns(extra))
    return COUNTED(0) + COUNTED(1) + COUNTED(2) + COUNTED(3) + COUNTED(4) + COUNTED(5) + COUNTED(6);
}
constexpr int COLUMN_EXTRAS = along_columns(OPERANDS);

// Places in shared memory.
constexpr int LAST_BYTES = Z_STAGED * WARPS * BOXES * BOX_BYTES;
constexpr int OUTBOX = STAGES * STAGE_BYTES > LAST_BYTES ? STAGES * STAGE_BYTES : LAST_BYTES;
constexpr int INBOX = OUTBOX + WARPS * BUFFERS * BOX_BYTES;
constexpr int VECTORS = INBOX + OWNED * (CLUSTER_K - 1) * SENT_BYTES;
constexpr int FULL = VECTORS + COLUMN_EXTRAS * GROUPS * 4 * TILE_N;
constexpr int EMPTY = FULL + 8 * STAGES, ARRIVED = EMPTY + 8 * STAGES, NOTES = ARRIVED;

#include "wgmma_tiles.h"
#include "wgmma_output.h"
#include "wgmma_jobs.h"

template <int unit> INLINE int width_of(const job_t &job) {
    return GRAIN ? PARTS(job.column_end - job.column, unit) * unit : TILE_N;
}

// The kernel ahead may yet write the inputs. It writes through the L2 cache, so they can be fetched there.
INLINE void prefetch(const map_t &x, const map_t &y, const job_t &job, const Block &own) {
    for (int step = job.first; step < job.first + min(job.steps, PREFETCH); step++) {
        if (!WEIGHT_BITS) x_tile::prefetch(x, job.row, step * TILE_K, job.group, own.across);
        y_tile::prefetch(y, job.column, step * TILE_K, job.group, own.down);
    }
}

// One thread calls it; or in a grouped product a whole warp, for the scheduler's sake.
INLINE void produce(const map_t *x, const map_t *y, const map_t *listed, Block &own) {
    const uint shared = shared_address(own.memory);
    ushort x_ranks = 0;
    UNROLLED for (int i = 0; i < CLUSTER_N; i++) x_ranks |= 1 << (own.cut * SHARERS + i * CLUSTER_M + own.down);
    const ushort y_ranks = ((1 << CLUSTER_M) - 1) << (own.rank - own.down);
    Turn turn, oldest;
    int issued = 0;
    bool waited = GROUPED;
    const auto load = [&](const job_t &job, bool) {
        if (!waited) {
            prefetch(*x, *y, job, own);
            AWAIT_PREVIOUS();
            waited = true;
        }
        if (SCHEDULER == LISTED && x != listed + 2 * job.group) {
            x = listed + 2 * job.group, y = x + 1;
            acquire_map(*x), acquire_map(*y);
        }
        _Pragma("unroll 1") for (int step = job.first; step < job.first + job.steps; step++, turn.advance()) {
            const uint to = shared + turn.stage * STAGE_BYTES, full = shared + FULL + 8 * turn.stage;
            if (GROUPED && step == job.first + job.steps - 1) own.draw();
            AWAIT(shared + EMPTY + 8 * turn.stage, turn.phase ^ 1, "cta");
            if (IN_FLIGHT && issued < IN_FLIGHT) {
                issued++;
            } else if (IN_FLIGHT) {
                AWAIT(shared + FULL + 8 * oldest.stage, oldest.phase, "cta");
                oldest.advance();
            }
            if (GROUPED && !elected()) continue;
            if (GROUPED && step == job.first) own.note(job, turn.stage);
            arrive_expecting(full, X_LOADED + ITEM * TILE_K * width_of<Y_BOX_LINES>(job));
#if WEIGHT_BITS
            load_weights(job, step * TILE_K, to, full);
#else
            x_tile::load(*x, job.row, step * TILE_K, job.group, own.across, x_ranks, to, full, STREAMS_X);
#endif
            y_tile::load(*y, job.column, step * TILE_K, job.group, own.down, y_ranks, to + X_BYTES, full, false,
                         GRAIN ? width_of<Y_BOX_LINES>(job) : y_tile::lines);
        }
    };
    if constexpr (GROUPED) own.each_drawn(load);
    else own.each(load);
    // Other blocks arrive at these barriers, so this one must outlast them.
    for (int i = 0; i < (SHARERS > 1 ? STAGES : GROUPED); i++, turn.advance()) {
        AWAIT(shared + EMPTY + 8 * turn.stage, turn.phase ^ 1, "cta");
        if (GROUPED && !i && elected()) own.note({}, turn.stage), arrive(shared + FULL + 8 * turn.stage);
    }
}

// Starts a warpgroup's products of a stage from `first` on in its k. They are `width` wide, from `least` to `most`.
template <int least, int most>
INLINE void multiply(sum_t (&sums)[STRIPS][SUMS], const XOperand &x, uint y, int first, int width, bool resumes) {
    if constexpr (least < most) {
        constexpr int middle = (least + most) / NARROWEST / 2 * NARROWEST;
        if (width <= middle) multiply<least, middle>(sums, x, y, first, width, resumes);
        else multiply<middle + NARROWEST, most>(sums, x, y, first, width, resumes);
    } else if constexpr (PROMOTES) {
        UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
            sum_t part[most / 2];
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            UNROLLED for (int depth = first; depth < first + STEP_K && depth < TILE_K; depth += DEPTH) {
                MULTIPLY(most, part, x.at(strip, depth), y_tile::descriptor(y + y_tile::offset(0, depth) / 16), int(depth > first));
            }
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
            UNROLLED for (int i = 0; i < most / 2; i++) asm volatile("" : SUM_REGISTER(part[i])::"memory");
            UNROLLED for (int i = 0; i < most / 2; i++) sums[strip][i] += part[i];
        }
    } else {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLLED for (int depth = first; depth < first + STEP_K && depth < TILE_K; depth += DEPTH)
            UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
                MULTIPLY(most, sums[strip], x.at(strip, depth), y_tile::descriptor(y + y_tile::offset(0, depth) / 16),
                         int(resumes || depth));
            }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
}

#if WARP_MMA
// As `multiply`, for a Y in lines of 128 bytes that is at `y` in shared memory. Each group of weights along k is summed
// in `parts` first, so that its instructions need not wait for the last group's.
INLINE void multiply_in_warps(sum_t (&sums)[STRIPS][SUMS], sum_t (&parts)[STRIPS][SUMS], const XOperand &x, uint y, int first) {
    const uint line = THREAD_ID % 8, eighth = THREAD_ID % 32 / 8;
    UNROLLED for (int depth = first; depth < first + STEP_K; depth += 2 * DEPTH) {
        if (depth % WEIGHT_GROUP == 0) UNROLLED for (int i = 0; i < STRIPS * SUMS; i++) parts[i / SUMS][i % SUMS] = 0;
        UNROLLED for (int column = 0; column < TILE_N; column += 8) {
            const uint from = y + y_tile::offset(column, depth - depth % 64) + 128 * line + 16 * ((depth % 64 / 8 + eighth) ^ line);
            uint four[4];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(from));
            UNROLLED for (int half = 0; half < 2; half++)
                UNROLLED for (int strip = 0; strip < STRIPS; strip++)
                    multiply_in_warp(parts[strip] + column / 2, x.at(strip, depth + half * DEPTH), four[2 * half], four[2 * half + 1]);
        }
        if ((depth + 2 * DEPTH) % WEIGHT_GROUP == 0) UNROLLED for (int strip = 0; strip < STRIPS; strip++)
            UNROLLED for (int i = 0; i < SUMS; i++)
                sums[strip][i] += parts[strip][i] * (SCALES_SUMS ? x.powers[strip][(depth - first) / DEPTH][i / 2 % 2] : 1);
    }
}
#endif

// Returns whether this warp now has the sums of all the cluster's pieces of k.
INLINE bool gather(sum_t (&sums)[STRIPS][SUMS], const Block &own, int warp, char *memory) {
    struct __align__(16) four_t { sum_t at[4]; };
    const int owner = warp % CLUSTER_K, slot = warp / CLUSTER_K;
    const char *inbox = memory + INBOX + slot * (CLUSTER_K - 1) * SENT_BYTES + THREAD_ID % 32 * 16;
    const uint arrived = shared_address(memory) + ARRIVED + 8 * slot;
    if (LATE_MEETING) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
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
            const four_t sent = *(const four_t *)(inbox + other * SENT_BYTES + i * 128);
            UNROLLED for (int j = 0; j < 4; j++) sums[i / SUMS][i % SUMS + j] += sent.at[j];
        }
    return true;
}

INLINE void consume(const map_t &z_map, epilogue_t epilogue, Block &own, int warp, char *memory) {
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
    Extras extras = {epilogue, (float *)(memory + VECTORS) + warp / 4 * COLUMN_EXTRAS * TILE_N, 2 + warp / 4};
    const int member = (uint)warp % TEAM;
    Outgoing out = {z_map, memory + OUTBOX + (warp - member) * BUFFERS * BOX_BYTES, member, extras.barrier};
    bool holding = false;
    Turn turn;
    AWAIT_PREVIOUS();
    const auto compute = [&](const job_t &job, bool last) {
        if (GROUPED && (job.row + first_row >= job.row_end || job.column >= job.column_end)) {
            _Pragma("unroll 1") for (int step = 0; step < job.steps; step++, turn.advance()) {
                AWAIT(shared + FULL + 8 * turn.stage, turn.phase, "cta");
                __syncwarp();
                release(turn.stage);
            }
            return;
        }
        const int row = job.row + first_row + warp % 4 * 16;
        sum_t sums[STRIPS][SUMS];
        if (IS_SYNCHRONOUS) UNROLLED for (int i = 0; i < STRIPS * SUMS; i++) sums[i / SUMS][i % SUMS] = 0;
        int previous = 0;
        extras.fetch(job, row);
        _Pragma("unroll 1") for (int step = 0; step < job.steps; step++, turn.advance()) {
            const uint y = y_first + turn.stage * (STAGE_BYTES / 16);
            AWAIT(shared + FULL + 8 * turn.stage, turn.phase, "cta");
#if WARP_MMA
            sum_t parts[STRIPS][SUMS];
#endif
            UNROLLED for (int first = 0; first < TILE_K; first += STEP_K) {
#if WEIGHT_BITS
                const XOperand x(memory + turn.stage * STAGE_BYTES, first_row, first);
#else
                const XOperand x = {x_first + turn.stage * (STAGE_BYTES / 16)};
#endif
#if WARP_MMA
                multiply_in_warps(sums, parts, x, shared + turn.stage * STAGE_BYTES + X_BYTES, first);
#else
                multiply<NARROWEST, TILE_N>(sums, x, y, first, width_of<NARROWEST>(job), step);
#endif
                if (IS_SYNCHRONOUS || (first && !WEIGHT_BITS)) continue;
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step && !first) release(previous);
            }
            if (IS_SYNCHRONOUS) release(turn.stage);
            previous = turn.stage;
            if (DEFER && holding && step < BOXES) UNROLLED for (int box = 0; box < BOXES; box++)
                if (box == step) out.store(box);
        }
#if WARP_MMA
        if (SCALES_SUMS) UNROLLED for (int i = 0; i < STRIPS * SUMS; i++) sums[i / SUMS][i % SUMS] *= FRAGMENT_FACTOR;
#endif
        if (DEFER && holding) UNROLLED for (int box = 0; box < BOXES; box++)
            if (box >= job.steps) out.store(box);
        extras.share();
        if (!IS_SYNCHRONOUS) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        // The compiler does not know that the wait is what wrote the sums.
        UNROLLED for (int i = 0; i < STRIPS * SUMS; i++) asm volatile("" : SUM_REGISTER(sums[i / SUMS][i % SUMS])::"memory");
        if (!IS_SYNCHRONOUS) release(previous);
        // Until every consumer has done with the stages.
        if (Z_STAGED && last) asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory");

        if (CLUSTER_K > 1 && !gather(sums, own, warp, memory)) return;
        if (PAIR > 1 && SWAP) {
            extras.store_gated_rows(job, sums);
        } else if (Z_STAGED) {
            out.job = stored_as(job), out.job.row = row, holding = true;
            const auto place_of = [&](int box) { return memory + ((warp - member) * BOXES + box * TEAM) * BOX_BYTES; };
            UNROLLED for (int box = 0; box < BOXES; box++) {
                out.take(sums, extras, box);
                if (last && TOGETHER) out.put(box, place_of(box));
                else if (last) out.store_through(box, place_of(box));
                else if (!DEFER) out.store(box);
            }
            if (last && TOGETHER) {
                out.publish();
                UNROLLED for (int box = 0; box < BOXES; box++) out.send(box, place_of(box));
            }
        } else {
            UNROLLED for (int strip = 0; strip < STRIPS; strip++)
                UNROLLED for (int i = 0; i < Z_N / 4; i++)
                    store_pair(stored_as(job), row + 64 * strip + i % 2 * 8 + lane / 4,
                               stored_as(job).column + i / 2 * 8 + lane % 4 * 2, extras.pair(sums, strip, i));
        }
    };
    if constexpr (GROUPED) own.each_noted(turn, compute);
    else own.each(compute);
    if (GROUPED && DEFER && holding) UNROLLED for (int box = 0; box < BOXES; box++) out.store(box);
    if (Z_MAPPED) await_stores<0>();
}

extern "C" __global__ __launch_bounds__(THREADS, 1)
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
    const int warp = __shfl_sync(~0u, THREAD_ID / 32, 0);
    ADMIT_NEXT();
    // One thread makes all the barriers: a warp would loop over its lanes, with a fence for each.
    if (warp == WARPS && elected()) {
        if (SCHEDULER != LISTED) prefetch_map(x), prefetch_map(y);
        UNROLLED for (int stage = 0; stage < STAGES; stage++) {
            start_barrier(shared + FULL + 8 * stage, 1);
            start_barrier(shared + EMPTY + 8 * stage, WARPS * (CLUSTER_M + CLUSTER_N - 1));
        }
        if (CLUSTER_K > 1) {
            UNROLLED for (int slot = 0; slot < OWNED; slot++) start_barrier(shared + ARRIVED + 8 * slot, 1);
            UNROLLED for (int slot = 0; slot < OWNED; slot++)
                arrive_expecting(shared + ARRIVED + 8 * slot, (CLUSTER_K - 1) * SENT_BYTES);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    if (Z_MAPPED && warp == 0 && elected()) prefetch_map(z);
    __syncwarp();
    if (GROUPED && THREAD_ID < TICKETS) ((int *)(memory + NOTES + STAGES * sizeof(note_t)))[THREAD_ID] = 0;
    if (CLUSTER > 1 && !GROUPED) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    // The producer has made the barriers itself, and need not wait for the consumers to start loading.
    if (!GROUPED && warp >= WARPS) asm volatile("bar.arrive 0, %0;" ::"n"(THREADS) : "memory");
    else asm volatile("bar.sync 0, %0;" ::"n"(THREADS) : "memory");
    if (CLUSTER > 1 && GROUPED) asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
    if (CLUSTER > 1 && !LATE_MEETING) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");

    Block own = {SCHEDULE, memory, (int *)workspace};
    if (warp >= WARPS) {
        if (REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 40 : 32));
        if (SCHEDULER == SLICED && PREFETCH && warp == WARPS) {
            // The ends may be stale too, so this job is only a guess at the first.
            Block guessing = own;
            guessing.schedule.unsettled = 1;
            const job_t job = guessing.own_job(blockIdx.x / CLUSTER);
            if (elected()) prefetch(x, y, job, own);
        }
        if (GROUPED) AWAIT_PREVIOUS();
        if (warp == WARPS && (GROUPED || elected())) produce(&x, &y, (const map_t *)workspace + 1, own);
    } else {
        if (REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS ? REGISTERS : 24));
        consume(z, EPILOGUE_ARGUMENTS, own, warp, memory);
    }
}
