// The operators on a whole matrix: sorting, panels, splits, dense blocks, and groups of segments.

typedef struct { const int *keys, *breaks; int *order; } sort_stretch_t;

STEP(sort_stretch)(const part_t *part, const void *arguments, long s) {
    const sort_stretch_t job = *(const sort_stretch_t *)arguments;
    const int first = job.breaks[s], end = job.breaks[s + 1];
    int top = 0;
    for (int p = first; p < end; p++) top = MAX(top, job.keys[p]);
    int *next = calloc(top + 1L, sizeof(int));
    if (!next) return 1;
    for (int p = first; p < end; p++) next[job.keys[p]]++;
    for (int key = top, at = first; key >= 0; key--) {
        const int count = next[key];
        next[key] = at, at += count;
    }
    for (int p = first; p < end; p++) job.order[next[job.keys[p]]++] = p;
    free(next);
    return 0;
}

// A stable counting sort of each stretch between breaks, highest key first. Returns 1 if memory runs out.
int sort_segments(const part_t *part, const int *keys, const int *breaks, int stretches, int *order) {
    return IN_PARALLEL(sort_stretch, stretches, keys, breaks, order);
}

typedef struct { const int *bounds; int panels, *starts, *lengths; } cut_segment_t;

STEP(cut_segment)(const part_t *part, const void *arguments, long p) {
    const cut_segment_t job = *(const cut_segment_t *)arguments;
    int at = part->starts[p];
    const int end = at + part->lengths[p];
    for (long k = 0; k < job.panels; k++) {
        const int start = at, bound = job.bounds[k + 1];
        while (end - at > 16 && part->indices[at + 16] < bound) at += 16;
        while (at < end && part->indices[at] < bound) at++;
        job.starts[k * part->segments + p] = start, job.lengths[k * part->segments + p] = at - start;
    }
    return 0;
}

// The stretch of segment p in panel k becomes segment k * segments + p. Panel k ends before column bounds[k + 1].
int cut_panels(const part_t *part, const int *bounds, int panels, int *starts, int *lengths) {
    return IN_PARALLEL(cut_segment, part->segments, bounds, panels, starts, lengths);
}

typedef struct { const int *ranks; int lowest, *indices; real *values; int *chosen; } split_segment_t;

STEP(split_segment)(const part_t *part, const void *arguments, long p) {
    const split_segment_t job = *(const split_segment_t *)arguments;
    const size_t size = part->numbers * part->reals;
    const int start = part->starts[p], end = start + part->lengths[p];
    const int *rank = job.lowest ? job.ranks + job.lowest - part->targets[p] : job.ranks;
    int count = 0;
    for (int e = start; e < end; e++) count += rank[part->indices[e]] >= 0;
    for (int e = start, first = start, second = start + count; e < end; e++) {
        const int column = part->indices[e], to = rank[column] >= 0 ? first++ : second++;
        job.indices[to] = rank[column] >= 0 && !job.lowest ? rank[column] : column;
        for (size_t i = 0; i < size; i++) job.values[to * size + i] = part->values[e * size + i];
    }
    job.chosen[p] = count;
    return 0;
}

// Copies each segment with its chosen entries first, and counts those. An entry's rank is that of its
// column, which then replaces the column; or with `lowest` rows, that of its diagonal. Negative is not chosen.
int split_entries(const part_t *part, const int *ranks, int lowest, int *indices, real *values, int *chosen) {
    return IN_PARALLEL(split_segment, part->segments, ranks, lowest, indices, values, chosen);
}

typedef struct { int height, breadth, stride, *counts; const int *starts; int *indices; real *values; } merge_row_t;

STEP(merge_row)(const part_t *part, const void *arguments, long b) {
    const merge_row_t job = *(const merge_row_t *)arguments;
    const int reals = part->reals, breadth = job.breadth, size = job.height * breadth * reals;
    const int first = b * job.stride * job.height, rows = MIN(job.height, part->segments - first);
    int at[6], end[6];
    for (int h = 0; h < rows; h++) at[h] = part->starts[first + h], end[h] = at[h] + part->lengths[first + h];
    for (int made = 0;; made++) {
        int low = __INT_MAX__;
        for (int h = 0; h < rows; h++) low = at[h] < end[h] ? MIN(low, part->indices[at[h]]) : low;
        if (low == __INT_MAX__) {
            job.counts[b] = made;
            return 0;
        }
        low = MIN(low, part->columns - breadth);
        real *block = job.starts ? job.values + (size_t)(job.starts[b] + made) * size : NULL;
        if (block) job.indices[job.starts[b] + made] = low;
        for (int i = 0; block && i < size; i++) block[i] = -0.0;
        for (int h = 0; h < rows; h++)
            for (; at[h] < end[h] && part->indices[at[h]] < low + breadth; at[h]++)
                for (int r = 0; block && r < reals; r++)
                    block[(h * breadth + part->indices[at[h]] - low) * reals + r] =
                        part->values[(size_t)at[h] * reals + r] + (real)0;
    }
}

// Goes through the height x breadth blocks of every `stride`-th row of blocks, and counts each row's.
// Given `starts`, it also stores them: the first column, and the numbers row by row. A block that would
// reach past the last column starts further left.
int merge_blocks(const part_t *part, int height, int breadth, int stride, int *counts, const int *starts, int *indices,
                 real *values) {
    const long count = (part->segments + (long)height * stride - 1) / ((long)height * stride);
    return IN_PARALLEL(merge_row, count, height, breadth, stride, counts, starts, indices, values);
}

// Groups segments, never across a break, for as long as two running totals stay within their limits.
// totals[p] is the sum before segment p. Writes each group's first segment and the end, and returns the groups.
int cut_groups(const part_t *part, const long *totals, const long *other_totals, const long *limits, const int *breaks,
               int stretches, int *firsts) {
    int count = 0;
    for (int s = 0; s < stretches; s++)
        for (long first = breaks[s], end; first < breaks[s + 1]; first = end) {
#define FITS(end)                                                          \
    ((end) <= breaks[s + 1] && totals[end] - totals[first] <= limits[0] && \
     other_totals[end] - other_totals[first] <= limits[1])
            long jump = 1;
            for (end = first + 1; FITS(end + jump); jump *= 2) end += jump;
            while (jump /= 2) end += FITS(end + jump) ? jump : 0;
            firsts[count++] = first;
        }
    firsts[count] = part->segments;
    return count;
}
