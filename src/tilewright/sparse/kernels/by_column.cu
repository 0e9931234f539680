// Bands sorted by column, for CUDA and OpenCL. `format.h` has the layout.
//
// A block keeps its band's sums in shared memory. Its warps take one group each, which makes a batch, and
// a thread STACK entries of it. Neighbouring threads read neighbouring columns of x, however scattered
// the rows' own columns are. If ORDERED, a batch names no slot twice and a barrier ends it; else threads
// add atomically. Three batches are under way at once: one loads its keys, one its values and x, and one adds.

#define GROUP_SIZE (32 * STACK)
#define NO_KEY (~0u)

INLINE void OWN(step)(call_t call, int block, LOCAL char *shared, PARAMETERS) {
    LOCAL item_t *slots = (LOCAL item_t *)shared;
    const band_t band = ((GLOBAL const band_t *)bands)[block];
    const record_t rows = FETCH(blocks, block, 1);
    const int value_bytes = STACK * STORED_BYTES, narrow = IS_NARROW;
    GLOBAL const char *const bases = stream + (size_t)band.offset * UNIT;
    GLOBAL const char *const keys = bases + WHOLE_UNITS(band.groups * 4);
    GLOBAL const char *const stored = keys + (size_t)band.groups * GROUP_SIZE * 4, *const values = VALUES_AT(stored, narrow);
    GLOBAL const fold_t *folds = (GLOBAL const fold_t *)(stored + (size_t)band.groups * 32 * value_bytes);
    const number_t single = single_value(VALUES, dictionary);
    uint base[3], key[3][STACK], value[3][WORDS(STACK * STORED_BYTES)];
    item_t gathered[3][STACK];

#define MINE(first) ((size_t)(first) * 32 + THREAD_ID)
#define COLUMN(ring, r) (base[ring] + (key[ring][r] >> 16))
#define LOAD_KEYS(ring, first)                                                           \
    EACH(r, STACK) key[ring][r] = NO_KEY;                                                \
    base[ring] = 0;                                                                      \
    if ((first) + WARP_ID < band.groups) {                                               \
        load_once(key[ring], keys + MINE(first) * STACK * 4, STACK * 4, call.reading, 0); \
        load_once(base + (ring), bases + ((first) + WARP_ID) * 4, 4, call.reading, 1);    \
    }
#define LOAD_FACTORS(ring, first)                                                                \
    EACH(w, WORDS(value_bytes)) value[ring][w] = 0;                                              \
    if ((first) + WARP_ID < band.groups)                                                         \
        load_values(value[ring], values, MINE(first) * value_bytes, value_bytes, narrow, call, 0); \
    EACH(r, STACK) gathered[ring][r] = key[ring][r] == NO_KEY ? no_item() : read_item(call, call.x + COLUMN(ring, r));

    LOAD_KEYS(0, 0)
    LOAD_KEYS(1, WARPS)
#pragma unroll 4
    for (int slot = THREAD_ID; slot < band.slots; slot += BLOCK) slots[slot] = no_item();
    AWAIT_PREVIOUS();
    LOAD_FACTORS(0, 0)
    BARRIER();
    for (int first = 0; first < band.groups; first += 3 * WARPS) EACH(ring, 3) {
        LOAD_KEYS((ring + 2) % 3, first + (ring + 2) * WARPS)
        LOAD_FACTORS((ring + 1) % 3, first + (ring + 1) * WARPS)
        ISSUE_LOADS();
        item_t sums[STACK];
        EACH(r, STACK) sums[r] = ORDERED && key[ring][r] != NO_KEY ? slots[key[ring][r] & 0xffff] : no_item();
        EACH(r, STACK) if (key[ring][r] != NO_KEY) {
            LOCAL item_t *slot = slots + (key[ring][r] & 0xffff);
            const number_t number = value_of(VALUES, narrow, value[ring], r, dictionary, single);
            sums[r] = plus_product(sums[r], number, gathered[ring][r]);
            if (ORDERED) *slot = sums[r];
            else EACH(i, ITEM_REALS) ADD_ATOMICALLY(LOCAL, slot->at + i, sums[r].at[i]);
        }
        if (ORDERED) BARRIER();
    }
    if (!ORDERED) BARRIER();

    EACH(round, 2) {
        for (int f = THREAD_ID; f < band.folds[round]; f += BLOCK) {
            const fold_t fold = folds[f];
            item_t sum = slots[fold.to];
#pragma unroll 4
            for (int i = 0; i < fold.count; i++) sum = plus(sum, slots[fold.from + i * fold.stride]);
            slots[fold.to] = sum;
        }
        folds += band.folds[round];
        BARRIER();
    }
    const int first_output = blocks_output(rows, block), count = blocks_outputs(rows, block);
#pragma unroll 4
    for (int i = THREAD_ID; i < count; i += BLOCK) {
        const record_t output = FETCH(outputs, first_output + i, 1);
        deliver(call, MODE, PARTIALS, outputs_target(output, first_output + i), 0, slots[i]);
    }
}
