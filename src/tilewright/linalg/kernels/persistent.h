// What a persistent kernel is made of. It runs many iterations with the matrix and the vectors in shared memory.
//
// Each of the BLOCKS blocks has a PART of the rows, and those rows' elements of every vector. A vector that is
// multiplied goes on with the part's HALO: copies of the other parts' elements that its rows refer to. Before a product
// a block posts its EXPORTS, which are the elements that others need, and receives its halo. An entry of `halos` has the
// owner in its high 16 bits, and the index among the owner's exports in its low ones.
//
// A part's rows are sorted by length and cut into SLICES, each for one warp. A slice holds 32 entries for each step, and
// gives each row 2^lane_bits neighbouring lanes. Padding is zeros in column 0. The first slices, as many as fit, are
// copied to shared memory, and the others are read from the L2 cache.
//
// Every thread has the state, and advances it from the same sums. Each block has its own copy of GMRES's
// `small` too. CLUSTER: whether the blocks are one cluster.

#include "simt.h"

#define VECTOR_SPACE LOCAL
#define SUM_STRIDE 1
#define EACH_LANE(lane, count) UNROLLED for (int lane = 0; lane < 1; lane++)

#include "passes.h"
#include "sums.h"

#define MAX_REALS (MAX_SUMS * PARTS)

// The threads that work on one of GMRES's groups.
#define GROUP_LANES (CAPABILITY ? 32 : 1)

typedef struct { int row, halo, exported, slice, entry; } firsts_t;
typedef struct { int entry, steps, row, lane_bits; } __attribute__((aligned(16))) slice_t;
typedef struct { STORED at[PARTS]; } __attribute__((aligned(sizeof(STORED) * PARTS))) element_t;

#if BLOCKS > 1
#include "mail.h"
#else
typedef int mail_t;
#endif

typedef struct {
    int rows, halo, exported, slice_count, kept_entries;
    GLOBAL const int *order;
    GLOBAL const ushort *columns;
    GLOBAL const element_t *values;
    LOCAL int *halos;
    LOCAL ushort *exports, *kept_columns;
    LOCAL slice_t *slices;
    LOCAL element_t *kept_values;
    LOCAL real *exchange, *totals;
    mail_t mail;
} part_t;

#define EACH_OF(i, count) _Pragma("unroll 1") for (int i = THREAD_ID; i < (count); i += BLOCK)
// Takes the next piece of shared memory. `persistent.py` adds up the same sizes.
#define TAKE(type, count) (LOCAL type *)(shared + take(&used, (count) * (int)sizeof(type)))

INLINE int take(int *used, int bytes) {
    const int start = *used;
    *used += (bytes + 15) & ~15;
    return start;
}

// Between so many columns in global memory, `stride` elements apart, and the part's rows of them.
INLINE void load_vectors(const part_t *part, vector_t own, GLOBAL const char *whole, int columns, size_t stride) {
    EACH_OF(i, part->rows)
        for (int k = 0; k < columns; k++)
            ((LOCAL element_t *)own)[k * part->rows + i] = ((GLOBAL const element_t *)whole)[k * stride + part->order[i]];
}

INLINE void store_vectors(const part_t *part, vector_t own, GLOBAL char *whole, int columns, size_t stride) {
    EACH_OF(i, part->rows)
        for (int k = 0; k < columns; k++)
            ((GLOBAL element_t *)whole)[k * stride + part->order[i]] = ((LOCAL element_t *)own)[k * part->rows + i];
}

INLINE void exchange_halos(const part_t *part, LOCAL element_t *x, uint tag) {
#if BLOCKS > 1
    enum { AT_ONCE = 4 };
    union { element_t element; uint words[ELEMENT_LETTERS]; } bits;
    EACH_OF(i, part->exported) {
        bits.element = x[part->exports[i]];
        post(element_box(part->mail, BLOCK_ID, i), bits.words, ELEMENT_LETTERS, tag);
    }
    _Pragma("unroll 1") for (int first = THREAD_ID; first < part->halo; first += AT_ONCE * BLOCK) {
        ulong *boxes[AT_ONCE];
        uint words[AT_ONCE][ELEMENT_LETTERS];
        UNROLLED for (int b = 0, i = first; b < AT_ONCE; b++, i += BLOCK)
            boxes[b] = i < part->halo ? element_box(part->mail, part->halos[i] >> 16, part->halos[i] & 0xFFFF) : 0;
        receive(boxes, words, tag);
        UNROLLED for (int b = 0, i = first; b < AT_ONCE; b++, i += BLOCK) {
            UNROLLED for (int k = 0; k < ELEMENT_LETTERS; k++) bits.words[k] = words[b][k];
            if (i < part->halo) x[part->rows + i] = bits.element;
        }
    }
    BARRIER();
#endif
}

INLINE void add_product(STORED *sum, element_t a, element_t x) {
    sum[0] += a.at[0] * x.at[0];
#if COMPLEX
    sum[0] -= a.at[1] * x.at[1], sum[1] += a.at[0] * x.at[1] + a.at[1] * x.at[0];
#endif
}

// Loads for so many steps at once, also near the end, where the compiler's own unrolling would go one by one.
#define SUM_SLICE(values, columns, at_once)                                           \
    _Pragma("unroll 1") for (int e = first + lane; e < end; e += 32 * at_once) {      \
        element_t entries[at_once] = {0}, factors[at_once];                           \
        UNROLLED for (int k = 0; k < at_once; k++) {                                  \
            if (e + 32 * k < end) entries[k] = values[e + 32 * k];                    \
            factors[k] = x[e + 32 * k < end ? columns[e + 32 * k] : 0];               \
        }                                                                             \
        UNROLLED for (int k = 0; k < at_once; k++) add_product(sum, entries[k], factors[k]); \
    }

// target = A source. All threads call it.
INLINE void multiply(const part_t *part, vector_t source, vector_t target, uint tag) {
    LOCAL element_t *x = (LOCAL element_t *)source;
    const int lane = THREAD_ID % 32;
    BARRIER();
    exchange_halos(part, x, tag);
    for (int at = THREAD_ID / 32; at < part->slice_count; at += BLOCK / 32) {
        const int first = part->slices[at].entry, end = first + 32 * part->slices[at].steps;
        const int lane_bits = part->slices[at].lane_bits, row = part->slices[at].row + (lane >> lane_bits);
        STORED sum[2] = {0, 0};
        if (end <= part->kept_entries) SUM_SLICE(part->kept_values, part->kept_columns, 4)
        else SUM_SLICE(part->values, part->columns, 8)
#if CAPABILITY
        _Pragma("unroll 1") for (int distance = 1; distance < 1 << lane_bits; distance *= 2)
            UNROLLED for (int k = 0; k < PARTS; k++) sum[k] += shuffle(sum[k], lane ^ distance);
#endif
        if (row < part->rows && !(lane & ((1 << lane_bits) - 1))) put(target, row, scalar(sum[0], sum[1]));
    }
    BARRIER();
}

// From the block's `count` sums to those over all blocks, in `totals`. They use the mailboxes from `first_box` on.
// With `has_terms` the block's own are still to be added up. All threads call it.
INLINE void sum_blocks(const part_t *part, int count, int has_terms, int first_box, uint tag) {
#define OWN_SUM(k) (has_terms ? add_terms(part->exchange, k) : part->exchange[k])
#if BLOCKS > 1
    // A warp for each real number.
    const int lane = THREAD_ID % 32;
    _Pragma("unroll 1") for (int k = THREAD_ID / 32; k < count; k += BLOCK / 32) {
        const real_bits_t bits = {OWN_SUM(k)};
        if (lane == 0) post(sum_box(part->mail, BLOCK_ID, first_box + k), bits.words, SUM_LETTERS, tag);
    }
    _Pragma("unroll 1") for (int k = THREAD_ID / 32; k < count; k += BLOCK / 32) {
        enum { AT_ONCE = (BLOCKS + 31) / 32 };
        ulong *boxes[AT_ONCE];
        uint words[AT_ONCE][SUM_LETTERS];
        UNROLLED for (int b = 0, block = lane; b < AT_ONCE; b++, block += 32)
            boxes[b] = block < BLOCKS ? sum_box(part->mail, block, first_box + k) : 0;
        receive(boxes, words, tag);
        real total = 0;
        UNROLLED for (int b = 0; b < AT_ONCE; b++) {
            real_bits_t bits;
            UNROLLED for (int w = 0; w < SUM_LETTERS; w++) bits.words[w] = words[b][w];
            total += bits.value;
        }
        UNROLLED for (int distance = 1; distance < 32 && distance < BLOCKS; distance *= 2)
            total += shuffle(total, lane ^ distance);
        if (lane == 0) part->totals[k] = total;
    }
#else
    EACH_OF(k, count) part->totals[k] = OWN_SUM(k);
#endif
    BARRIER();
}

INLINE void read_sums(const part_t *part, int group, int count, scalar_t *sums) {
    LOCAL const real *totals = part->totals + group * MAX_REALS;
    UNROLLED for (int k = 0; k < count; k++) sums[k] = scalar(totals[k * PARTS], totals[k * PARTS + COMPLEX]);
}

// The lanes of a group call it with their `numbers`.
INLINE void leave_group_sums(const part_t *part, int group, real *numbers) {
#if CAPABILITY
    UNROLLED for (int distance = 16; distance; distance /= 2)
        UNROLLED for (int k = 0; k < MAX_REALS; k++) numbers[k] += shuffle(numbers[k], THREAD_ID ^ distance);
#endif
    if (THREAD_ID % GROUP_LANES == 0)
        UNROLLED for (int k = 0; k < MAX_REALS; k++) part->exchange[group * MAX_REALS + k] = numbers[k];
}
