// y = alpha A x + beta y for blocks of vectors, in CUDA and OpenCL. See `simt_rows.h`.
//
// The blocks of the grid go through all units for one tile before the next tile, and then the next of the batch. So the
// L2 cache need hold only a tile of x. INDIRECT: whether an entry's value is at `sources[entry]`. Steps past
// a row's end read `zeros`, since x may hold infinities.

#include "simt_rows.h"

// The ways that are left to meet in shared memory, if the whole block shares a segment.
#define SHARED_WAYS (CAPABILITY ? BLOCK / 32 : TEAMS)

typedef struct { uint columns[OWN_ENTRIES]; value_t values[OWN_ENTRIES]; } entries_t;

// A way's next entries, of which the first is `first`, and `left` remain.
INLINE entries_t load_entries(GLOBAL const int *columns, GLOBAL const int *sources, GLOBAL const value_t *values,
                              GLOBAL const char *zeros, uint first, int left, int way_bits) {
    entries_t entries;
    EACH(own, OWN_ENTRIES) {
        const uint entry = first + (STEP_OF(own) << way_bits);
        const int is_entry = STEP_OF(own) < min(left, UNROLL);
        entries.columns[own] = *(is_entry ? columns + entry : (GLOBAL const int *)zeros);
        const uint at = INDIRECT ? *(is_entry ? sources + entry : (GLOBAL const int *)zeros) : entry;
        entries.values[own] = *(is_entry ? values + at : (GLOBAL const value_t *)zeros);
    }
    return entries;
}

// The compiler would work out the first address under the condition, which takes twice the instructions.
INLINE GLOBAL const char *either(int is_first, GLOBAL const char *first, GLOBAL const char *second) {
#if CAPABILITY
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b64 %0, %0, %1, p; }" : "+l"(first) : "l"(second), "r"(is_first));
    PIN(first);
    return first;
#else
    return is_first ? first : second;
#endif
}

INLINE void write_piece(GLOBAL element_t *to, const real *sums, real alpha, real beta) {
    real numbers[VECTOR];
    EACH(i, VECTOR) numbers[i] = alpha * sums[i];
    if (beta != 0) {
        const piece_t old = load_piece((GLOBAL const char *)to);
        EACH(i, VECTOR) numbers[i] += beta * number_of(old, i);
    }
    store_piece(to, numbers);
}

KERNEL(BLOCK) product(GLOBAL const unit_t *units, GLOBAL const segment_t *segments, GLOBAL const int *columns,
                      GLOBAL const int *sources, GLOBAL const char *zeros, GLOBAL real *partials, int unit_count, int partial_count, int rows,
                      int x_rows, int k, int values_apart, int batch, GLOBAL const value_t *values, GLOBAL const element_t *x,
                      GLOBAL element_t *y, real alpha, real beta) {
    DECLARE_SHARED(shared, SHARED_WAYS * TILE * REAL_BYTES);
    LOCAL real *exchange = (LOCAL real *)shared + LANE * VECTOR;
    const uint tiles = (k + TILE - 1) / TILE, pass = (uint)BLOCK_ID / unit_count, member = pass / tiles;
    const unit_t unit = units[BLOCK_ID - pass * unit_count];
    const int column = (pass - member * tiles) * TILE + LANE * VECTOR, team = THREAD_ID / LANES;
    const int way_bits = unit.way_bits, way = team & ((1 << way_bits) - 1), is_shared = 1 << way_bits == TEAMS;
    const uint row_bytes = PITCH(batch, k) * sizeof(element_t);
    // Lanes past a row's end read its last piece, and write nothing.
    GLOBAL const char *from[STACK];
    EACH(s, STACK) from[s] = (GLOBAL const char *)(x + BLOCK_START(member, x_rows, k) + min(column + s * LANES * VECTOR, k - VECTOR));
    values += (size_t)member * values_apart, y += BLOCK_START(member, rows, k) + column;
    partials += (size_t)member * partial_count * k + column;
    EACH(s, STACK) { PIN(from[s]); }
    PIN(y);
    ADMIT_NEXT();
    AWAIT_PREVIOUS();

    real sums[STACK][VECTOR];
    int row = 0;
    for (int index = team >> way_bits; FIRST_IN_WARP(index, way_bits) < unit.segments; index += TEAMS >> way_bits) {
        const segment_t segment = segment_at(segments, unit, index);
        int left = steps_of(segment, way, way_bits);
        uint first = segment.first_entry + way;
        EACH(s, STACK) EACH(i, VECTOR) sums[s][i] = 0;
        entries_t next = load_entries(columns, sources, values, zeros, first, left, way_bits);
        for (int most = LONGEST_IN_WARP(left); most > 0; most -= UNROLL, left -= UNROLL) {
            const entries_t entries = next;
            real factors[OWN_ENTRIES];
            EACH(own, OWN_ENTRIES)
                factors[own] = IS_HALF(VALUE_TYPE) ? float_of(entries.values[own], VALUE_TYPE) : entries.values[own];
            first += UNROLL << way_bits;
            next = load_entries(columns, sources, values, zeros, first, left - UNROLL, way_bits);
            piece_t loaded[UNROLL][STACK];
            EACH(u, UNROLL) {
                const uint other = OF_STEP(word_from, entries.columns, u);
                EACH(s, STACK) loaded[u][s] = load_piece(either(u < left, row_at(from[s], other, row_bytes), zeros));
            }
            ISSUE_LOADS();
            EACH(u, UNROLL) {
                const real value = OF_STEP(real_from, factors, u);
                EACH(s, STACK) EACH(i, VECTOR) sums[s][i] += value * number_of(loaded[u][s], i);
            }
        }
#if CAPABILITY
        _Pragma("unroll 1") for (int distance = LANES; distance < 32 && distance < LANES << way_bits; distance *= 2)
            EACH(s, STACK) EACH(i, VECTOR) sums[s][i] += shuffle(sums[s][i], THREAD_ID ^ distance);
#endif
        row = segment.row;
        if (!is_shared && !way && index < unit.segments)
            EACH(s, STACK) if (column + s * LANES * VECTOR < k)
                write_piece((GLOBAL element_t *)row_at((GLOBAL const char *)y, row, row_bytes) + s * LANES * VECTOR, sums[s], alpha, beta);
    }

    // A unit that the whole block shares has one segment.
#if CAPABILITY
    if (!is_shared) return;
#endif
    const int shared_way = CAPABILITY ? THREAD_ID / 32 : team;
    if (is_shared && (!CAPABILITY || THREAD_ID % 32 < LANES))
        EACH(s, STACK) EACH(i, VECTOR) exchange[shared_way * TILE + s * LANES * VECTOR + i] = sums[s][i];
    BARRIER();
    if (is_shared && team == 0) EACH(s, STACK) {
        const int offset = s * LANES * VECTOR;
        for (int other = 1; other < SHARED_WAYS; other++) EACH(i, VECTOR) sums[s][i] += exchange[other * TILE + offset + i];
        if (column + offset < k && row >= 0) write_piece(y + row * PITCH(batch, k) + offset, sums[s], alpha, beta);
        if (column + offset < k && row < 0) EACH(i, VECTOR) partials[(size_t)~row * k + offset + i] = sums[s][i];
    }
}

// Then a thread for each piece of each row that has partial sums. Here a segment is a run of those.
KERNEL(BLOCK) add_partials(GLOBAL const segment_t *split_rows, GLOBAL const real *partials, int split_count,
                           int partial_count, int rows, int k, int batch, GLOBAL const value_t *values,
                           GLOBAL const element_t *x, GLOBAL element_t *y, real alpha, real beta) {
    const size_t first = ((size_t)BLOCK_ID * BLOCK + THREAD_ID) * VECTOR, column = first % k, member = first / k / split_count;
    ADMIT_NEXT();
    AWAIT_PREVIOUS();
    if (member >= batch) return;
    const segment_t split = split_rows[first / k % split_count];
    real sums[VECTOR];
    EACH(i, VECTOR) sums[i] = 0;
    for (int p = split.first_entry; p < split.first_entry + split.length; p++)
        EACH(i, VECTOR) sums[i] += partials[(member * partial_count + p) * k + column + i];
    write_piece(y + BLOCK_START(member, rows, k) + split.row * PITCH(batch, k) + column, sums, alpha, beta);
}
