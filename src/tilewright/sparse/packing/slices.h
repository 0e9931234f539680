// Slices: cutting segments into them, choosing each one's columns, and filling the stream.

typedef struct { int first, segments, log_lanes, depth, base, units; } slice_t;

// What all the slices of a part share. `form` is the columns that were asked for; a slice that they do
// not suit gets SHORT, or else WIDE. Depths are padded to `multiple`, and to at least `least`.
// 16-bit columns can also name the `hot_count` columns of `hot`, which rise.
typedef struct {
    int width, stack, segmented, form, multiple, least, on_cpu, hot_count, hot[SHORT_SPAN - ESCAPE];
} shape_t;

enum { MAX_DIAGONALS = 512 };

// Returns the number of slices; none crosses a break. Each segment gets 1 << log_lanes slots or, if that is
// negative, the fewest that keep the slice within `depth`.
int cut_slices(const part_t *part, const shape_t *shape, const int *breaks, int stretches, int log_lanes, int depth,
               slice_t *slices) {
    const int slots = shape->width * shape->stack;
    int count = 0;
    for (int s = 0; s < stretches; s++)
        for (int first = breaks[s], taken; first < breaks[s + 1]; first += taken) {
            const int *lengths = part->lengths + first, left = breaks[s + 1] - first;
            int log = MAX(log_lanes, 0), deepest = 0;
            if (shape->segmented) {
                // An empty segment takes one slot of padding, to have an end.
                for (taken = 0; taken < left && deepest + MAX(lengths[taken], 1) <= depth * slots; taken++)
                    deepest += MAX(lengths[taken], 1);
                slices[count++] = (slice_t){first, taken, 0, (deepest + slots - 1) / slots};
                continue;
            }
            // A segment joins if there is still room after giving every segment the lanes that this one needs.
            for (taken = 0; taken < left; taken++) {
                int needed = log;
                while (log_lanes < 0 && lengths[taken] > (long)depth << needed && 1 << needed < slots) needed++;
                if ((taken + 1) << needed > slots) break;
                log = needed, deepest = MAX(deepest, lengths[taken]);
            }
            // Slots that would stay empty go to the segments that are there.
            while (log_lanes < 0 && taken << (log + 1) <= slots) log++;
            slices[count++] = (slice_t){first, taken, log, (deepest + (1L << log) - 1) >> log};
        }
    return count;
}

// Lists the slice's values of column - slot in rising order. Returns how many, or more than `most`.
static int list_diagonals(const part_t *part, slice_t slice, int most, int *list) {
    int count = 0;
    for (int n = 0; n < slice.segments; n++) {
        const int *columns = part->indices + part->starts[slice.first + n], length = part->lengths[slice.first + n];
        for (int j = 0, at = 0; j < length; j++, at++) {
            while (at < count && list[at] < columns[j] - n) at++;
            if (at < count && list[at] == columns[j] - n) continue;
            if (count == most) return most + 1;
            memmove(list + at + 1, list + at, (count++ - at) * sizeof(int));
            list[at] = columns[j] - n;
        }
    }
    return count;
}

static int gaps_fit_a_byte(const part_t *part, slice_t slice) {
    int widest = 0;
    for (int p = slice.first; p < slice.first + slice.segments && widest < 256; p++) {
        const int *columns = part->indices + part->starts[p];
#pragma omp simd reduction(max : widest)
        for (int j = 1; j < part->lengths[p]; j++) widest = MAX(widest, columns[j] - columns[j - 1]);
    }
    return widest < 256;
}

// The column's position among the hot ones, or -1.
static int hot_position(const shape_t *shape, int column) {
    int at = 0;
    for (int jump = 128; jump; jump /= 2)
        at += at + jump < shape->hot_count && shape->hot[at + jump] <= column ? jump : 0;
    return shape->hot_count && shape->hot[at] == column ? at : -1;
}

typedef struct { size_t values, columns, end; int masked; } sections_t;

static sections_t sections_of(const shape_t *shape, coding_t coding, slice_t slice) {
    const size_t slots = shape->width * shape->stack, depth = slice.depth;
    sections_t at = {shape->segmented ? WHOLE_UNITS(shape->width * 4) : 0,
                     .masked = shape->on_cpu || slice.base == DIAGONALS};
    at.columns = at.values + WHOLE_UNITS(depth * STEP_BYTES(slots, coding.entry_bytes, at.masked));
    const size_t more = slice.base == DELTAS ? slots * 4 : slice.base == DIAGONALS ? depth * 4 : 0;
    at.end = at.columns + WHOLE_UNITS(depth * slots * COLUMN_BYTES(slice.base) + more);
    return at;
}

typedef struct { const shape_t *shape; const coding_t *coding; slice_t *slices; } settle_slice_t;

STEP(settle_slice)(const part_t *part, const void *arguments, long s) {
    const settle_slice_t *job = arguments;
    const shape_t *shape = job->shape;
    const coding_t *coding = job->coding;
    const int slots = shape->width * shape->stack;
    slice_t slice = job->slices[s];
    slice.base = shape->form == WIDE ? WIDE : 0;
    if (shape->form != WIDE && part->columns > SHORT_SPAN) {
        int low = __INT_MAX__, high = -1;
        for (int p = slice.first; p < slice.first + slice.segments; p++) {
            const int *first = part->indices + part->starts[p], *end = first + part->lengths[p];
            while (shape->hot_count && first < end && hot_position(shape, *first) >= 0) first++;
            while (shape->hot_count && first < end && hot_position(shape, end[-1]) >= 0) end--;
            if (first < end) low = MIN(low, *first), high = MAX(high, end[-1]);
        }
        slice.base = high < 0 ? 0 : high - low < (shape->hot_count ? ESCAPE : SHORT_SPAN) ? low : WIDE;
    }
    const int column_bytes = COLUMN_BYTES(slice.base);
    if (shape->form == DELTAS && (long)slice.depth * (column_bytes - 1) > 4 && gaps_fit_a_byte(part, slice))
        slice.base = DELTAS;
    if (shape->form == DIAGONALS && !slice.log_lanes && slice.depth) {
        // They may pad by the bytes that they save, and on the CPU by the cost of a gather too.
        const int value_bytes = MAX(coding->entry_bytes, 2), saved = column_bytes + 6 * shape->on_cpu;
        const int most = MIN((long)slice.depth * (value_bytes + saved) / value_bytes, MAX_DIAGONALS);
        int list[MAX_DIAGONALS];
        const int found = list_diagonals(part, slice, most, list);
        // Every slot reads x, padding or not.
        if (found <= most && list[0] >= 0 && list[found - 1] <= part->columns - slots)
            slice.base = DIAGONALS, slice.depth = found;
    }
    const long padded = MAX((slice.depth + shape->multiple - 1L) / shape->multiple * shape->multiple, shape->least);
    slice.depth = MIN(padded, __INT_MAX__);
    slice.units = MIN(sections_of(shape, *coding, slice).end / UNIT, __INT_MAX__);
    job->slices[s] = slice;
    return 0;
}

// Settles each slice's base, depth and size.
int choose_columns(const part_t *part, const shape_t *shape, const coding_t *coding, slice_t *slices, int count) {
    return IN_PARALLEL(settle_slice, count, shape, coding, slices);
}

static inline void put_column(const shape_t *shape, char *columns, int base, size_t at, int column) {
    if (base == WIDE) ((int *)columns)[at] = column;
    else if (shape->hot_count && (unsigned)(column - base) >= ESCAPE)
        ((unsigned short *)columns)[at] = ESCAPE + hot_position(shape, column);
    else ((unsigned short *)columns)[at] = column - base;
}

static void fill_segmented(const part_t *part, const shape_t *shape, coding_t coding, slice_t slice, sections_t at,
                           char *tile) {
    const int slots = shape->width * shape->stack, each = slice.depth * shape->stack;
    unsigned *marks = memset(tile, 0, at.values);
    for (int i = 0, k = 0; i < slice.segments; i++) {
        const int start = part->starts[slice.first + i], length = part->lengths[slice.first + i];
        for (int j = 0; j < length; j++, k++) {
            const int step = k % each / shape->stack, slot = k / each * shape->stack + k % shape->stack;
            put_value(part, coding, at.masked, tile + at.values, step, slots, slot, start + j);
            put_column(shape, tile + at.columns, slice.base, step * slots + slot, part->indices[start + j]);
        }
        k += !length;
        marks[(k - 1) / each] |= 1u << (k - 1) % each;
    }
    for (unsigned lane = 0, ended = 0, feeding = 0; lane < shape->width; lane++) {
        const int ends = __builtin_popcount(marks[lane]);
        marks[lane] |= ended << 16 | feeding << 26;
        ended += ends, feeding = ends ? 1 : feeding + 1;
    }
}

static void fill_slice(const part_t *whole, const shape_t *shape, coding_t coding, slice_t slice, char *tile) {
    // A copy, which the stores below cannot be taken to change.
    const part_t own = *whole, *part = &own;
    const int width = shape->width, stack = shape->stack, log_width = __builtin_ctz(width);
    const int slots = width * stack, lanes = 1 << slice.log_lanes;
    const sections_t at = sections_of(shape, coding, slice);
    char *values = tile + at.values, *columns = tile + at.columns;
    clear_values(coding, values, at.columns - at.values);
    memset(tile + at.end, 0, (size_t)slice.units * UNIT - at.end);
    memset(columns, shape->on_cpu || slice.base < WIDE ? 0 : 0xff, at.end - at.columns);
    if (shape->segmented) return fill_segmented(part, shape, coding, slice, at, tile);
    if (slice.base == DIAGONALS) list_diagonals(part, slice, MAX_DIAGONALS, (int *)columns);

#define SLOT(n) (((n) & (width - 1)) * stack + ((n) >> log_width))
    for (int i = 0; i < slice.segments; i++) {
        const int start = part->starts[slice.first + i], length = part->lengths[slice.first + i];
        const int *indices = part->indices + start;
        if (slice.base == DIAGONALS) {
            for (int j = 0, step = 0; j < length; j++, step++) {
                while (((int *)columns)[step] != indices[j] - i) step++;
                put_value(part, coding, at.masked, values, step, slots, SLOT(i), start + j);
            }
        } else if (slice.base == DELTAS) {
            const int each = (length + lanes - 1L) >> slice.log_lanes;
            for (int j = 0, n = i * lanes; j < length; n++) {
                int last = ((int *)columns)[SLOT(n)] = indices[j] - 1;
                for (size_t step = 0; step < each && j < length; step++, last = indices[j++]) {
                    put_value(part, coding, at.masked, values, step, slots, SLOT(n), start + j);
                    columns[(4 + step) * slots + SLOT(n)] = indices[j] - last;
                }
            }
        } else {
            for (int j = 0; j < length; j++) {
                const size_t step = j >> slice.log_lanes;
                const int slot = SLOT(i * lanes + (j & (lanes - 1)));
                put_value(part, coding, at.masked, values, step, slots, slot, start + j);
                put_column(shape, columns, slice.base, step * slots + slot, indices[j]);
            }
        }
    }
}

typedef struct {
    const shape_t *shape;
    coding_t coding;
    const slice_t *slices;
    const long *offsets;
    char *stream;
} fill_tile_t;

STEP(fill_tile)(const part_t *part, const void *arguments, long s) {
    const fill_tile_t *job = arguments;
    fill_slice(part, job->shape, job->coding, job->slices[s], job->stream + job->offsets[s] * UNIT);
    return 0;
}

int fill_slices(const part_t *part, const shape_t *shape, const coding_t *coding, const slice_t *slices,
                const long *offsets, int count, char *stream) {
    return IN_PARALLEL(fill_tile, count, shape, *coding, slices, offsets, stream);
}
