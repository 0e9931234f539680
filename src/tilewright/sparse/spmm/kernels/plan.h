// The plan of work that every kernel here follows. `plan.py` makes it.
//
// Entries stay in CSR order, so a call's values and a sampled product's results need no packing. A SEGMENT is a run of
// one row's entries. A UNIT is a run of segments, for one block of a GPU or one turn of a CPU's thread.
//
// A dense block is stored by rows of k elements, which are of the type TYPE; a value is of VALUE_TYPE. The types are
// those of `types.h`. Sums are of `real`. A kernel takes TILE columns at a time.

#include "types.h"

typedef struct {
    int first_entry, length;
    // On a GPU, a negative row ~p stands for the p-th partial sum of the longest rows.
    int row;
    // On a CPU, whether an earlier segment has written the row already.
    int continues;
} __attribute__((aligned(16))) segment_t;

typedef struct {
    int first_segment, segments;
    // On a GPU, 2^way_bits teams share each segment.
    int way_bits;
    // On a CPU, `columns` is in the order of the segments, so that a prefetch can look past the end of one.
    int first_column;
} __attribute__((aligned(16))) unit_t;

#if TYPE == FP16 || TYPE == BF16
typedef unsigned short element_t;
#else
typedef REAL element_t;
#endif

#if VALUE_TYPE == FP16 || VALUE_TYPE == BF16
typedef unsigned short value_t;
#else
typedef REAL value_t;
#endif

// The blocks of a batch follow one another, or if INTERLEAVED lie side by side. In elements: where a member's block
// starts, and how far apart its rows are.
#define BLOCK_START(member, rows, k) ((size_t)(member) * (INTERLEAVED ? 1 : (rows)) * (k))
#define PITCH(batch, k) ((size_t)(INTERLEAVED ? (batch) : 1) * (k))

#define IS_HALF(type) ((type) == FP16 || (type) == BF16)
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
