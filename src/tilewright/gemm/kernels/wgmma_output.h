// The Hopper kernel's way from a warp's sums to Z.

// A job's extras. Its vectors are fetched as it begins. Those along Z's columns then go through shared memory, where
// each warpgroup has its own copy.
struct Extras {
    epilogue_t epilogue;
    float *shared;
    int barrier;
    uint of_rows[OPERANDS + 1][STRIPS][2], of_columns[OPERANDS + 1][PARTS(TILE_N, 128)];
    float row_values[OPERANDS + 1][STRIPS][2];
    // The job's group, and the corner of this thread's sums.
    int group, row, column;

    __device__ __forceinline__ uint fetch(int extra, int z_row, int z_column) const {
        return fetch_extra(epilogue, extra, group, SWAP ? z_column : z_row, SWAP ? z_row : z_column);
    }

    // `first_row` is the warp's.
    __device__ __forceinline__ void fetch(const job_t &job, int first_row) {
        group = job.group, row = first_row + THREAD_ID % 32 / 4, column = job.column + THREAD_ID % 4 * 2;
        UNROLLED for (int extra = 0; extra < OPERANDS; extra++) {
            if (is_along_rows(extra)) UNROLLED for (int i = 0; i < 2 * STRIPS; i++)
                of_rows[extra][i / 2][i % 2] = fetch(extra, row + i / 2 * 64 + i % 2 * 8, 0);
            if (is_along_columns(extra)) UNROLLED for (int i = 0; i < PARTS(TILE_N, 128); i++)
                of_columns[extra][i] = fetch(extra, 0, job.column + 128 * i + THREAD_ID % 128);
        }
    }

    __device__ __forceinline__ void share() {
        UNROLLED for (int extra = 0; extra < OPERANDS; extra++)
            if (is_along_rows(extra)) UNROLLED for (int i = 0; i < 2 * STRIPS; i++)
                row_values[extra][i / 2][i % 2] = extra_of(epilogue, extra, of_rows[extra][i / 2][i % 2]);
        if (!COLUMN_EXTRAS) return;
        if (PERSISTENT) asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
        UNROLLED for (int extra = 0; extra < OPERANDS; extra++)
            if (is_along_columns(extra)) UNROLLED for (int i = 0; i < PARTS(TILE_N, 128); i++)
                if (128 * i + THREAD_ID % 128 < TILE_N)
                    shared[along_columns(extra) * TILE_N + 128 * i + THREAD_ID % 128] = extra_of(epilogue, extra, of_columns[extra][i]);
        asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
    }

    // For a strip's i-th sum. Sums come in pairs of columns, of which the odd are 8 rows down, and each two 8 columns along.
    __device__ __forceinline__ float value(int extra, int strip, int i) const {
        if (is_along_rows(extra)) return row_values[extra][strip][i / 2 % 2];
        if (!is_along_columns(extra))
            return extra_of(epilogue, extra, fetch(extra, row + 64 * strip + i / 2 % 2 * 8, column + i / 4 * 8 + i % 2));
        const float2 both = ((const float2 *)(shared + along_columns(extra) * TILE_N))[i / 4 * 4 + THREAD_ID % 4];
        return i % 2 ? both.y : both.x;
    }

    __device__ __forceinline__ result_t result(const sum_t (&sums)[STRIPS][SUMS], int strip, int i) const {
#if EPILOGUE
#define OWN_SUM(which) AS_FLOAT(sums[strip][i + which])
#define OWN_VALUE(extra, which) value(extra, strip, i + which)
        const float done = APPLY_EPILOGUE(OWN_SUM, OWN_VALUE);
        return is_past_groups(epilogue, group) ? 0 : done;
#else
        return sums[strip][i];
#endif
    }

    // A strip's i-th pair of results, which lie as its sums would if it were Z_N wide. All of the warp must call it.
    __device__ __forceinline__ pair_t pair(const sum_t (&sums)[STRIPS][SUMS], int strip, int i) const {
        if (PAIR == 1) return {result(sums, strip, 2 * i), result(sums, strip, 2 * i + 1)};
        // Of 8 results in a row, the four threads have the q-th and the one 4 further, and each wants two neighbours.
        const int q = THREAD_ID % 4, first = i / 2 * 8 + i % 2 * 2, source = q % 2 * 2 + q / 2;
        const result_t near = result(sums, strip, first), far = result(sums, strip, first + 4);
        const result_t one = __shfl_sync(~0u, q % 2 ? far : near, source, 4);
        const result_t other = __shfl_sync(~0u, q % 2 ? near : far, source ^ 1, 4);
        return {q < 2 ? one : other, q < 2 ? other : one};
    }

    // Stores a warp's results where a gated pair is two of Z's rows, and so in two threads. Each takes one of their columns.
    __device__ __forceinline__ void store_gated_rows(const job_t &job, const sum_t (&sums)[STRIPS][SUMS]) const {
#if EPILOGUE && GATED
        const bool is_odd = row % 2;
        const auto traded = [&](float low, float high) {
            const float other = __shfl_xor_sync(~0u, is_odd ? low : high, 4);
            return is_odd ? float2{other, high} : float2{low, other};
        };
        UNROLLED for (int strip = 0; strip < STRIPS; strip++)
            UNROLLED for (int i = 0; i < SUMS; i += 2) {
                const float2 gate = traded(AS_FLOAT(sums[strip][i]), AS_FLOAT(sums[strip][i + 1]));
                float2 values[OPERANDS + 1];
                UNROLLED for (int extra = 0; extra < OPERANDS; extra++)
                    values[extra] = traded(value(extra, strip, i), value(extra, strip, i + 1));
#define TRADED_SUM(which) (which ? gate.y : gate.x)
#define TRADED_VALUE(extra, which) (which ? values[extra].y : values[extra].x)
                const float done = APPLY_EPILOGUE(TRADED_SUM, TRADED_VALUE);
                store_one(stored_as(job), (row + 64 * strip + i / 2 % 2 * 8) / 2, column + i / 4 * 8 + is_odd,
                          is_past_groups(epilogue, group) ? 0 : done);
            }
#endif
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

    __device__ __forceinline__ void take(const sum_t (&sums)[STRIPS][SUMS], const Extras &extras, int box) {
        UNROLLED for (int i = 0; i < Z_WIDTH / 4; i++) {
            const pair_t pair = extras.pair(sums, box * Z_WIDTH / Z_N, box * Z_WIDTH % Z_N / 4 + i);
            pairs[box][i] = narrow_pair(pair.low, pair.high);
        }
    }

    // Through the team's own few buffers, in turn.
    __device__ __forceinline__ void store(int box) {
        if (GROUPED && job.column + box * Z_WIDTH % Z_N >= job.column_end) return;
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
        const int box_row = job.row + box * Z_WIDTH / Z_N * 64, box_column = job.column + box * Z_WIDTH % Z_N;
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
