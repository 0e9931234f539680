// The passes of `partition.py` that go over every entry of a square CSR matrix.
//
// `order` lists the rows part by part, and `firsts` says where each part starts in it. A row's POSITION is its index
// in `order`.

typedef struct { int entry, steps, row, lane_bits; } slice_t;

// Grows each part breadth first, so that few of its entries refer to other parts. A part starts at the free row that
// was seen first, which keeps the rest in one piece. `work` has three zeros for each row.
void grow_parts(int rows, const int *indptr, const int *indices, int parts, int row_weight, int *order, int *firsts,
                int *work) {
    enum { UNSEEN = 0, TAKEN = -1 };
    // Any other mark is the number, from 1, of the last part that queued the row.
    int *marks = work, *queue = work + rows, *seen = work + 2L * rows;
    int taken = 0, seen_count = 0, next_seen = 0, next_row = 0;
    long left = indptr[rows] + (long)row_weight * rows;
    for (int part = 1; part <= parts; part++) {
        const long goal = left - left / (parts - part + 1);
        int head = 0, tail = 0;
        firsts[part - 1] = taken;
        while (left > goal) {
            if (head == tail) {
                while (next_seen < seen_count && marks[seen[next_seen]] == TAKEN) next_seen++;
                while (marks[next_row] == TAKEN) next_row++;
                queue[tail++] = next_seen < seen_count ? seen[next_seen] : next_row;
            }
            const int row = order[taken++] = queue[head++];
            marks[row] = TAKEN, left -= indptr[row + 1] - indptr[row] + row_weight;
            for (int e = indptr[row]; e < indptr[row + 1]; e++) {
                const int other = indices[e];
                if (marks[other] == TAKEN || marks[other] == part) continue;
                if (marks[other] == UNSEEN) seen[seen_count++] = other;
                marks[other] = part, queue[tail++] = other;
            }
        }
    }
    firsts[parts] = rows;
}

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
