// The passes of `partition.py` that go over every entry of a square CSR matrix.
//
// `order` lists the rows part by part, and `firsts` says where each part starts in it. A row's POSITION is its index
// in `order`.

typedef struct { int entry, steps, row, lane_bits; } slice_t;

// Lists for each part the positions outside it that its entries refer to, each once. `marks` has a zero for each row.
void find_halos(const int *indptr, const int *indices, int parts, const int *order, const int *firsts,
                const int *positions, int *halos, int *halo_firsts, int *marks) {
    int count = 0;
    for (int part = 0; part < parts; part++) {
        halo_firsts[part] = count;
        for (int at = firsts[part]; at < firsts[part + 1]; at++) marks[order[at]] = part + 1;
        for (int at = firsts[part]; at < firsts[part + 1]; at++)
            for (int e = indptr[order[at]]; e < indptr[order[at] + 1]; e++)
                if (marks[indices[e]] != part + 1) marks[indices[e]] = part + 1, halos[count++] = positions[indices[e]];
    }
    halo_firsts[parts] = count;
}

// Cuts each part's rows, whose `lengths` fall, into slices for 32 threads. A row gets more lanes until it needs at
// most `steps` steps. A slice's `entry` and `row` count from the start of its part.
void cut_slices(const int *lengths, int parts, const int *firsts, int steps, int max_lane_bits, slice_t *slices,
                int *slice_firsts, int *entry_firsts) {
    int count = 0;
    entry_firsts[0] = 0;
    for (int part = 0; part < parts; part++) {
        int entry = 0;
        slice_firsts[part] = count;
        for (int at = firsts[part]; at < firsts[part + 1];) {
            int bits = 0;
            while (bits < max_lane_bits && lengths[at] > steps << bits) bits++;
            const slice_t slice = {entry, (lengths[at] + (1 << bits) - 1) >> bits, at - firsts[part], bits};
            slices[count++] = slice, entry += 32 * slice.steps, at += 32 >> bits;
        }
        entry_firsts[part + 1] = entry_firsts[part] + entry;
    }
    slice_firsts[parts] = count;
}

// Gives each entry its place in a slice. There `sources` gets its index in the matrix, and `columns` its column as the
// part knows it: the part's own rows come first, and then its halo. `local` has room for a number for each row.
void fill_slices(const int *indptr, const int *indices, int parts, const int *order, const int *firsts,
                 const int *halos, const int *halo_firsts, const slice_t *slices, const int *slice_firsts,
                 const int *entry_firsts, int *sources, unsigned short *columns, unsigned short *local) {
    for (int part = 0; part < parts; part++) {
        const int *own = order + firsts[part], rows = firsts[part + 1] - firsts[part];
        for (int i = 0; i < rows; i++) local[own[i]] = i;
        for (int h = halo_firsts[part]; h < halo_firsts[part + 1]; h++) local[order[halos[h]]] = rows + h - halo_firsts[part];
        for (const slice_t *slice = slices + slice_firsts[part]; slice < slices + slice_firsts[part + 1]; slice++) {
            const int bits = slice->lane_bits;
            for (int i = 0; i < 32 >> bits && slice->row + i < rows; i++) {
                const int row = own[slice->row + i], first = entry_firsts[part] + slice->entry + (i << bits);
                for (int j = 0, e = indptr[row]; e < indptr[row + 1]; j++, e++) {
                    const int to = first + 32 * (j >> bits) + (j & ((1 << bits) - 1));
                    sources[to] = e, columns[to] = local[indices[e]];
                }
            }
        }
    }
}
