// out[entry] = u[row] . v[column] for each entry, in CUDA and OpenCL. See `simt_rows.h`.
//
// A team keeps a sum for each of UNROLL entries while it goes over all tiles. Its lanes then halve those sums among
// them, which takes one shuffle an entry. LANES is at most UNROLL; and 1 where there are no shuffles.

#include "simt_rows.h"

// Those of a way's next entries, of which the first is `first`, and `left` remain.
INLINE void load_columns(uint *own_columns, GLOBAL const int *columns, uint first, int left, int way_bits) {
    EACH(own, OWN_ENTRIES) own_columns[own] = columns[STEP_OF(own) < left ? first + (STEP_OF(own) << way_bits) : 0];
}

KERNEL(BLOCK) sddmm(GLOBAL const unit_t *units, GLOBAL const segment_t *segments, GLOBAL const int *columns,
                    int unit_count, int rows, int v_rows, int entries, int k, int batch, GLOBAL const element_t *u,
                    GLOBAL const element_t *v, GLOBAL value_t *out) {
    const uint member = (uint)BLOCK_ID / unit_count, row_bytes = PITCH(batch, k) * sizeof(element_t);
    const unit_t unit = units[BLOCK_ID - member * unit_count];
    const int team = THREAD_ID / LANES, way_bits = unit.way_bits, way = team & ((1 << way_bits) - 1);
    GLOBAL const char *lefts = (GLOBAL const char *)(u + BLOCK_START(member, rows, k) + LANE * VECTOR);
    GLOBAL const char *rights = (GLOBAL const char *)(v + BLOCK_START(member, v_rows, k) + LANE * VECTOR);
    out += (size_t)member * entries;
    ADMIT_NEXT();
    AWAIT_PREVIOUS();

    for (int index = team >> way_bits; FIRST_IN_WARP(index, way_bits) < unit.segments; index += TEAMS >> way_bits) {
        const segment_t segment = segment_at(segments, unit, index);
        GLOBAL const char *own_row = row_at(lefts, segment.row, row_bytes);
        int left = steps_of(segment, way, way_bits);
        uint first = segment.first_entry + way, next[OWN_ENTRIES];
        load_columns(next, columns, first, left, way_bits);
        for (int most = LONGEST_IN_WARP(left); most > 0; most -= UNROLL, left -= UNROLL, first += UNROLL << way_bits) {
            uint others[UNROLL];
            real sums[UNROLL];
            EACH(step, UNROLL) others[step] = OF_STEP(word_from, next, step), sums[step] = 0;
            load_columns(next, columns, first + (UNROLL << way_bits), left - UNROLL, way_bits);
            // Steps past the segment's end repeat the matrix's first entry, and their sums are dropped.
            _Pragma("unroll 1") for (uint offset = 0; offset + LANE * PIECE_BYTES < k * (uint)sizeof(element_t); offset += LANES * PIECE_BYTES) {
                const piece_t factor = load_piece(own_row + offset);
                piece_t loaded[UNROLL];
                GLOBAL const char *from = rights + offset;
                PIN(from);
                EACH(step, UNROLL) loaded[step] = load_piece(row_at(from, others[step], row_bytes));
                EACH(step, UNROLL) EACH(i, VECTOR) sums[step] += number_of(factor, i) * number_of(loaded[step], i);
            }
#if CAPABILITY
            UNROLLED for (int width = LANES / 2; width; width /= 2)
                EACH(own, OWN_ENTRIES) EACH(step, width) {
                    const real low = sums[own * LANES + step], high = sums[own * LANES + step + width];
                    sums[own * LANES + step] = (LANE & width ? high : low) + shuffle(LANE & width ? low : high, THREAD_ID ^ width);
                }
#endif
            EACH(own, OWN_ENTRIES) if (STEP_OF(own) < left) {
                const real sum = sums[own * LANES];
                out[first + (STEP_OF(own) << way_bits)] = IS_HALF(VALUE_TYPE) ? (value_t)half_of(sum, VALUE_TYPE) : (value_t)sum;
            }
        }
    }
}
