// The host's passes over a CSR matrix: cutting it into tiles, filling the stream, and the
// float64 reference. Columns are sorted within each row. REAL is the type of the values.

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef REAL real;

#include "format.h"

#define MATRIX const int *indptr, const int *indices, const real *values, int rows, int threads
#define LENGTH(row) (indptr[(row) + 1] - indptr[row])
#define ROW_AT(place) (moves ? (place) + moves[place] : (place))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static int base_of(int short_columns, int low, int high) {
    if (!short_columns) return WIDE;
    if (high < low) return 0;
    return high - low < SHORT_SPAN ? low : WIDE;
}

// Returns the number of runs; with `runs` null it only counts them.
int cut_runs(MATRIX, int most_rows, int most_entries, int longest, run_t *runs) {
    int count = 0;
    for (int row = 0; row < rows;) {
        const int first = row++;
        if (LENGTH(first) > longest) continue;
        while (row < rows && row - first < most_rows && LENGTH(row) <= longest &&
               indptr[row + 1] - indptr[first] <= most_entries)
            row++;
        if (runs)
            runs[count] = (run_t){.entries = indptr[row] - indptr[first], .first_entry = indptr[first],
                                  .first_row = first, .rows = row - first};
        count++;
    }
    return count;
}

int span_runs(MATRIX, int short_columns, run_t *runs, int count) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 64)
    for (int t = 0; t < count; t++) {
        const int *columns = indices + runs[t].first_entry, entries = short_columns ? runs[t].entries : 0;
        int low = __INT_MAX__, high = -1;
#pragma omp simd reduction(min : low) reduction(max : high)
        for (int j = 0; j < entries; j++) low = MIN(low, columns[j]), high = MAX(high, columns[j]);
        runs[t].base = base_of(short_columns, low, high);
    }
    return 0;
}

int fill_runs(MATRIX, const run_t *runs, int count, char *stream) {
#pragma omp parallel for num_threads(threads) schedule(guided, 16)
    for (int t = 0; t < count; t++) {
        const run_t run = runs[t];
        const int *columns = indices + run.first_entry;
        char *start = TILE_START(stream, run), *packed = start + VALUE_BYTES(run.entries);
        memcpy(start, values + run.first_entry, run.entries * sizeof(real));
        if (run.base == WIDE) {
            memcpy(packed, columns, run.entries * sizeof(int));
        } else {
#pragma omp simd
            for (int j = 0; j < run.entries; j++) ((unsigned short *)packed)[j] = columns[j] - run.base;
        }
    }
    return 0;
}

// A stable counting sort of each window, longest row first. Returns 1 if memory runs out.
int sort_rows(MATRIX, int window, int longest, int *moves) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        int *places = malloc((longest + 2) * sizeof(int));
        failed = !places;
#pragma omp for schedule(static)
        for (long start = 0; start < rows; start += window) {
            if (!places) continue;
            const int end = MIN(start + window, rows);
            int top = 0;
            for (int row = start; row < end; row++) top = MAX(top, LENGTH(row));
            top = MIN(top, longest + 1);
            memset(places, 0, (top + 1) * sizeof(int));
            for (int row = start; row < end; row++) places[MIN(LENGTH(row), top)]++;
            for (int length = top, next = start; length >= 0; length--) {
                const int count = places[length];
                places[length] = next;
                next += count;
            }
            for (int row = start; row < end; row++) {
                const int place = places[MIN(LENGTH(row), top)]++;
                moves[place] = row - place;
            }
        }
        free(places);
    }
    return failed;
}

// Returns the number of slices. A slice never crosses a window's end or a long row.
int cut_slices(MATRIX, const int *moves, int window, int longest, int width, int stack, int depth,
               slice_t *slices) {
    const int slots = width * stack;
    int count = 0;
    for (int first = 0; first < rows;) {
        if (LENGTH(ROW_AT(first)) > longest) {
            first++;
            continue;
        }
        const int limit = MIN(((long)first / window + 1) * window, rows) - first;
        int log_lanes = 0, taken = 0, deepest = 0;
        // A row joins if the slice still has room after giving every row the lanes that this one needs.
        for (; taken < limit; taken++) {
            const int length = LENGTH(ROW_AT(first + taken));
            int needed = log_lanes;
            while (length > depth << needed && 1 << needed < width) needed++;
            if (length > longest || (taken + 1) << needed > slots) break;
            log_lanes = needed;
            deepest = MAX(deepest, length);
        }
        // Slots that would stay empty go to the rows that are there.
        while (taken << (log_lanes + 1) <= slots && 1 << log_lanes < width) log_lanes++;
        const int steps = (deepest + (1 << log_lanes) - 1) >> log_lanes;
        slices[count++] = (slice_t){.first = first, .depth = steps, .rows = taken, .log_lanes = log_lanes};
        first += taken;
    }
    return count;
}

int span_slices(MATRIX, const int *moves, int short_columns, slice_t *slices, int count) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int s = 0; s < count; s++) {
        int low = __INT_MAX__, high = -1;
        for (int i = 0; short_columns && i < slices[s].rows; i++) {
            const int row = ROW_AT(slices[s].first + i);
            if (LENGTH(row)) low = MIN(low, indices[indptr[row]]), high = MAX(high, indices[indptr[row + 1] - 1]);
        }
        slices[s].base = base_of(short_columns, low, high);
    }
    return 0;
}

// `padding` is the byte that fills the column of a padding slot.
int fill_slices(MATRIX, const int *moves, int width, int stack, int padding, const slice_t *slices, int count,
                char *stream) {
    const int slots = width * stack, log_width = __builtin_ctz(width);
#pragma omp parallel for num_threads(threads) schedule(dynamic, 256)
    for (int s = 0; s < count; s++) {
        const slice_t slice = slices[s];
        const int entries = slice.depth * slots, lanes = 1 << slice.log_lanes;
        real *packed = (real *)TILE_START(stream, slice);
        char *columns = (char *)packed + VALUE_BYTES(entries);
        memset(packed, 0, entries * sizeof(real));
        memset(columns, padding, entries * (slice.base == WIDE ? sizeof(int) : sizeof(short)));
        for (int i = 0; i < slice.rows; i++) {
            const int row = ROW_AT(slice.first + i), start = indptr[row], length = LENGTH(row), n = i * lanes;
            const int first_slot = (n & (width - 1)) * stack + (n >> log_width);
            for (int j = 0; j < length; j++) {
                const int at = (j >> slice.log_lanes) * slots + first_slot + (j & (lanes - 1)) * stack;
                packed[at] = values[start + j];
                if (slice.base == WIDE) ((int *)columns)[at] = indices[start + j];
                else ((unsigned short *)columns)[at] = indices[start + j] - slice.base;
            }
        }
    }
    return 0;
}

// y = A x in float64, and the error that rounding to REAL may add to each row.
// reference.py derives the bound.
int reference(MATRIX, const real *x, double *y, real *bound) {
    const int single = sizeof(real) == sizeof(float);
    const double epsilon = single ? __FLT_EPSILON__ : __DBL_EPSILON__;
    const double smallest = single ? __FLT_MIN__ : __DBL_MIN__, largest = single ? __FLT_MAX__ : __DBL_MAX__;
#pragma omp parallel for num_threads(threads) schedule(dynamic, MAX(1, MIN(1024, rows / (64 * threads))))
    for (int row = 0; row < rows; row++) {
        double sum = 0, magnitude = 0, peak = 0;
        for (int j = indptr[row]; j < indptr[row + 1]; j++) {
            const double product = (double)values[j] * x[indices[j]];
            const double size = isfinite(values[j]) ? fabs(product) : 0;
            sum += product;
            magnitude += size;
            peak = MAX(peak, size);
        }
        const int length = LENGTH(row);
        const double reach = MIN(magnitude, 8 * sqrt(peak) * sqrt(magnitude));
        y[row] = sum;
        bound[row] = magnitude > largest / 2 ? INFINITY
                                             : (4 + 3 * sqrt(length)) * epsilon * reach + (length + 2.0) * smallest;
    }
    return 0;
}
