// The upper triangle of a symmetric matrix, as whole diagonals or as blocks. The part is all of a square, real matrix.

// Lists the offsets of the upper triangle's diagonals in rising order, from 0. Returns how many, or 0 if there are
// more than `most`.
int list_upper_diagonals(const part_t *part, int most, int *offsets) {
    int count = 1;
    offsets[0] = 0;
    for (int row = 0; row < part->segments; row++) {
        const int *columns = part->indices + part->starts[row];
        for (int j = 0, at = 0; j < part->lengths[row]; j++) {
            const int offset = columns[j] - row;
            while (at < count && offsets[at] < offset) at++;
            if (offset < 0 || (at < count && offsets[at] == offset)) continue;
            if (count == most) return 0;
            memmove(offsets + at + 1, offsets + at, (count++ - at) * sizeof(int));
            offsets[at] = offset;
        }
    }
    return count;
}

// Whether each entry has one across the diagonal, and with `in_values` an equal one. Going down the rows meets
// those of a column in order, so `unmatched` only has to hold each row's next entry.
int is_symmetric(const part_t *part, int in_values, int *unmatched) {
    const int *columns = part->indices;
    for (int row = 0; row < part->segments; row++) {
        const int end = part->starts[row] + part->lengths[row];
        int e = part->starts[row];
        for (; e < end && columns[e] < row; e++) {
            const int above = columns[e], mirror = unmatched[above]++;
            if (mirror == part->starts[above] + part->lengths[above]) return 0;
            if (columns[mirror] != row || (in_values && part->values[mirror] != part->values[e])) return 0;
        }
        unmatched[row] = e + (e < end && columns[e] == row);
    }
    for (int row = 0; row < part->segments; row++)
        if (unmatched[row] != part->starts[row] + part->lengths[row]) return 0;
    return 1;
}

typedef struct { const int *offsets; int count, pitch; real *diagonals; } fill_upper_row_t;

STEP(fill_upper_row)(const part_t *part, const void *own, long row) {
    const fill_upper_row_t *job = own;
    const int end = part->starts[row] + part->lengths[row];
    int e = part->starts[row];
    while (e < end && part->indices[e] < row) e++;
    for (int k = 0; k < job->count; k++) {
        const int is_entry = e < end && part->indices[e] - row == job->offsets[k];
        job->diagonals[(size_t)k * job->pitch + row] = is_entry ? part->values[e++] + (real)0 : (real)-0.0;
    }
    return 0;
}

int fill_triangle(const part_t *part, const int *offsets, int count, int pitch, real *diagonals) {
    return IN_PARALLEL(fill_upper_row, part->segments, offsets, count, pitch, diagonals);
}

typedef struct { int side, *counts; const int *starts; int *nodes; real *values; } merge_upper_row_t;

STEP(merge_upper_row)(const part_t *part, const void *own, long node) {
    const merge_upper_row_t job = *(const merge_upper_row_t *)own;
    const int side = job.side, first = node * side;
    int at[6], end[6], made = 0;
    for (int h = 0; h < side; h++) {
        at[h] = part->starts[first + h], end[h] = at[h] + part->lengths[first + h];
        while (at[h] < end[h] && part->indices[at[h]] < first) at[h]++;
    }
    for (int low = first; low < __INT_MAX__; made++) {
        const int column = low / side * side;
        real *block = job.values ? job.values + (size_t)(job.starts[node] + made) * side * side : NULL;
        if (job.starts) job.nodes[job.starts[node] + made] = low / side;
        for (int i = 0; block && i < side * side; i++) block[i] = -0.0;
        low = __INT_MAX__;
        for (int h = 0; h < side; h++) {
            for (; at[h] < end[h] && part->indices[at[h]] < column + side; at[h]++)
                if (block) block[h * side + part->indices[at[h]] - column] = part->values[at[h]] + (real)0;
            if (at[h] < end[h]) low = MIN(low, part->indices[at[h]]);
        }
    }
    job.counts[node] = made;
    return 0;
}

// Counts the side x side blocks that each node has in the upper triangle; that on the diagonal always counts. Given
// `starts`, it also stores each one's other node; and given `values`, its numbers row by row.
int merge_upper_blocks(const part_t *part, int side, int *counts, const int *starts, int *nodes, real *values) {
    return IN_PARALLEL(merge_upper_row, part->segments / side, side, counts, starts, nodes, values);
}
