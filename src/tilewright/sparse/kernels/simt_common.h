// What the steps of a CUDA or OpenCL kernel share: tables, and sums across the lanes of a warp.
//
// BLOCK: threads a block. GROUP neighbouring threads make a lane: they read the same entries of the
// matrix, and each multiplies them by its own columns of x. CACHED: whether it is a CUDA kernel
// whose matrix stays in the L2 cache, so that its time is that of a warp's instructions and trips to memory.

#include "simt.h"

#define ALIGNED(reals) __attribute__((aligned(REAL_BYTES * (reals))))

typedef policy_t reading_t;

#include "numbers.h"

#define WARPS (BLOCK / 32)
#define LANES (32 / GROUP)
#if CACHED
// Through a shuffle, so that the compiler sees one value for the whole warp.
#define WARP_ID warp_id()
INLINE int warp_id(void) {
    int id = THREAD_ID / 32;
    asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(id));
    return id;
}
#else
#define WARP_ID (THREAD_ID / 32)
#endif
#define LANE_ID (THREAD_ID % 32 / GROUP)
#define WORDS(bytes) (((bytes) + 3) / 4 + !(bytes))

INLINE item_t read_item(call_t call, GLOBAL const number_t *from) { return *(GLOBAL const item_t *)from; }
INLINE void write_item(call_t call, GLOBAL number_t *to, item_t item) { *(GLOBAL item_t *)to = item; }
INLINE void add_item_atomically(call_t call, GLOBAL number_t *to, item_t item) {
    EACH(i, ITEM_REALS) ADD_ATOMICALLY(GLOBAL, (GLOBAL real *)to + i, item.at[i]);
}

// A row of a table as it was loaded. Fields are taken out where they are used, so nothing waits sooner.
typedef struct { uint words[8]; } record_t;
typedef uint term_t;
typedef int field_t;
#define FIELD(type, record, offset) ((type)((record).words[(offset) / 4] >> 8 * ((offset) % 4)))
#define FETCH(table, index, wanted) fetch(call, table, table##_BYTES, index, wanted)

INLINE record_t fetch(call_t call, GLOBAL const char *table, int bytes, int index, int wanted) {
    record_t record = {{0}};
    if (wanted) load_once(record.words, table + (size_t)index * bytes, bytes, call.reading, 1);
    return record;
}

// The `index`-th of the numbers of `bytes` each in these words.
INLINE uint unpack(const uint *words, int index, int bytes) {
    return bytes == 4 ? words[index]
                      : words[index * bytes / 4] >> 8 * (index * bytes % 4) & ((1u << 8 * bytes % 32) - 1);
}

// In terms of a step's parameters: what the stream holds for a value, and whether to read the floats in its place.
#define STORED_BYTES VALUE_BYTES(VALUES == FLOAT32 ? PLAIN : VALUES)
#define IS_NARROW (VALUES == FLOAT32 && !IS_FULL(dictionary))
#define VALUES_AT(stored, narrow) ((narrow) ? dictionary + UNIT + (size_t)((stored) - stream) / 2 : (stored))

// `from` is a result of VALUES_AT. `offset` and `bytes` are those of the stream.
INLINE void load_values(uint *words, GLOBAL const char *from, size_t offset, int bytes, int narrow, call_t call, int again) {
    if (narrow) load_once(words, from + offset / 2, bytes / 2, call.reading, again);
    else load_once(words, from + offset, bytes, call.reading, again);
}

// The `index`-th value in these words. `single` is the dictionary's first.
INLINE number_t value_of(int values, int narrow, const uint *words, int index, GLOBAL const char *dictionary,
                         number_t single) {
    if (values == DICTIONARY) return ((GLOBAL const number_t *)dictionary)[unpack(words, index, 1)];
    if (values == SINGLE) return single;
    if (narrow) {
        const union { uint word; float value; } bits = {words[index]};
        single.at[0] = bits.value;
        return single;
    }
    EACH(part, NUMBER_REALS) {
        real_bits_t bits;
        EACH(w, REAL_BYTES / 4) bits.words[w] = words[(index * NUMBER_REALS + part) * (REAL_BYTES / 4) + w];
        single.at[part] = bits.value;
    }
    return single;
}

INLINE number_t single_value(int values, GLOBAL const char *dictionary) {
    const number_t none = {{0}};
    return values == SINGLE ? ((GLOBAL const number_t *)dictionary)[1] : none;
}

// Every thread of the block calls these two. Without shuffles they use `count` items a thread of `exchange`.
//
// sum_lanes leaves, in the first of each `lanes` neighbouring lanes, their `count` sums.
// carry_lanes returns the sum of `tail` over the `reach` lanes before this one.
#if CAPABILITY

INLINE item_t item_from(item_t item, int thread) {
    EACH(i, ITEM_REALS) item.at[i] = shuffle(item.at[i], thread);
    return item;
}

INLINE void sum_lanes(item_t *sums, int count, int lanes, LOCAL item_t *exchange) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        if (distance >= lanes) break;
        EACH(i, count) sums[i] = plus(sums[i], item_from(sums[i], THREAD_ID ^ distance * GROUP));
    }
}

INLINE item_t carry_lanes(item_t tail, int reach, LOCAL item_t *exchange) {
    item_t carry = item_from(tail, THREAD_ID - GROUP);
    if (!reach) carry = no_item();
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        const item_t earlier = item_from(carry, THREAD_ID - distance * GROUP);
        if (distance < reach) carry = plus(carry, earlier);
    }
    return carry;
}

#else

INLINE void sum_lanes(item_t *sums, int count, int lanes, LOCAL item_t *exchange) {
    EACH(i, count) exchange[i * BLOCK + THREAD_ID] = sums[i];
    BARRIER();
    const int mine = LANE_ID & (lanes - 1) ? 0 : min(lanes, LANES);
    for (int lane = 1; lane < mine; lane++)
        EACH(i, count) sums[i] = plus(sums[i], exchange[i * BLOCK + THREAD_ID + lane * GROUP]);
    BARRIER();
}

INLINE item_t carry_lanes(item_t tail, int reach, LOCAL item_t *exchange) {
    exchange[THREAD_ID] = tail;
    BARRIER();
    item_t carry = no_item();
    for (int lane = 1; lane <= reach; lane++) carry = plus(carry, exchange[THREAD_ID - lane * GROUP]);
    BARRIER();
    return carry;
}

#endif

#if DOT

// A term for each warp from `first` on; or without shuffles, for each thread. All threads call it.
INLINE void leave_term(call_t call, int first) {
    const size_t thread = (size_t)BLOCK_ID * BLOCK + THREAD_ID;
    AWAIT_PREVIOUS();
#if CAPABILITY
    TERM term = *call.own_term;
    UNROLLED for (int distance = 16; distance; distance /= 2) {
        union { TERM value; real pieces[sizeof(TERM) / sizeof(real)]; } other = {term};
        EACH(i, (int)(sizeof(TERM) / sizeof(real))) other.pieces[i] = shuffle(other.pieces[i], THREAD_ID ^ distance);
        term += other.value;
    }
    if (THREAD_ID % 32 == 0) call.terms[first + thread / 32] = term;
#else
    call.terms[first + thread] = *call.own_term;
#endif
}

#endif

#ifndef __OPENCL_VERSION__

// A whole warp calls this after it has stored one of the `count` partial sums from `first` on. The warp
// that arrives last adds them all, in a fixed order. The count wraps to zero then, ready for the next call.
INLINE void finish_if_last(call_t call, int mode, int partials, int height, uint target, uint first, int count) {
    __syncwarp();
    uint arrived = 0;
    if (THREAD_ID % 32 == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(arrived)
                     : "l"(__cvta_generic_to_global(call.arrivals + first)), "r"(count - 1)
                     : "memory");
    __syncwarp();
    if (__shfl_sync(~0u, arrived, 0) != count - 1) return;
#if DOT
    // Which warp comes last varies, so the term has a place of its own.
    TERM term = 0;
    call.own_term = &term;
#endif
    for (int h = 0; h < height; h++) {
        item_t sum = no_item();
#pragma unroll 4
        for (int p = LANE_ID; p < count; p += LANES)
            EACH(i, ITEM_REALS) sum.at[i] += __ldcg(PARTIAL(call, first + p * height + h)->at + i);
        sum_lanes(&sum, 1, LANES, 0);
        if (LANE_ID == 0) deliver(call, mode, partials, target, h, sum);
    }
#if DOT
    if (THREAD_ID % 32 == 0) call.terms[first] = term;
#endif
}

#endif
