// Slices on the CPU. `format.h` has the layout, and `slices.cu` the parameters.
//
// A slice is WIDTH slots wide, and is summed in WIDTH / VECTOR vectors. Padding is multiplied like any
// entry, so the inner loop needs no mask. If x is infinite or NaN there, padding makes a NaN; so a slice
// with any NaN is summed again exactly: slot by slot, without its padding. That way also serves complex
// numbers, blocks of vectors and segmented slices.
//
// PREFETCH: how many bytes ahead to ask for the stream, or 0. RISING: whether the targets only rise.

#define VECTORS (WIDTH / VECTOR)
#define SLICE_STEP_BYTES STEP_BYTES(WIDTH, NUMBERS * VALUE_BYTES(VALUES), 1)

// `x` is what the slice's columns count from, and `chunk_sums` is indexed by segment.
typedef struct {
    const char *values, *columns, *dictionary, *outputs;
    const uint *marks;
    const int *hot;
    const number_t *x;
    item_t *chunk_sums;
    int first, segments, log_lanes, depth, base;
} OWN(slice_t);

INLINE void OWN(emit)(call_t call, OWN(slice_t) slice, int segment, int h, item_t sum) {
    const char *outputs = slice.outputs;
    if (SHARED_SUM) slice.chunk_sums[(size_t)segment * HEIGHT + h] = sum;
    else deliver(call, MODE, PARTIALS, READ(outputs, target, segment), h, sum);
}

INLINE size_t OWN(column)(int form, OWN(slice_t) slice, size_t at) {
    const size_t stored = column_at(slice.columns, at, form == WIDE);
    return !ESCAPES || form == WIDE ? stored : stored < ESCAPE ? slice.base + stored : slice.hot[stored - ESCAPE];
}

INLINE void OWN(sum_slots)(int form, call_t call, OWN(slice_t) slice) {
    item_t sums[HEIGHT], spare = no_item();
    EACH(h, HEIGHT) sums[h] = no_item();
    const int slots = SEGMENTED ? WIDTH : slice.segments << slice.log_lanes;
    for (int n = 0, segment = slice.first; n < slots; n++) {
        long column = form == DELTAS ? ((const int *)slice.columns)[n] : 0;
        for (size_t step = 0; step < slice.depth; step++) {
            if (form == DELTAS) column += ((const uchar *)slice.columns)[(4 + step) * WIDTH + n];
            else if (form == DIAGONALS) column = ((const int *)slice.columns)[step] + n;
            else column = OWN(column)(form, slice, step * WIDTH + n);
            EACH(h, HEIGHT) EACH(b, BREADTH) {
                const size_t at = (step * NUMBERS + h * BREADTH + b) * WIDTH + n;
                const number_t value = value_of(VALUES, slice.values, at, slice.dictionary);
                if (VALUES == SINGLE ? ((const uint *)slice.values)[step] >> n & 1 : !is_padding(value))
                    sums[h] = plus_product(sums[h], value, *item_of_x(call, ROW(slice.x, call, column + b), &spare));
            }
            if (SEGMENTED && slice.marks[n] >> step & 1)
                OWN(emit)(call, slice, segment++, 0, sums[0]), sums[0] = no_item();
        }
        if (!SEGMENTED && ((n + 1) & ((1 << slice.log_lanes) - 1)) == 0) {
            EACH(h, HEIGHT) OWN(emit)(call, slice, segment, h, sums[h]), sums[h] = no_item();
            segment++;
        }
    }
}

#define FOR_ITS_FORM(run)                                                          \
    if (HAS(DIAGONALS) && (FORMS == 8 || slice.base == DIAGONALS)) run(DIAGONALS); \
    else if (HAS(DELTAS) && (!(FORMS & 3) || slice.base == DELTAS)) run(DELTAS);   \
    else if (HAS(WIDE) && (!HAS(SHORT) || slice.base == WIDE)) run(WIDE);          \
    else run(SHORT)

#if MANY || COMPLEX || SEGMENTED

INLINE void OWN(sum_slice)(call_t call, OWN(slice_t) slice) {
#define SUM_SLOTS(form) OWN(sum_slots)(form, call, slice)
    FOR_ITS_FORM(SUM_SLOTS);
}

#else

static __attribute__((noinline, cold)) void OWN(sum_exactly)(call_t call, OWN(slice_t) slice) {
    OWN(sum_slots)(slice.base < 0 ? slice.base : SHORT, call, slice);
}

INLINE void OWN(sum_steps)(int form, vector sums[HEIGHT][VECTORS], OWN(slice_t) slice) {
    const real *x = (const real *)slice.x, *dictionary = (const real *)slice.dictionary;
    const real single = VALUES == SINGLE ? dictionary[1] : 0;
    const int step_bytes = SLICE_STEP_BYTES + WIDTH * COLUMN_BYTES(form);
    indices reached[VECTORS];
    if (form == DELTAS) EACH(v, VECTORS) reached[v] = ((const indices *)slice.columns)[v];
    for (long step = 0; step < slice.depth; step++) {
        // A tile's values and columns are two short streams, which the hardware's own prefetcher follows badly.
        UNROLLED for (int line = 0; PREFETCH && line < step_bytes; line += 64)
            __builtin_prefetch(slice.values + step * step_bytes + PREFETCH + line, 0, 2);
        const char *values = slice.values + step * SLICE_STEP_BYTES;
        const vector_bits mask = (vector_bits){0} + (VALUES == SINGLE ? *(const uint *)values : 0);
        EACH(v, VECTORS) {
            const long at = step * WIDTH + v * VECTOR;
            if (form == DELTAS)
                reached[v] +=
                    __builtin_convertvector(*(const vector_of_bytes *)(slice.columns + 4 * WIDTH + at), indices);
            EACH(b, BREADTH) {
                vector gathered;
                if (form == DIAGONALS)
                    gathered = *(const vector *)(x + ((const int *)slice.columns)[step] + v * VECTOR);
                else if (form == DELTAS) gathered = gather(x, reached + v, 0, 1);
                else if (ESCAPES && form == SHORT)
                    EACH(i, VECTOR) gathered[i] = x[OWN(column)(form, slice, at + i) + b];
                else gathered = gather(x + b, slice.columns, at, form == WIDE);
                EACH(h, HEIGHT) {
                    vector value;
                    const int place = (h * BREADTH + b) * VECTORS + v;
                    if (VALUES == PLAIN) value = ((const vector *)values)[place];
                    else if (VALUES == FLOAT32) value = widened((const vector_of_floats *)values + place);
                    else if (VALUES == SINGLE) value = where_set(mask, v * VECTOR, single);
                    else EACH(i, VECTOR) value[i] = dictionary[((const uchar *)values)[v * VECTOR + i]];
                    sums[h][v] += value * gathered;
                }
            }
        }
    }
}

INLINE void OWN(sum_slice)(call_t call, OWN(slice_t) slice) {
    vector sums[HEIGHT][VECTORS], all = -(vector){0};
    EACH(h, HEIGHT) EACH(v, VECTORS) sums[h][v] = (vector){0};
#define SUM_STEPS(form) OWN(sum_steps)(form, sums, slice)
    FOR_ITS_FORM(SUM_STEPS);
    EACH(h, HEIGHT) EACH(v, VECTORS) all += sums[h][v];
    const real total = vector_sum(all), alpha = call.alpha.at[0], beta = MODE == ADD ? 1 : call.beta.at[0];
    const char *outputs = slice.outputs;
    if (__builtin_expect(__builtin_isnan(total), 0)) return OWN(sum_exactly)(call, slice);
    if (HEIGHT == 1 && 1 << slice.log_lanes == WIDTH) return OWN(emit)(call, slice, slice.first, 0, (item_t){{total}});

    if (HEIGHT == 1 && !SHARED_SUM && MODE != ATOMIC && !PARTIALS && slice.segments == WIDTH) {
        real *y = (real *)call.y;
        const int first = READ(outputs, target, slice.first);
        if (RISING && READ(outputs, target, slice.first + WIDTH - 1) - first == WIDTH - 1) {
            vector *to = (vector *)(y + first);
            if (beta == 0) EACH(v, VECTORS) to[v] = alpha * sums[0][v];
            else EACH(v, VECTORS) to[v] = alpha * sums[0][v] + beta * to[v];
            return;
        }
        if (!RISING && beta == 0) {
            EACH(v, VECTORS) {
                const vector product = alpha * sums[0][v];
                EACH(i, VECTOR) y[READ(outputs, target, (field_t)slice.first + v * VECTOR + i)] = product[i];
            }
            return;
        }
    }
    real slots[HEIGHT][WIDTH];
    EACH(h, HEIGHT) EACH(v, VECTORS) *(vector *)(slots[h] + v * VECTOR) = sums[h][v];
    for (int i = 0; i < slice.segments; i++) EACH(h, HEIGHT) {
        real sum = slots[h][i << slice.log_lanes];
        for (int n = (i << slice.log_lanes) + 1; n < (i + 1) << slice.log_lanes; n++) sum += slots[h][n];
        OWN(emit)(call, slice, slice.first + i, h, (item_t){{sum}});
    }
}

#endif

INLINE void OWN(sum_slices)(call_t call, int first, int end, item_t *chunk_sums, PARAMETERS) {
    for (int s = first; s < end; s++) {
        const char *tile = stream + (size_t)READ(tiles, offset, s) * UNIT;
        const char *values = tile + SEGMENTED * WHOLE_UNITS(WIDTH * 4);
        const int depth = READ(tiles, depth, s), base = READ(tiles, base, s);
        const OWN(slice_t) slice = {
            values, values + WHOLE_UNITS((size_t)depth * SLICE_STEP_BYTES), dictionary, outputs, (const uint *)tile,
            (const int *)hot, ROW(call.x, call, base > 0 && !ESCAPES ? base : 0), chunk_sums,
            READ(tiles, first, s), READ(tiles, segments, s), READ(tiles, log_lanes, s), depth, base};
        OWN(sum_slice)(call, slice);
    }
}

static __attribute__((noinline)) void OWN(step)(call_t call, int first, int end, char *local, PARAMETERS) {
    if (!GROUPED) return OWN(sum_slices)(call, first, end, NULL, ARGUMENTS);
    // A range of x needs no copy here: the cache holds it.
    if (STAGE == STAGE_LIST && first < end) {
        number_t *gathered = (number_t *)(local + staged_at);
        for (int i = 0; i < READ(blocks, columns, first); i++) gathered[i] = call.x[((const int *)hot)[i]];
        call.x = gathered;
    }
    for (int block = first; block < end; block++) {
        const int slice = READ(blocks, slice, block), output = READ(blocks, output, block);
        item_t *chunk_sums = (item_t *)local;
        OWN(sum_slices)(call, slice, slice + READ(blocks, slices, block),
                        chunk_sums - (size_t)READ(blocks, segment, block) * HEIGHT, ARGUMENTS);
        for (int index = output; index < output + READ(blocks, outputs, block); index++) EACH(h, HEIGHT) {
            const int start = READ(outputs, start, index);
            item_t sum = no_item();
            for (int chunk = start; chunk < start + READ(outputs, count, index); chunk++)
                sum = plus(sum, chunk_sums[chunk * HEIGHT + h]);
            deliver(call, MODE, PARTIALS, READ(outputs, target, index), h, sum);
        }
    }
}
