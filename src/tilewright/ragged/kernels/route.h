// Gives one term its new matrix and vector. No index is used before it is found to be in range, and no item
// before it is found to have the term's shape. An item that an output overlaps has a shape that no term has.

#include "records.h"

typedef struct __attribute__((aligned(16))) {
    place_t start, unused;
    int rows, columns, row_step, column_step;
} item_t;

// A term's place in the plan's table or -1, its shape, and its indices now, each of which may be BAD or SKIPPED.
typedef struct { int place, height, width, a, x; } slot_t;

enum { BAD = -1, SKIPPED = -2 };

#define PARAMETERS                                                                                               \
    GLOBAL slot_t *slots, GLOBAL term_t *terms, GLOBAL const item_t *matrices, GLOBAL const item_t *vectors,     \
        int term_count, int matrix_count, int vector_count, GLOBAL const void *a_js, place_t a_first, int a_bytes, \
        GLOBAL const void *x_js, place_t x_first, int x_bytes, place_t skip, int skips

// With no `bytes` there are no new indices, and `old` stays.
INLINE int index_at(GLOBAL const void *indices, place_t i, int bytes, int old, int count, place_t skip, int skips) {
    if (!bytes) return old;
    const place_t index = bytes == 4 ? ((GLOBAL const int *)indices)[i] : ((GLOBAL const place_t *)indices)[i];
    return skips && index == skip ? SKIPPED : index >= 0 && index < count ? (int)index : BAD;
}

#define ROUTE(i)                                                                                                 \
    route_term(slots + (i), terms, matrices, vectors,                                                            \
               index_at(a_js, a_first + (i), a_bytes, slots[i].a, matrix_count, skip, skips),                    \
               index_at(x_js, x_first + (i), x_bytes, slots[i].x, vector_count, skip, skips))

INLINE void route_term(GLOBAL slot_t *slot, GLOBAL term_t *terms, GLOBAL const item_t *matrices,
                       GLOBAL const item_t *vectors, int a, int x) {
    const slot_t was = *slot;
    term_t term = {0, 0, 0, 0, 0, a == SKIPPED || x == SKIPPED ? 0 : BAD};
    if (a >= 0 && x >= 0) {
        const item_t matrix = matrices[a], vector = vectors[x];
        if (matrix.rows == was.height && matrix.columns == was.width && vector.rows == was.width && vector.columns == 1) {
            term.a = matrix.start, term.row_step = matrix.row_step, term.column_step = matrix.column_step;
            term.x = vector.start, term.x_step = vector.row_step, term.width = was.width;
        }
    }
    slot->a = a, slot->x = x;
    if (was.place >= 0) terms[was.place] = term;
}
