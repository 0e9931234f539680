// The Hopper kernel's way from a warp's sums to Z.

// A job's factors. They are fetched as it begins. Those of the columns then go through shared memory, where
// each warpgroup has its own copy.
struct Factors {
    epilogue_t epilogue;
    float *shared;
    int barrier;
    uint of_rows[STRIPS][2], of_columns[PARTS(TILE_N, 128)];

    // `row` is the warp's first.
    __device__ __forceinline__ void fetch(const job_t &job, int row) {
        if (ROW_FACTORS) UNROLLED for (int i = 0; i < 2 * STRIPS; i++)
            of_rows[i / 2][i % 2] =
                fetch_factor(epilogue.of_rows, row + i / 2 * 64 + i % 2 * 8 + THREAD_ID % 32 / 4, job.row_end);
        if (COLUMN_FACTORS) UNROLLED for (int i = 0; i < PARTS(TILE_N, 128); i++)
            of_columns[i] = fetch_factor(epilogue.of_columns, job.column + 128 * i + THREAD_ID % 128, job.column_end);
    }

    __device__ __forceinline__ void share() {
        if (!COLUMN_FACTORS) return;
        if (PERSISTENT) asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
        UNROLLED for (int i = 0; i < PARTS(TILE_N, 128); i++)
            if (128 * i + THREAD_ID % 128 < TILE_N)
                shared[128 * i + THREAD_ID % 128] = factor_of(epilogue.of_columns, of_columns[i]);
        asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
    }

    // The results of a strip's i-th pair of sums, which is 8 rows down if i is odd, and 8 * (i / 2) columns along.
    __device__ __forceinline__ pair_t pair(const sum_t (&sums)[STRIPS][SUMS], int strip, int i) const {
        const float of_row = ROW_FACTORS ? factor_of(epilogue.of_rows, of_rows[strip][i % 2]) : 0;
        const float2 of_pair = COLUMN_FACTORS ? ((const float2 *)shared)[i / 2 * 4 + THREAD_ID % 4] : float2{};
        return finish_pair(sums[strip][2 * i], sums[strip][2 * i + 1], of_row, of_pair);
    }
};

// A warp's rows of a finished tile, rounded, on their way out through shared memory. If Z lies by columns, its 16
// rows are too short a piece of a line to store well, so TEAM warps put their boxes side by side.
struct Outgoing {
    const map_t &map;
    char *buffers;
    int member, barrier;
    job_t job;
    int buffer = 0;
    uint pairs[BOXES][Z_WIDTH / 4];

    static constexpr int width = Z_BY_ROW ? Z_WIDTH : 16 * TEAM;

    INLINE int offset(int line, int along) {
        const int plain = 2 * (line * width + along);
        return plain ^ (plain >> 3 & (2 * width - 16));
    }

    __device__ __forceinline__ void meet() const {
        if (TEAM == 1) __syncwarp();
        else asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
    }

    __device__ __forceinline__ void take(const sum_t (&sums)[STRIPS][SUMS], const Factors &factors, int box) {
        UNROLLED for (int i = 0; i < Z_WIDTH / 4; i++) {
            const pair_t pair = factors.pair(sums, box * Z_WIDTH / TILE_N, box * Z_WIDTH % TILE_N / 4 + i);
            pairs[box][i] = narrow_pair(pair.low, pair.high);
        }
    }

    // Through the team's own few buffers, in turn.
    __device__ __forceinline__ void store(int box) {
        if (GROUPED && job.column + box * Z_WIDTH % TILE_N >= job.column_end) return;
        if (Z_MAPPED) await_stores<BUFFERS ? BUFFERS - 1 : 0>();
        meet();
        store_through(box, buffers + buffer * TEAM * BOX_BYTES);
        if (++buffer == BUFFERS) buffer = 0;
    }

    __device__ __forceinline__ void store_through(int box, const char *from) { put(box, from), publish(), send(box, from); }

    // From registers to shared memory.
    __device__ __forceinline__ void put(int box, const char *from) {
        const int lane = THREAD_ID % 32;
        UNROLLED for (int i = 0; i < Z_WIDTH / 16; i++) {
            const uint *four = pairs[box] + 4 * i;
#if Z_BY_ROW
#define STORE_MATRICES "stmatrix.sync.aligned.m8n8.x4.shared.b16"
            const int to = offset(lane % 16, 16 * i + lane / 16 * 8);
#else
#define STORE_MATRICES "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
            const int to = offset(16 * i + lane / 16 * 8 + lane % 8, 16 * member + (lane & 8));
#endif
            asm volatile(STORE_MATRICES " [%0], {%1, %2, %3, %4};" ::"r"(shared_address(from) + to), "r"(four[0]),
                         "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
        }
    }

    __device__ __forceinline__ void publish() const {
        if (Z_MAPPED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        meet();
    }

    // From shared memory to Z.
    __device__ __forceinline__ void send(int box, const char *from) {
        const int lane = THREAD_ID % 32;
        const int box_row = job.row + box * Z_WIDTH / TILE_N * 64, box_column = job.column + box * Z_WIDTH % TILE_N;
        const int line = Z_BY_ROW ? box_row : box_column, along = Z_BY_ROW ? box_column : box_row - 16 * member;
        if (Z_MAPPED) {
            if (lane == 0 && !member) store_box(map, along, line, shared_address(from));
            return;
        }
        const int lines_left = (Z_BY_ROW ? job.row_end : job.column_end) - line;
        const int length_left = (Z_BY_ROW ? job.column_end : job.row_end) - along;
        const int pitch = Z_BY_ROW ? job.y.size : job.x.size;
        output_t *corner = job.z + (ulong)line * pitch + along;
        struct __align__(2 * Z_VECTOR) vector_t { ushort elements[Z_VECTOR]; };
        _Pragma("unroll 8") for (uint done = 0; done < 16 * Z_WIDTH; done += 32 * Z_VECTOR) {
            const uint at = member * 16 * Z_WIDTH + done + lane * Z_VECTOR;
            const int down = at / width, across = at % width;
            if (down < lines_left && across < length_left)
                *(vector_t *)(corner + (ulong)down * pitch + across) = *(const vector_t *)(from + offset(down, across));
        }
    }
};
