// A symmetric matrix from the SIDE x SIDE blocks of its upper triangle, on the CPU.
//
// A node is SIDE rows. Its blocks lie from `starts[node]` on, that on the diagonal first, and `others` has the node of
// each one's columns. A block adds to its own node's sums and, transposed, to the other node's. Those wait in a ring of
// `window` nodes, which stays in the cache. What is left there when a unit ends belongs to later units: it goes to
// the partial sums at `places`. GAPS: whether blocks have padding inside.

// The lanes from SIDE on hold whatever follows in memory, and are never used.
typedef real OWN(lanes) __attribute__((vector_size(SIDE_LANES * REAL_BYTES), aligned(REAL_BYTES), may_alias));
typedef REAL_WORD OWN(bits) __attribute__((vector_size(SIDE_LANES * REAL_BYTES)));
typedef struct { int first, first_place; } OWN(run_t);

// Padding gives 0, even by an infinity.
#if GAPS
#define TIMES(values, by) \
    (OWN(lanes))((OWN(bits))((values) * (by)) & (OWN(bits))((OWN(bits))(values) != (OWN(bits))(-none)))
#else
#define TIMES(values, by) ((values) * (by))
#endif

static void OWN(step)(call_t call, int first, int end, char *local, PARAMETERS) {
    const OWN(lanes) none = {0};
    const real *x = (const real *)call.x;
    const int last = call.rows / SIDE - 1;
    OWN(lanes) *ring = (OWN(lanes) *)local, last_x = none;
    EACH(h, SIDE) last_x[h] = x[(size_t)last * SIDE + h];
    for (const OWN(run_t) *run = (const OWN(run_t) *)runs + first; run < (const OWN(run_t) *)runs + end; run++) {
        for (int i = 0; i < window; i++) ring[i] = none;
        for (long node = run->first; node < run[1].first; node++) {
            const long begin = ((const int *)starts)[node], stop = ((const int *)starts)[node + 1];
            OWN(lanes) sums[SIDE], own = ring[node & (window - 1)];
            real mine[SIDE];
            ring[node & (window - 1)] = none;
            EACH(h, SIDE) {
                const OWN(lanes) values = *(const OWN(lanes) *)((const real *)stream + (begin * SIDE + h) * SIDE);
                mine[h] = x[node * SIDE + h], sums[h] = none, own += TIMES(values, mine[h]);
            }
            for (long at = begin + 1; at < stop; at++) {
                const real *block = (const real *)stream + at * SIDE * SIDE;
                UNROLLED for (int line = 0; PREFETCH && line < SIDE * SIDE * REAL_BYTES; line += 64)
                    __builtin_prefetch((const char *)block + PREFETCH + line, 0, 2);
                const long other = ((const int *)others)[at];
                const OWN(lanes) theirs = __builtin_expect(other == last, 0) ? last_x : *(const OWN(lanes) *)(x + other * SIDE);
                OWN(lanes) across = ring[other & (window - 1)];
                EACH(h, SIDE) {
                    const OWN(lanes) values = *(const OWN(lanes) *)(block + h * SIDE);
                    sums[h] += TIMES(values, theirs), across += TIMES(values, mine[h]);
                }
                ring[other & (window - 1)] = across;
            }
            EACH(h, SIDE) {
                real sum = own[h];
                EACH(i, SIDE) sum += sums[h][i];
                deliver(call, SET, 0, node * SIDE + h, 0, (item_t){{sum}});
            }
        }
        for (long at = run->first_place, node = run[1].first; at < run[1].first_place; at++, node++)
            EACH(h, SIDE) PARTIAL(call, (size_t)((const int *)places)[at] * SIDE + h)->at[0] = ring[node & (window - 1)][h];
    }
}

#undef TIMES
