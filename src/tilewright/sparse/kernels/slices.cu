// Slices, for CUDA and OpenCL. `format.h` has the layout.
//
// A warp takes a slice. In each step a thread loads its STACK slots' values and columns, each as one
// word, and multiplies them by x; UNROLL steps are in flight at once. An entry is HEIGHT x BREADTH
// numbers. Lanes that share a segment then add their sums, or if SEGMENTED pass on what they hold of it.
//
// A block takes SLICES slices, or if that is 0 those that its row of `blocks` lists. With SHARED_SUM its
// segments are chunks, whose sums meet in shared memory. With LAST, the partial sums of a row that spans
// blocks are added by whichever warp arrives last.
//
// SPREAD: whether no segment has several slots (0), some have (1), or each has a whole slice (2).
// FORMS has bit -base set for each form of columns that occurs. ESCAPES: whether 16-bit columns can name
// those of `hot`. STAGE: what of x is in shared memory.
//
// ONE_PASS: no slice is deeper than UNROLL. EVEN: all are padded to one depth, so a warp loads its columns while its
// record is still on the way. It then loads only the values that are not padding, together with x.

#define SLOTS (LANES * STACK)
// Where some slices have wide columns, a warp takes its own to be short until the record says otherwise.
#define GUESSING (EVEN && HAS(SHORT) && FORMS > 1)
#define CHUNK_SUMS ((LOCAL item_t *)shared + (CAPABILITY ? 0 : BLOCK * STACK * HEIGHT) + THREAD_ID % GROUP)
#define CHUNK_SUM(segment, h) CHUNK_SUMS[((segment) * HEIGHT + (h)) * GROUP]
#define STAGED_X ((LOCAL item_t *)(shared + staged_at))

// The sum of `segment`. Its record of `outputs` is needed only if the sum goes straight out.
INLINE void OWN(emit)(call_t call, LOCAL char *shared, int first_segment, record_t output, int segment,
                      const item_t *sums) {
    EACH(h, HEIGHT) {
        if (SHARED_SUM) CHUNK_SUM(segment - first_segment, h) = sums[h];
        else deliver(call, MODE, PARTIALS, outputs_target(output, segment), h, sums[h]);
    }
}

INLINE void OWN(finish)(call_t call, record_t output, int index) {
#if LAST
    if (outputs_partials(output, index) > 1)
        finish_if_last(call, MODE, 1, HEIGHT, outputs_row(output, index), outputs_first(output, index),
                       outputs_partials(output, index));
#endif
}

// Adds up this thread's slots. If SEGMENTED, `sums` gets what follows the last end of a segment and then
// what comes before the first; the segments that lie wholly between them are emitted, from `segment` on.
INLINE void OWN(walk)(int form, item_t *sums, GLOBAL const char *tile, int depth, int base, uint marks, int segment,
                      int first_segment, int first_column, const uint (*guessed)[STACK], call_t call,
                      LOCAL char *shared, PARAMETERS) {
    const int value_bytes = STACK * STORED_BYTES, column_bytes = STACK * COLUMN_BYTES(form);
    const int masked = VALUES == SINGLE && form == DIAGONALS, again = GROUP > 1, narrow = IS_NARROW;
    const int lazy = EVEN && (VALUES == PLAIN || VALUES == FLOAT32) && (form == SHORT || form == WIDE);
    const int step_bytes = STEP_BYTES(SLOTS, NUMBERS * STORED_BYTES, masked);
    GLOBAL const char *values = VALUES_AT(tile + (masked ? LANE_ID * STACK / 32 * 4 : LANE_ID * value_bytes), narrow);
    GLOBAL const char *columns = tile + WHOLE_UNITS((size_t)depth * step_bytes);
    const int origin = form == SHORT && !ESCAPES ? base : form == DIAGONALS ? LANE_ID : 0;
    GLOBAL const number_t *x = ROW(call.x, call, origin);
    LOCAL const item_t *staged = STAGED_X + (origin - first_column);
    const number_t single = single_value(VALUES, dictionary);
    uint reached[STACK] = {0};
    if (form == DELTAS) {
        if (depth) load_once(reached, columns + LANE_ID * STACK * 4, STACK * 4, call.reading, again);
        columns += SLOTS * 4;
    }
    columns += LANE_ID * column_bytes;
    PIN(values); PIN(columns); PIN(x);
    int left = depth, ended = 0;
    _Pragma("unroll 1") do {
        uint c[UNROLL][STACK], v[UNROLL][NUMBERS][WORDS(STACK * STORED_BYTES)];
        EACH(u, UNROLL) {
            EACH(r, STACK) c[u][r] = form == DELTAS ? 0 : ~0u;
            EACH(n, NUMBERS) EACH(w, WORDS(value_bytes)) v[u][n][w] = 0;
            if (u < left) {
                if (form == DIAGONALS) load_once(c[u], columns + u * 4, 4, call.reading, 1);
                else if (GUESSING && form == SHORT) EACH(r, STACK) c[u][r] = guessed[u][r];
                else load_once(c[u], columns + u * LANES * column_bytes, column_bytes, call.reading, again);
                if (!lazy) EACH(n, NUMBERS)
                    load_values(v[u][n], values, u * step_bytes + n * LANES * value_bytes, masked ? 4 : value_bytes,
                                narrow, call, again || masked);
            }
        }
        if (!STAGE && left == depth) AWAIT_PREVIOUS();
        ISSUE_LOADS();

        if (lazy) EACH(u, UNROLL) {
            uint all = ~0u;
            EACH(w, WORDS(column_bytes)) all &= c[u][w];
            if (all != (column_bytes == 2 ? SHORT_SPAN : ~0u) && u < left) EACH(n, NUMBERS)
                load_values(v[u][n], values, u * step_bytes + n * LANES * value_bytes, value_bytes, narrow, call, again);
        }
        item_t gathered[UNROLL][STACK][BREADTH];
        uint escaped[UNROLL][STACK];
        if (ESCAPES && form == SHORT) {
            EACH(u, UNROLL) EACH(r, STACK) {
                const uint offset = unpack(c[u], r, 2);
                escaped[u][r] =
                    offset - ESCAPE < SHORT_SPAN - ESCAPE ? ((GLOBAL const uint *)hot)[offset - ESCAPE] : base + offset;
            }
            ISSUE_LOADS();
        }
        EACH(u, UNROLL) EACH(r, STACK) {
            uint column = form == DIAGONALS ? c[u][0] : unpack(c[u], r, COLUMN_BYTES(form));
            const uint padding = form == DELTAS ? 0 : form == WIDE ? ~0u : SHORT_SPAN;
            const int present = form == DIAGONALS ? u < left : column != padding;
            if (ESCAPES && form == SHORT) column = escaped[u][r];
            if (form == DELTAS) column = reached[r] += column;
            EACH(b, BREADTH) {
                gathered[u][r][b] = no_item();
                if (present && STAGE) gathered[u][r][b] = staged[column];
                else if (present)
                    gathered[u][r][b] =
                        read_item(call, ROW(ROW(x, call, column), call, b + (form == DIAGONALS) * r * LANES));
            }
        }
        ISSUE_LOADS();
        EACH(u, UNROLL) EACH(r, STACK) {
            EACH(h, HEIGHT) EACH(b, BREADTH) {
                const number_t value = value_of(VALUES, narrow, v[u][h * BREADTH + b], r, dictionary, single);
                const int skip = masked ? !(v[u][0][0] >> (LANE_ID * STACK % 32 + r) & 1)
                                        : (GAPS || form == DIAGONALS) && is_padding(value);
                item_t *sum = sums + (SEGMENTED ? 0 : r * HEIGHT + h);
                if (!skip) *sum = plus_product(*sum, value, gathered[u][r][b]);
            }
            if (SEGMENTED && marks & 1) {
                if (ended++)
                    OWN(emit)(call, shared, first_segment, FETCH(outputs, segment, !SHARED_SUM), segment, sums);
                else sums[1] = sums[0];
                sums[0] = no_item(), segment++;
            }
            marks >>= 1;
        }
        values += UNROLL * step_bytes >> narrow, columns += UNROLL * (form == DIAGONALS ? 4 : LANES * column_bytes);
    } while (!ONE_PASS && (left -= UNROLL) > 0);
}

// Every thread of the block calls it. A warp that is not `live` does no work, but stays for any barriers.
INLINE void OWN(sum_slice)(record_t slice, int index, int live, int first_segment, int first_column, call_t call,
                           LOCAL char *shared, PARAMETERS) {
    const int segments = live ? tiles_segments(slice, index) : 0, depth = live ? tiles_depth(slice, index) : 0;
    if (CAPABILITY && !(EVEN ? live : segments)) return;
    const int first = tiles_first(slice, index), log_lanes = tiles_log_lanes(slice, index), lanes = 1 << log_lanes;
    const int base = tiles_base(slice, index);
    GLOBAL const char *tile = stream + (size_t)tiles_offset(slice, index) * UNIT;
    uint marks = 0;
    if (SEGMENTED) {
        if (segments) load_once(&marks, tile + LANE_ID * 4, 4, call.reading, 0);
        tile += WHOLE_UNITS(LANES * 4);
    }

    uint guessed[UNROLL][STACK] = {{0}};
    if (GUESSING && live) {
        GLOBAL const char *columns = tile + WHOLE_UNITS(UNROLL * SLOTS * NUMBERS * STORED_BYTES) + LANE_ID * STACK * 2;
        PIN(columns);
        EACH(u, UNROLL) load_once(guessed[u], columns + u * SLOTS * 2, STACK * 2, call.reading, GROUP > 1);
        ISSUE_LOADS();
    }

    // Slot n hands on a sum if it is the first of its segment.
#define SEGMENT(r) (((r) * LANES + LANE_ID) >> log_lanes)
#define EMITS(r) (SEGMENT(r) < segments && (((r) * LANES + LANE_ID) & (lanes - 1)) == 0)
    record_t records[STACK];
    EACH(r, STACK) records[r] = FETCH(outputs, first + SEGMENT(r), !SEGMENTED && !SHARED_SUM && (LAST ? !r : EMITS(r)));
    item_t sums[STACK * HEIGHT + 1];
    EACH(i, STACK * HEIGHT + 1) sums[i] = no_item();
    const int segment = first + (marks >> 16 & 1023);
#define WALK(form) \
    OWN(walk)(form, sums, tile, depth, base, marks & 0xffff, segment, first_segment, first_column, \
              guessed, call, shared, ARGUMENTS)
    if (HAS(DIAGONALS) && (FORMS == 8 || base == DIAGONALS)) WALK(DIAGONALS);
    else if (HAS(DELTAS) && (!(FORMS & 3) || base == DELTAS)) WALK(DELTAS);
    else if (HAS(WIDE) && (!HAS(SHORT) || base == WIDE)) WALK(WIDE);
    else if (HAS(SHORT)) WALK(SHORT);

    if (SEGMENTED) {
        const record_t record = FETCH(outputs, segment, !SHARED_SUM && marks & 0xffff);
        sums[1] = plus(sums[1], carry_lanes(sums[0], marks >> 26, (LOCAL item_t *)shared));
        if (marks & 0xffff) OWN(emit)(call, shared, first_segment, record, segment, sums + 1);
        return;
    }
    // A segment of more slots than there are lanes has some in each thread.
    UNROLLED for (int apart = 1; apart < STACK; apart *= 2)
        EACH(r, STACK) EACH(h, HEIGHT) {
            if (r % (2 * apart) == 0 && lanes > apart * LANES)
                sums[r * HEIGHT + h] = plus(sums[r * HEIGHT + h], sums[(r + apart) * HEIGHT + h]);
        }
    if (SPREAD == 2) sum_lanes(sums, HEIGHT, LANES, (LOCAL item_t *)shared);
    else if (SPREAD) sum_lanes(sums, STACK * HEIGHT, lanes, (LOCAL item_t *)shared);
    EACH(r, STACK) if (EMITS(r))
        OWN(emit)(call, shared, first_segment, records[r], first + SEGMENT(r), sums + r * HEIGHT);
    if (!SHARED_SUM) OWN(finish)(call, records[0], first);
}

INLINE void OWN(step)(call_t call, int block, LOCAL char *shared, PARAMETERS) {
    const record_t group = FETCH(blocks, block, 1);
    const int first = SLICES ? block * SLICES : blocks_slice(group, block);
    const int end = SLICES ? min(first + SLICES, tile_count) : first + blocks_slices(group, block);
    const int warp = WARP_ID;
    record_t slice = FETCH(tiles, first + warp, first + warp < end);
    const int first_segment = blocks_segment(group, block), first_column = blocks_column(group, block);
    const int first_output = blocks_output(group, block), output_count = blocks_outputs(group, block);
    record_t output = FETCH(outputs, first_output + THREAD_ID / GROUP, SHARED_SUM && THREAD_ID / GROUP < output_count);
    const record_t lone = FETCH(outputs, first_output, SHARED_SUM && LAST && warp == 0);
    if (STAGE) {
        AWAIT_PREVIOUS();
        const int count = blocks_columns(group, block);
#pragma unroll 8
        for (int i = THREAD_ID; i < count; i += BLOCK)
            STAGED_X[i] =
                read_item(call, call.x + (STAGE == STAGE_LIST ? ((GLOBAL const int *)hot)[i] : first_column + i));
        BARRIER();
    }
    for (int turn = first; SLICES || turn < end; turn += WARPS) {
        const int index = turn + warp;
        const record_t next = FETCH(tiles, index + WARPS, !SLICES && index + WARPS < end);
        OWN(sum_slice)(slice, index, index < end, first_segment, first_column, call, shared, ARGUMENTS);
        if (SLICES) break;
        slice = next;
    }
    if (!SHARED_SUM) return;

    AWAIT_PREVIOUS();
    BARRIER();
    for (int index = first_output + THREAD_ID / GROUP; index < first_output + output_count; index += BLOCK / GROUP) {
        const int start = outputs_start(output, index), count = outputs_count(output, index);
        const uint target = outputs_target(output, index);
        output = FETCH(outputs, index + BLOCK / GROUP, index + BLOCK / GROUP < first_output + output_count);
        EACH(h, HEIGHT) {
            item_t sum = no_item();
#pragma unroll 4
            for (int chunk = start; chunk < start + count; chunk++) sum = plus(sum, CHUNK_SUM(chunk, h));
            deliver(call, MODE, PARTIALS, target, h, sum);
        }
    }
    if (warp == 0) OWN(finish)(call, lone, first_output);
}
