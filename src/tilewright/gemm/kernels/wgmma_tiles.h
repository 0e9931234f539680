// The Hopper kernel's input tiles: how TMA puts one in shared memory, and how wgmma finds it there.
//
// A tile of `extent` rows or columns is cut into slabs of `width` elements of every line, each in the swizzle of
// that width. It is loaded in boxes of `box_lines` lines by `sharers` blocks. The map has two axes; or a third for
// the matrices of a sliced B or a batch; or for a layout in blocks five: a block's two, their two, and the matrices.

template <int extent, int width, int box_lines, int sharers, bool several, bool along_k, int piece, int group, bool>
struct Staged {
    static constexpr int lines = along_k ? extent : TILE_K, slabs = (along_k ? TILE_K : extent) / width;
    static constexpr int line_bytes = ITEM * width, slab_bytes = lines * line_bytes, axes = group ? 5 : 2 + several;

    // Calls act(corner, offset in the tile) for this block's boxes of the tile at `start` and `depth`,
    // as far as its first `wanted` lines.
    template <class Act> INLINE void boxes(int start, int depth, int matrix, int wanted, int sharer, Act act) {
        UNROLLED for (int slab = 0; slab < slabs; slab++)
            UNROLLED for (int box = 0; box < lines / box_lines / sharers; box++) {
                const int within = (box * sharers + sharer) * box_lines, offset = slab * slab_bytes + within * line_bytes;
                if (wanted < lines && within >= wanted) break;
                const uint along = (along_k ? depth : start) + slab * width, line = (along_k ? start : depth) + within;
                if constexpr (group) act({along % piece, line % group, line / group, along / piece, uint(several * matrix)}, offset);
                else act({along, line, uint(matrix)}, offset);
            }
    }

    INLINE void load(const map_t &map, int start, int depth, int matrix, int sharer, ushort ranks, uint to, uint barrier,
                     bool once, int wanted = lines) {
        boxes(start, depth, matrix, wanted, sharer, [&](corner_t corner, int offset) {
            if (sharers > 1) multicast_box<axes>(map, corner, to + offset, barrier, ranks);
            else load_box<axes>(map, corner, to + offset, barrier, once);
        });
    }

    INLINE void prefetch(const map_t &map, int start, int depth, int matrix, int sharer) {
        boxes(start, depth, matrix, lines, sharer, [&](corner_t corner, int) { prefetch_box<axes>(map, corner); });
    }

    INLINE constexpr int offset(int start, int depth) {
        const int along = along_k ? depth : start, line = along_k ? start : depth;
        return along / width * slab_bytes + line * line_bytes + along % width * ITEM;
    }

    // From the low end: the address and the strides between slabs and between eights of lines, each in units
    // of 16 bytes; and the swizzle.
    INLINE ulong descriptor(uint sixteens) {
        constexpr uint swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
        constexpr uint slabs_apart = along_k ? 1 : slab_bytes / 16, eights_apart = 8 * line_bytes / 16;
        return (ulong)(swizzle << 30 | eights_apart) << 32 | (sixteens + (slabs_apart << 16));
    }
};

typedef Staged<TILE_M, X_WIDTH, X_BOX_LINES, CLUSTER_N, SCHEDULER == BATCHED || (SCHEDULER == SLICED && SWAP), LAYOUT(X)> x_tile;
typedef Staged<TILE_N, Y_WIDTH, Y_BOX_LINES, CLUSTER_M, SCHEDULER == BATCHED || (SCHEDULER == SLICED && !SWAP), LAYOUT(Y)> y_tile;

// An XOperand is a warpgroup's rows of X for the next STEP_K of a stage, as the instruction takes them.
#if WEIGHT_BITS
// Quantized weights are X, and a stage has their whole blocks. Past k the last is repeated, and meets zeros.
INLINE void load_weights(const job_t &job, int depth, uint to, uint barrier) {
    UNROLLED for (int i = 0; i < TILE_M; i += BLOCK_COLUMNS)
        UNROLLED for (int l = 0; l < TILE_K; l += BLOCK_K, to += WEIGHT_BYTES)
            load_bytes(weight_block(job.x, job.row + i, depth + l), WEIGHT_BYTES, to, barrier, STREAMS_X);
}

constexpr bool SCALES_SUMS = WARP_MMA && X_TYPE == BF16 && !WEIGHT_ZEROS;

struct XOperand {
    uint fragments[STRIPS][STEP_K / DEPTH][4];
    float powers[STRIPS][STEP_K / DEPTH][2];

    __device__ __forceinline__ XOperand(const char *stage, int first_row, int first) {
        UNROLLED for (int step = 0; step < STEP_K / DEPTH; step++)
            UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
                const int l = first + step * DEPTH, block = (first_row / 64 + strip) * (TILE_K / BLOCK_K) + l / BLOCK_K;
                const char *from = stage + block * WEIGHT_BYTES;
                const int column = THREAD_ID % 128 / 32 * 16;
                if (SCALES_SUMS) significand_fragments(fragments[strip][step], powers[strip][step], from, column, l % BLOCK_K);
                else weight_fragments(fragments[strip][step], from, column, l % BLOCK_K);
            }
    }

    __device__ __forceinline__ const uint *at(int strip, int depth) const { return fragments[strip][depth % STEP_K / DEPTH]; }
};
#else
struct XOperand {
    uint sixteens;

    __device__ __forceinline__ ulong at(int strip, int depth) const {
        return x_tile::descriptor(sixteens + x_tile::offset(64 * strip, depth) / 16);
    }
};
#endif
