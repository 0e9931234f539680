// What the CPU's two kernels share. Threads take one unit after another from a counter.
//
// A row of a block is read in vectors of VECTOR elements, which is at most k. So the last vector can end where the row
// does, by overlapping the one before it. PREFETCH: how many entries ahead a row is fetched, or 0.

#include <stddef.h>

#include "team.h"
#include "plan.h"

#define LANES (VECTOR < 4 ? 4 : VECTOR)
typedef REAL real;
typedef real cell_t;

#include "vectors.h"

// Interleaved blocks are done together, segment by segment: one alone would use only some of the caches' sets.
#define TOGETHER(batch) (INTERLEAVED ? (batch) : 1)
#define APART(batch) (INTERLEAVED ? 1 : (batch))

#define MIN(a, b) ((a) < (b) ? (a) : (b))

INLINE floats widened(halves codes, int type) {
    if (type == FP16) return from_fp16(codes);
    return (floats)(extended(codes) << 16);
}

#if IS_HALF(TYPE)
INLINE halves rounded(floats numbers) {
    if (TYPE == FP16) return to_fp16(numbers);
    return to_bf16(numbers);
}
#endif

// Lanes past VECTOR are zeros.
INLINE cells load_vector(const element_t *from) {
#if IS_HALF(TYPE)
    halves codes = {0};
    if (VECTOR == LANES) codes = *(const halves *)from;
    else EACH(i, VECTOR) codes[i] = from[i];
    return widened(codes, TYPE);
#else
    cells numbers = {0};
    if (VECTOR == LANES) numbers = *(const cells *)from;
    else EACH(i, VECTOR) numbers[i] = from[i];
    return numbers;
#endif
}

INLINE void prefetch(const element_t *row, int count) {
    for (int at = 0; at < count; at += 64 / sizeof(element_t)) __builtin_prefetch(row + at);
    __builtin_prefetch(row + count - 1);
}

INLINE long next_turn(long *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
