// Bands: entries sorted by column, then dealt into batches that each name a slot at most once.
//
// A block takes a batch at a time, with a barrier between, so its threads add into shared memory
// with no atomics and in a fixed order. An entry whose slots are all taken waits for a later batch.

// A batch is `warps` groups of width x stack entries. If not `ordered`, slots may repeat in it.
// A band may use `slots` slots, and pad its entries by `padding` times.
typedef struct { int width, stack, warps, ordered, slots, padding; } batching_t;

typedef struct { int column, entry, at; unsigned short segment, copy; } entry_t;
typedef struct { int batch, used, copies, further; } segment_t;
typedef struct { int filled, base; } batch_t;

enum { RADIX_BITS = 11, SHORT_FOLD = 8 };
enum { NO_MEMORY = 1, TOO_PADDED = 2 };

// A stable radix sort. Returns which of the two arrays holds the result.
static entry_t *sort_by_column(entry_t *entries, entry_t *spare, int count, int low, int high) {
    for (int shift = 0; shift < 31 && (high - low) >> shift; shift += RADIX_BITS) {
        int next[(1 << RADIX_BITS) + 1] = {0};
#define DIGIT(e) ((entries[e].column - low) >> shift & ((1 << RADIX_BITS) - 1))
        for (int e = 0; e < count; e++) next[DIGIT(e) + 1]++;
        for (int digit = 0; digit < 1 << RADIX_BITS; digit++) next[digit + 1] += next[digit];
        for (int e = 0; e < count; e++) spare[next[DIGIT(e)]++] = entries[e];
        entry_t *const sorted = spare;
        spare = entries, entries = sorted;
    }
    return entries;
}

// Gives each entry its position and its copy of the segment's slot. Returns the groups, or -1 past `most` batches.
static int deal(batching_t how, entry_t *entries, int count, segment_t *segments, int spare_slots, batch_t *batches,
                int most) {
    const int group = how.width * how.stack, size = group * how.warps, last_batch = (count - 1) / size;
    int open = 0, groups = 0;
    for (entry_t *entry = entries; entry < entries + count; entry++) {
        segment_t *segment = segments + entry->segment;
        int b = how.ordered ? MAX(open, segment->batch) : open;
        if (how.ordered && b == segment->batch && segment->used == segment->copies) {
            // At the end a new slot costs less than a batch that is nearly empty.
            if (b >= last_batch && spare_slots > 0) segment->copies++, spare_slots--;
            else b++;
        }
        for (;; b++) {
            if (b >= most) return -1;
            if (entry->column - batches[b].base >= SHORT_SPAN)
                batches[b].filled = (batches[b].filled + group - 1) & -group;
            if (batches[b].filled < size) break;
        }
        if (how.ordered ? b != segment->batch : segment->used == segment->copies) segment->batch = b, segment->used = 0;
        if ((batches[b].filled & (group - 1)) == 0) {
            batches[b].base = entry->column;
            groups = MAX(groups, b * how.warps + batches[b].filled / group + 1);
        }
        entry->copy = segment->used++, entry->at = b * size + batches[b].filled++;
        while (open < most && batches[open].filled == size) open++;
    }
    return groups;
}

// Numbers the further slots, and lists one round of their folds if `folds` is given. Returns its length.
static int list_folds(segment_t *segments, int count, int round, fold_t *folds) {
    int made = 0;
    for (int p = 0, next = count; p < count; next += segments[p++].copies - 1) {
        const int further = segments[p].copies - 1, ways = further > SHORT_FOLD ? ceil(sqrt(further)) : further;
        segments[p].further = next;
        for (int j = 0; j < (round ? further > 0 : ways < further ? ways : 0); j++, made++)
            if (folds)
                folds[made] = round ? (fold_t){p, next, ways, 1}
                                    : (fold_t){next + j, next + j + ways, (further - j - 1) / ways, ways};
    }
    return made;
}

static int pack_band(const part_t *part, batching_t how, coding_t coding, int first, int count, const int *copies,
                     band_t *band, char **tile) {
    const int group = how.width * how.stack, size = group * how.warps;
    int total = 0, slots = 0, low = __INT_MAX__, high = 0, status = NO_MEMORY;
    for (int p = first; p < first + count; p++) total += part->lengths[p], slots += copies[p];
    const int most = MIN((long)total * how.padding / size + 64, __INT_MAX__ / size);
    entry_t *memory = malloc((2L * total + 1) * sizeof(entry_t)), *entries = memory;
    segment_t *segments = malloc(count * sizeof(segment_t));
    batch_t *batches = calloc(most, sizeof(batch_t));
    if (!memory || !segments || !batches) goto done;
    for (int p = 0, e = 0; p < count; p++) {
        const int start = part->starts[first + p], end = start + part->lengths[first + p];
        segments[p] = (segment_t){.copies = copies[first + p]};
        for (int j = start; j < end; j++) entries[e++] = (entry_t){part->indices[j], j, .segment = p};
        if (end > start) low = MIN(low, part->indices[start]), high = MAX(high, part->indices[end - 1]);
    }
    if (total) entries = sort_by_column(entries, entries + total, total, low, high);
    *band = (band_t){.groups = deal(how, entries, total, segments, how.slots - slots, batches, most)};
    if (band->groups < 0) {
        status = TOO_PADDED;
        goto done;
    }
    for (int p = 0; p < count; p++) band->slots += segments[p].copies;
    for (int round = 0; round < 2; round++) band->folds[round] = list_folds(segments, count, round, NULL);

    const size_t stored = (size_t)band->groups * group, keys_at = WHOLE_UNITS(band->groups * 4L);
    const size_t values_at = keys_at + WHOLE_UNITS(stored * 4),
                 folds_at = values_at + WHOLE_UNITS(stored * coding.entry_bytes);
    // For now the offset is the size.
    band->offset = (folds_at + WHOLE_UNITS((band->folds[0] + band->folds[1]) * sizeof(fold_t))) / UNIT;
    char *const to = *tile = calloc(band->offset + 1L, UNIT);
    if (!to) goto done;
    memset(to + keys_at, 0xff, values_at - keys_at);
    int *bases = (int *)to;
    const int log_group = __builtin_ctz(group), log_width = __builtin_ctz(how.width);
    for (const entry_t *entry = entries; entry < entries + total; entry++) {
        const size_t g = entry->at >> log_group;
        const int n = entry->at & (group - 1), at = (n & (how.width - 1)) * how.stack + (n >> log_width);
        const int slot = entry->copy ? segments[entry->segment].further + entry->copy - 1 : entry->segment;
        if (!n) bases[g] = entry->column;
        ((unsigned *)(to + keys_at))[g * group + at] = (unsigned)(entry->column - bases[g]) << 16 | slot;
        put_value(part, coding, 0, to + values_at, g, group, at, entry->entry);
    }
    list_folds(segments, count, 0, (fold_t *)(to + folds_at));
    list_folds(segments, count, 1, (fold_t *)(to + folds_at) + band->folds[0]);
    status = 0;
done:
    free(memory), free(segments), free(batches);
    return status;
}

typedef struct {
    batching_t how;
    coding_t coding;
    const int *firsts, *copies;
    band_t *bands;
    char **tiles;
} pack_tile_t;

STEP(pack_tile)(const part_t *part, const void *arguments, long b) {
    const pack_tile_t *job = arguments;
    const int first = job->firsts[b], count = job->firsts[b + 1] - first;
    return pack_band(part, job->how, job->coding, first, count, job->copies, job->bands + b, job->tiles + b);
}

// Packs each band into memory of its own, since its size is known only then. Returns what went wrong.
int pack_bands(const part_t *part, const batching_t *how, const coding_t *coding, const int *firsts, int count,
               const int *copies, band_t *bands, char **tiles) {
    return IN_PARALLEL(pack_tile, count, *how, *coding, firsts, copies, bands, tiles);
}

typedef struct { const long *offsets; char **tiles, *stream; } join_tile_t;

STEP(join_tile)(const part_t *part, const void *arguments, long b) {
    const join_tile_t *job = arguments;
    const long *offsets = job->offsets;
    if (job->stream) memcpy(job->stream + offsets[b] * UNIT, job->tiles[b], (offsets[b + 1] - offsets[b]) * UNIT);
    free(job->tiles[b]);
    return 0;
}

// Frees those tiles, after copying them to `stream` if there is one.
int join_bands(const part_t *part, const long *offsets, char **tiles, int count, char *stream) {
    return IN_PARALLEL(join_tile, count, offsets, tiles, stream);
}
