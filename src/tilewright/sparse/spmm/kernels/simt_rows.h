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

// VECTOR elements, as words.
#define PIECE_BYTES (VECTOR * (IS_HALF(TYPE) ? 2 : REAL_BYTES))
#define PIECE_WORDS ((PIECE_BYTES + 3) / 4)
typedef struct { uint words[PIECE_WORDS]; } piece_t;

// Never under a condition, for which NVIDIA's assembler would wait for each load and move its registers.
INLINE piece_t load_piece(GLOBAL const char *from) {
    piece_t piece;
    uint *words = piece.words;
#if CAPABILITY && PIECE_BYTES == 16
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from));
#elif PIECE_BYTES == 16
    const uint4 four = *(GLOBAL const uint4 *)from;
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
#elif PIECE_BYTES == 8
    const uint2 pair = *(GLOBAL const uint2 *)from;
    words[0] = pair.x, words[1] = pair.y;
#else
    words[0] = PIECE_BYTES == 4 ? *(GLOBAL const uint *)from : *(GLOBAL const ushort *)from;
#endif
    return piece;
}

INLINE real number_of(piece_t piece, int i) {
#if IS_HALF(TYPE)
    const uint word = piece.words[i / 2];
    return TYPE == BF16 && i % 2 ? float_of(word & 0xFFFF0000, FP32) : float_of(i % 2 ? word >> 16 : word, TYPE);
#else
    real_bits_t bits;
    EACH(w, REAL_BYTES / 4) bits.words[w] = piece.words[i * (REAL_BYTES / 4) + w];
    return bits.value;
#endif
}

INLINE void store_piece(GLOBAL element_t *to, const real *numbers) {
    uint words[4] = {0, 0, 0, 0};
#if TYPE == BF16 && VECTOR > 1 && CAPABILITY >= 80
    EACH(w, PIECE_WORDS) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[w]) : "f"(numbers[2 * w + 1]), "f"(numbers[2 * w]));
#elif IS_HALF(TYPE)
    EACH(i, VECTOR) words[i / 2] |= (uint)half_of(numbers[i], TYPE) << i % 2 * 16;
#else
    EACH(i, VECTOR) {
        const real_bits_t bits = {numbers[i]};
        EACH(w, REAL_BYTES / 4) words[i * (REAL_BYTES / 4) + w] = bits.words[w];
    }
#endif
    uint2 pair;
    uint4 four;
    pair.x = four.x = words[0], pair.y = four.y = words[1], four.z = words[2], four.w = words[3];
    if (PIECE_BYTES == 2) *(GLOBAL ushort *)to = words[0];
    if (PIECE_BYTES == 4) *(GLOBAL uint *)to = words[0];
    if (PIECE_BYTES == 8) *(GLOBAL uint2 *)to = pair;
    if (PIECE_BYTES == 16) *(GLOBAL uint4 *)to = four;
}

#if CAPABILITY

// From the lane of that number among each `width` neighbouring threads.
INLINE uint word_from(uint word, int lane, int width) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, -1;" : "+r"(word) : "r"(lane), "r"((32 - width) << 8 | 31));
    return word;
}

INLINE real real_from(real number, int lane, int width) {
    real_bits_t bits = {number};
    EACH(w, REAL_BYTES / 4) bits.words[w] = word_from(bits.words[w], lane, width);
    return bits.value;
}

#define OF_STEP(shuffled, own, step) (LANES == 1 ? own[step] : shuffled(own[(step) / LANES], (step) % LANES, LANES))
#define LONGEST_IN_WARP(length) word_from(length, 0, 32)
// The first of the warp's segments in a round, given the thread's own.
#define FIRST_IN_WARP(index, way_bits) ((index) - (THREAD_ID % 32 / LANES >> (way_bits)))

#else

#define OF_STEP(shuffled, own, step) own[step]
#define LONGEST_IN_WARP(length) (length)
#define FIRST_IN_WARP(index, way_bits) (index)

#endif

INLINE GLOBAL const char *row_at(GLOBAL const char *block, uint row, uint row_bytes) { return block + (size_t)row * row_bytes; }

// How many of a segment's entries are this way's. The first of them is `way` entries in.
INLINE int steps_of(segment_t segment, int way, int way_bits) { return (segment.length - way + (1 << way_bits) - 1) >> way_bits; }

INLINE segment_t segment_at(GLOBAL const segment_t *segments, unit_t unit, int index) {
    segment_t segment = segments[unit.first_segment + min(index, unit.segments - 1)];
    if (index >= unit.segments) segment.length = 0;
    return segment;
}
