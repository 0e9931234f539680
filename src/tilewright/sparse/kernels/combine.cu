// The second pass, for CUDA and OpenCL: each output is the sum of some partial sums, in a fixed order.
//
// Neighbouring lanes take neighbouring outputs, EACH_THREAD each. WAYS lanes share one, and meet in
// shared memory. An output of no partial sums only scales y by beta.

INLINE void OWN(step)(call_t call, int block, LOCAL char *shared, PARAMETERS) {
    const int across = BLOCK / GROUP / WAYS, way = THREAD_ID / GROUP / across;
    const int first = block * across * EACH_THREAD + THREAD_ID / GROUP % across;
    record_t records[EACH_THREAD];
    item_t sums[EACH_THREAD];
    int counts[EACH_THREAD], most = 0;
    EACH(e, EACH_THREAD) records[e] = FETCH(outputs, first + e * across, first + e * across < output_count);
    EACH(e, EACH_THREAD) {
        counts[e] = first + e * across < output_count ? outputs_count(records[e], first + e * across) : 0;
        sums[e] = no_item(), most = max(most, counts[e]);
    }
    AWAIT_PREVIOUS();
    for (int p = way; p < most; p += 4 * WAYS) {
        item_t loaded[4][EACH_THREAD];
        EACH(u, 4) EACH(e, EACH_THREAD) {
            const uint index = outputs_first(records[e], first + e * across) + (uint)(p + u * WAYS) * stride;
            loaded[u][e] = p + u * WAYS < counts[e] ? *PARTIAL(call, index) : no_item();
        }
        EACH(u, 4) EACH(e, EACH_THREAD) sums[e] = plus(sums[e], loaded[u][e]);
    }
    if (WAYS > 1) {
        LOCAL item_t *exchange = (LOCAL item_t *)shared;
        exchange[THREAD_ID] = sums[0];
        BARRIER();
        for (int other = 1; other < (way ? 0 : WAYS); other++)
            sums[0] = plus(sums[0], exchange[THREAD_ID + other * across * GROUP]);
    }
    EACH(e, EACH_THREAD)
        if (!way && first + e * across < output_count)
            deliver(call, MODE, PARTIALS, outputs_target(records[e], first + e * across), 0, sums[e]);
}
