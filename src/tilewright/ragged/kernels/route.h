// Gives one term its new matrix and vector. No index is used before it is found to be in range, and no item
// before it is found to have the term's shape. An item that an output overlaps has a shape that no term has.

#include "records.h"

typedef struct __attribute__((aligned(16))) {
    place_t start, unused;
    int rows, columns, row_step, column_step;
} item_t;

// A term's place in the plan's table or -1, its shape, and its indices now, each of which may be BAD or SKIPPED.
typedef struct { int place, height, width, a, x; } slot_t;

enum { BAD = -1, SKIPPED = -2, LISTED = -1 };

// New indices, of `bytes` each: in a row from place `first`, or if that is LISTED at `places`. With no `bytes` there
// are none, and the old ones stay.
#define INDICES(side) GLOBAL const place_t *side##_places, GLOBAL const void *side##_js, place_t side##_first, int side##_bytes

#define PARAMETERS                                                                                               \
    GLOBAL slot_t *slots, GLOBAL term_t *terms, GLOBAL const item_t *matrices, GLOBAL const item_t *vectors,     \
        int term_count, int matrix_count, int vector_count, INDICES(a), INDICES(x), place_t skip, int skips

INLINE int index_of(place_t term, INDICES(given), int old, int count, place_t skip, int skips) {
    if (!given_bytes) return old;
    const place_t i = given_first == LISTED ? given_places[term] : given_first + term;
    const place_t index = given_bytes == 4 ? ((GLOBAL const int *)given_js)[i] : ((GLOBAL const place_t *)given_js)[i];
    return skips && index == skip ? SKIPPED : index >= 0 && index < count ? (int)index : BAD;
}

#define ROUTE(i)                                                                                                 \
    route_term(slots + (i), terms, matrices, vectors,                                                            \
               index_of(i, a_places, a_js, a_first, a_bytes, slots[i].a, matrix_count, skip, skips),             \
               index_of(i, x_places, x_js, x_first, x_bytes, slots[i].x, vector_count, skip, skips))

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
