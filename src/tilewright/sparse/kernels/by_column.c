// Bands sorted by column, on the CPU. `format.h` has the layout.
//
// A thread takes a band, whose sums stay in its cache while x is read once from left to right.
// A group is 32 entries, and no row has further slots.

static void OWN(step)(call_t call, int first, int end, char *local, PARAMETERS) {
    item_t *restrict slots = (item_t *)local;
    for (int block = first; block < end; block++) {
        const band_t band = ((const band_t *)bands)[block];
        const int *bases = (const int *)(stream + (size_t)band.offset * UNIT);
        const uint *keys = (const uint *)((const char *)bases + WHOLE_UNITS(band.groups * 4));
        const char *values = (const char *)(keys + (size_t)band.groups * 32);
        for (int slot = 0; slot < band.slots; slot++) slots[slot] = no_item();
        for (size_t at = 0; at < (size_t)band.groups * 32; at += 32) {
            const number_t *x = call.x + bases[at / 32];
            for (size_t e = at; e < at + 32 && keys[e] != ~0u; e++)
                slots[keys[e] & 0xffff] = plus_product(slots[keys[e] & 0xffff], value_of(VALUES, values, e, dictionary),
                                                       read_item(call, x + (keys[e] >> 16)));
        }
        const int output = READ(blocks, output, block);
        for (int i = 0; i < READ(blocks, outputs, block); i++)
            deliver(call, MODE, PARTIALS, READ(outputs, target, output + i), 0, slots[i]);
    }
}
