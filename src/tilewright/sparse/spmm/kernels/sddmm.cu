// out[entry] = u[row] . v[column] for each entry, in CUDA and OpenCL. See `simt_rows.h`.
//
// A team keeps a sum for each of UNROLL entries while it goes over all tiles. Its lanes then halve those sums among
// them, which takes one shuffle an entry. LANES is at most UNROLL; and 1 where there are no shuffles.

#include "simt_rows.h"

INLINE void load_columns(int *own_columns, GLOBAL const int *columns, segment_t segment, uint done, int way_bits) {
    EACH(own, OWN_ENTRIES) {
        const uint at = done + (STEP_OF(own) << way_bits);
        own_columns[own] = at < segment.length ? columns[segment.first_entry + at] : -1;
    }
}

KERNEL(BLOCK) sddmm(GLOBAL const unit_t *units, GLOBAL const segment_t *segments, GLOBAL const int *columns,
                    int unit_count, int rows, int v_rows, int entries, int k, GLOBAL const element_t *u,
                    GLOBAL const element_t *v, GLOBAL value_t *out) {
    const uint member = (uint)BLOCK_ID / unit_count, row_bytes = k * sizeof(element_t);
    const unit_t unit = units[BLOCK_ID - member * unit_count];
    const int team = THREAD_ID / LANES, way_bits = unit.way_bits, way = team & ((1 << way_bits) - 1);
    GLOBAL const char *lefts = (GLOBAL const char *)(u + (size_t)member * rows * k + LANE * VECTOR);
    GLOBAL const char *rights = (GLOBAL const char *)(v + (size_t)member * v_rows * k + LANE * VECTOR);
    out += (size_t)member * entries;
    ADMIT_NEXT();
    AWAIT_PREVIOUS();

    for (int index = team >> way_bits; FIRST_IN_WARP(index, way_bits) < unit.segments; index += TEAMS >> way_bits) {
        const segment_t segment = segment_at(segments, unit, index);
        const uint longest = LONGEST_IN_WARP(segment.length);
        int next[OWN_ENTRIES];
        load_columns(next, columns, segment, way, way_bits);
        for (uint done = 0; done < longest; done += UNROLL << way_bits) {
            int others[UNROLL];
            real sums[UNROLL];
            EACH(step, UNROLL) others[step] = OF_STEP(shuffle_int, next, step), sums[step] = 0;
            load_columns(next, columns, segment, done + (UNROLL << way_bits) + way, way_bits);
            _Pragma("unroll 1") for (uint offset = 0; offset + LANE * sizeof(piece_t) < row_bytes; offset += LANES * sizeof(piece_t)) {
                const loaded_t left = load_piece(lefts + (size_t)segment.row * row_bytes + offset, 1);
                loaded_t loaded[UNROLL];
                EACH(step, UNROLL)
                    loaded[step] = load_piece(rights + (size_t)(uint)others[step] * row_bytes + offset, others[step] >= 0);
                EACH(step, UNROLL) EACH(i, VECTOR) sums[step] += number_of(left, i) * number_of(loaded[step], i);
            }
#if CAPABILITY
            UNROLLED for (int width = LANES / 2; width; width /= 2)
                EACH(own, OWN_ENTRIES) EACH(step, width) {
                    const real low = sums[own * LANES + step], high = sums[own * LANES + step + width];
                    sums[own * LANES + step] = (LANE & width ? high : low) + shuffle(LANE & width ? low : high, THREAD_ID ^ width);
                }
#endif
            EACH(own, OWN_ENTRIES) {
                const uint at = done + way + (STEP_OF(own) << way_bits);
                const real sum = sums[own * LANES];
                if (at < segment.length && IS_HALF(VALUE_TYPE)) out[segment.first_entry + at] = half_of(sum, VALUE_TYPE);
                if (at < segment.length && !IS_HALF(VALUE_TYPE)) out[segment.first_entry + at] = sum;
            }
        }
    }
}
