// Every pass, and the one that is compiled. `state.h` says what a pass is.
//
// PASS: its name. READS, SUMS: how many sums it takes from the pass before, and how many it makes.
// COLLECTS: whether each of its groups reads the sums of the same group, and not those of the first.
// COMBINES: whether its elements need a combination of the columns of GMRES's basis.

#include "scalars.h"
#include "state.h"
#include "common.h"
#include "cg.h"
#include "bicgstab.h"
#include "gmres.h"

#define JOIN(pass, part) pass##part
#define OF_PASS(pass, part) JOIN(pass, part)

#define VECTOR_PARAMETERS                                                                                          \
    vector_t b, vector_t x, vector_t r, vector_t p, vector_t q, vector_t y, vector_t z, vector_t t, vector_t shadow, \
        vector_t diagonal, vector_t basis, GLOBAL scalar_t *small, int stride
#define VECTORS {b, x, r, p, q, y, z, t, shadow, diagonal, basis, small, (size_t)stride}

// The partial sums of one real number, one for each of the `blocks`.
INLINE GLOBAL real *partials_of(GLOBAL char *record, int group, int which, int blocks) {
    return (GLOBAL real *)(record + STATE_BYTES) + ((size_t)group * MAX_SUMS * PARTS + which) * blocks;
}
