// How the Hopper kernel's warps come by their jobs.
//
// With one product, a block takes every so-many-th, and every warp works that out for itself.
//
// The jobs of a grouped product differ in length. Blocks that took them so would drift apart, and tiles that share an
// input would no longer meet it in the L2 cache. So after its first job a cluster draws the next from a counter, which
// is the workspace's first word and is 0 between launches. The first block's producer draws, and writes the job's
// index to a ring of TICKETS in the others. Each producer leaves a note for its consumers with the job's first stage.

constexpr int TICKETS = 64;

struct __align__(16) note_t {
    output_t *z;
    // A list's pitch of Z, which in other products is known; and otherwise the group.
    int pitch_or_group, steps, row, column, row_end, column_end;
};

// A place in the ring of stages.
struct Turn {
    int stage = 0, phase = 0;
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, phase ^= 1;
    }
};

// This block's place in its cluster, and its jobs.
struct Block {
    schedule_t schedule;
    char *memory;
    int *counter;
    int rank = CLUSTER > 1 ? cluster_rank() : 0;
    int down = rank % CLUSTER_M, across = rank / CLUSTER_M % CLUSTER_N, cut = rank / SHARERS;
    int drawn = 0;

    __device__ __forceinline__ job_t own_job(int index) {
        job_t job = job_at(&schedule, index, cut, CLUSTER_K);
        job.row += down * TILE_M, job.column += across * TILE_N;
        return job;
    }

    // Calls act(job, whether it is the last) for each of one product's.
    template <class Act> __device__ __forceinline__ void each(Act act) {
        if (TILE_GRID) {
            if (const job_t job = own_job(blockIdx.x / CLUSTER); job.found) act(job, true);
            return;
        }
        const int jobs = jobs_of(&schedule, 0, schedule.count) * schedule.splits;
        for (int index = blockIdx.x / CLUSTER; index < jobs;) {
            const job_t job = own_job(index);
            act(job, !PERSISTENT || (index += gridDim.x / CLUSTER) >= jobs);
            if (!PERSISTENT) return;
        }
    }

    // The producer's whole warp calls these. `act` must call `draw` once, as late as will hide the wait.
    template <class Act> __device__ __forceinline__ void each_drawn(Act act) {
        volatile int *tickets = (volatile int *)(memory + NOTES + STAGES * sizeof(note_t));
        for (int index = blockIdx.x / CLUSTER, turn = 0;; turn = (turn + 1) % TICKETS) {
            job_t job = own_job(index);
            if (!job.found) {
                // Every job is followed by one draw, so this was the last.
                if (!rank && index == gridDim.x / CLUSTER + schedule.before - 1) *counter = 0;
                return;
            }
            // Zeros come of one step past the end of any k.
            if (!job.steps) job.first = (1 << 30) / TILE_K + 1, job.steps = 1;
            act(job, false);
            // Indices only rise, so an old ticket is known for one.
            if (rank) while ((drawn = tickets[turn]) <= index) continue;
            index = __shfl_sync(~0u, drawn, 0) + (rank ? 0 : gridDim.x / CLUSTER);
            const int other = 1 + THREAD_ID % 32;
            if (!rank && other < CLUSTER) store_in(shared_address((int *)tickets + turn), other, index);
        }
    }

    __device__ __forceinline__ void draw() {
        if (!rank && THREAD_ID % 32 == 0) drawn = atomicAdd(counter, 1);
    }

    // A job of no steps says that there are no more.
    __device__ __forceinline__ void note(const job_t &job, int stage) const {
        const int pitch_or_group = SCHEDULER != LISTED ? job.group : Z_BY_ROW ? job.y.size : job.x.size;
        ((note_t *)(memory + NOTES))[stage] = {job.z, pitch_or_group, job.steps, job.row, job.column, job.row_end, job.column_end};
    }

    // For the consumers. `act` must take `turn` past the job's stages.
    template <class Act> __device__ __forceinline__ void each_noted(const Turn &turn, Act act) const {
        for (;;) {
            AWAIT(shared_address(memory) + FULL + 8 * turn.stage, turn.phase, "cta");
            const note_t note = ((const note_t *)(memory + NOTES))[turn.stage];
            // Through shuffles, so that the compiler sees one value for the whole warp.
            const auto same = [](int value) { return __shfl_sync(~0u, value, 0); };
            const int pitch = SCHEDULER == LISTED ? note.pitch_or_group : Z_BY_ROW == SWAP ? schedule.count : schedule.width;
            job_t job = {{0, pitch}, {0, pitch}, note.z, same(note.row), same(note.column),
                         same(note.row_end), same(note.column_end), 0, same(note.steps), note.pitch_or_group};
            if (!job.steps) return;
            act(job, false);
        }
    }
};
