// A matrix with a symmetric pattern from the SIDE x SIDE blocks of its upper triangle, for CUDA and OpenCL.
//
// A node is SIDE rows. It has a link for each of its blocks, from `starts[node]` on: the block's first column, and
// where its numbers start in the stream. A block left of the diagonal is an earlier node's, transposed, and so comes
// from the L2 cache. `format.h` says when it is read from the second triangle, `pitch` numbers further on.
//
// SIDE x SIDE threads take a node, one for each number of a block, with UNROLL blocks in flight. Shared memory holds
// their sums, and the links of all the thread block's nodes. GAPS: whether blocks have padding inside.

#define NODES (BLOCK / (SIDE * SIDE))

// It is the first to leave the L1 cache, which then keeps more of x.
INLINE number_t OWN(read_value)(GLOBAL const number_t *from) {
#if CAPABILITY >= 70 && REAL_BYTES == 8
    number_t value;
    asm volatile("ld.global.L1::evict_first.f64 %0, [%1];" : "=d"(value.at[0]) : "l"(from));
    return value;
#else
    return *from;
#endif
}

INLINE void OWN(step)(call_t call, int block, LOCAL char *shared, PARAMETERS) {
    const int slot = THREAD_ID / (SIDE * SIDE), down = THREAD_ID / SIDE % SIDE, across = THREAD_ID % SIDE;
    const uint node = (uint)block * NODES + slot, first_row = node * SIDE;
    const int is_live = slot < NODES && first_row < call.rows;
    const int begin = is_live ? ((GLOBAL const int *)starts)[node] : 0;
    int left = is_live ? ((GLOBAL const int *)starts)[node + 1] - begin : 0;
    const uint upright = down * SIDE + across, transposed = across * SIDE + down + (IS_FULL(flag) ? pitch : 0);

    const int first = ((GLOBAL const int *)starts)[block * NODES];
    const int count = ((GLOBAL const int *)starts)[min((uint)(block + 1) * NODES, call.rows / SIDE)] - first;
    LOCAL item_t *sums = (LOCAL item_t *)shared;
    LOCAL uint2 *staged = (LOCAL uint2 *)(sums + BLOCK);
    _Pragma("unroll 2") for (int i = THREAD_ID; i < count; i += BLOCK) {
        uint words[2];
        load_once(words, links + (size_t)(first + i) * 8, 8, call.reading, 0);
        staged[i].x = words[0], staged[i].y = words[1];
    }
    AWAIT_PREVIOUS();
    BARRIER();

    item_t sum = no_item();
    _Pragma("unroll 1") for (int next = begin - first; left > 0; left -= UNROLL, next += UNROLL) {
        number_t values[UNROLL];
        item_t items[UNROLL];
        EACH(u, UNROLL) if (u < left) {
            const uint2 link = staged[next + u];
            const uint column = link.x, at = link.y + (column < first_row ? transposed : upright);
            values[u] = OWN(read_value)((GLOBAL const number_t *)stream + at);
            items[u] = read_item(call, call.x + (column + across));
        }
        ISSUE_LOADS();
        EACH(u, UNROLL) if (u < left && !(GAPS && is_padding(values[u]))) sum = plus_product(sum, values[u], items[u]);
    }

    sums[THREAD_ID] = sum;
    BARRIER();
    const uint row = (uint)block * NODES * SIDE + THREAD_ID;
    if (THREAD_ID < NODES * SIDE && row < call.rows) {
        sum = no_item();
        EACH(i, SIDE) sum = plus(sum, sums[THREAD_ID * SIDE + i]);
        deliver(call, SET, 0, row, 0, sum);
    }
}
