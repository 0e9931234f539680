// The host's passes over a part of a matrix. `native.py` calls them.
//
// They make two libraries, which compile side by side in about the same time: SLICES says which.
//
// Segment p holds the entries starts[p] .. starts[p] + lengths[p] - 1, in rising columns. An entry is
// `numbers` numbers (more than one for a dense block), each of `reals` reals (two if complex).

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef REAL real;

#include "../kernels/format.h"
#include "team.h"

typedef struct {
    const int *starts, *lengths, *targets, *indices;
    const real *values;
    int segments, columns, numbers, reals, threads;
} part_t;

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// One step of a pass, such as a row or a slice. `job` holds the pass's arguments. Returns what went wrong, or 0.
typedef int step_t(const part_t *part, const void *job, long index);

typedef struct {
    const part_t *part;
    const void *job;
    long count, portion, next;
    int status;
} pass_t;

static inline __attribute__((always_inline)) void take_portions(pass_t *pass, step_t *step) {
    const part_t *part = pass->part;
    const void *job = pass->job;
    const long count = pass->count, portion = pass->portion;
    int status = 0;
    for (long first; (first = __atomic_fetch_add(&pass->next, portion, __ATOMIC_RELAXED)) < count;)
        for (long index = first; index < MIN(first + portion, count); index++) status |= step(part, job, index);
    __atomic_fetch_or(&pass->status, status, __ATOMIC_RELAXED);
}

static int run_pass(const part_t *part, work_t *member, const void *job, long count) {
    // In about 64 portions a thread, since rows are uneven.
    pass_t pass = {part, job, count, 1 + count / (64 * part->threads)};
    run_team(MAX(MIN(part->threads, count), 1), member, &pass);
    return pass.status;
}

// Opens the definition of a step, and gives it a loop of its own so that it can be inlined there.
#define STEP(name)                                                                                   \
    static inline step_t name;                                                                       \
    static void name##_member(void *pass, int member) { take_portions(pass, name); }                 \
    static inline int name
// Runs a step for each index below `count`, on the part's threads, with a job of the type NAME_t that has the
// remaining arguments as its fields. Gives the bitwise or of the steps' results.
#define IN_PARALLEL(name, count, ...) run_pass(part, name##_member, &(name##_t){__VA_ARGS__}, count)

#include "values.h"
#if SLICES
#include "slices.h"
#else
#include "parts.h"
#include "bands.h"
#include "triangle.h"
#include "reference.h"
#endif
