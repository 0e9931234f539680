// What the GPU's two kernels share.
//
// A TEAM of LANES neighbouring threads reads one row of a block at a time. Each thread has STACK pieces of VECTOR
// elements, LANES pieces apart. The teams that share a segment are its WAYS, and take its entries in turn, UNROLL each
// at once. A unit's segments are sorted by length, so a warp's first is its longest.

#include "simt.h"
#include "plan.h"
#include "halves.h"

#define TILE (LANES * STACK * VECTOR)
#define TEAMS (BLOCK / LANES)
#define LANE (THREAD_ID % LANES)
// With shuffles the lanes divide the loads of indices and values among them.
#define SHARERS (CAPABILITY ? LANES : 1)
#define OWN_ENTRIES ((UNROLL + SHARERS - 1) / SHARERS)
#define STEP_OF(own) ((own) * SHARERS + THREAD_ID % SHARERS)

typedef struct { element_t at[VECTOR]; } __attribute__((aligned(sizeof(element_t) * VECTOR))) piece_t;
// Loaded as words, which keeps 16-bit elements two to a register.
typedef union {
    piece_t piece;
    struct { uint at[(sizeof(piece_t) + 3) / 4]; } words;
} loaded_t;

INLINE loaded_t load_piece(GLOBAL const char *from, int wanted) {
    loaded_t loaded;
    EACH(w, (int)(sizeof(piece_t) + 3) / 4) loaded.words.at[w] = 0;
    if (sizeof(piece_t) == 2 && wanted) loaded.words.at[0] = *(GLOBAL const ushort *)from;
    if (sizeof(piece_t) == 4 && wanted) loaded.words.at[0] = *(GLOBAL const uint *)from;
    if (sizeof(piece_t) == 8 && wanted) {
        const uint2 pair = *(GLOBAL const uint2 *)from;
        EACH(w, (int)sizeof(piece_t) / 4) loaded.words.at[w] = w ? pair.y : pair.x;
    }
    if (sizeof(piece_t) == 16 && wanted) {
        const uint4 four = *(GLOBAL const uint4 *)from;
        EACH(w, (int)sizeof(piece_t) / 4) loaded.words.at[w] = w == 0 ? four.x : w == 1 ? four.y : w == 2 ? four.z : four.w;
    }
    return loaded;
}

INLINE real number_of(loaded_t loaded, int i) {
#if IS_HALF(TYPE)
    const uint word = loaded.words.at[i / 2];
    return TYPE == BF16 && i % 2 ? float_of(word & 0xFFFF0000, FP32) : float_of(i % 2 ? word >> 16 : word, TYPE);
#else
    return loaded.piece.at[i];
#endif
}

INLINE element_t element_of(real number) {
#if IS_HALF(TYPE)
    return half_of(number, TYPE);
#else
    return number;
#endif
}

#if CAPABILITY
INLINE int shuffle_int(int value, int thread) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(thread));
    return value;
}
#define OF_STEP(shuffled, own, step) (LANES == 1 ? own[step] : shuffled(own[(step) / LANES], THREAD_ID - LANE + (step) % LANES))
#define LONGEST_IN_WARP(length) shuffle_int(length, 0)
// The first of the warp's segments in a round, given the thread's own.
#define FIRST_IN_WARP(index, way_bits) ((index) - (THREAD_ID % 32 / LANES >> (way_bits)))
#else
#define OF_STEP(shuffled, own, step) own[step]
#define LONGEST_IN_WARP(length) (length)
#define FIRST_IN_WARP(index, way_bits) (index)
#endif

INLINE segment_t segment_at(GLOBAL const segment_t *segments, unit_t unit, int index) {
    segment_t segment = segments[unit.first_segment + min(index, unit.segments - 1)];
    if (index >= unit.segments) segment.length = 0;
    return segment;
}
