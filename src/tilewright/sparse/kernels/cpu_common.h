// What the steps of a CPU kernel share: tables, rows of x and y, and the threads.
//
// A stage's work is cut into threads x chunks shares of equal cost. Share s of its step k is the units
// from shares[s * steps + k] up to those of the next share. A thread works through its own shares, which
// stay in its cache from call to call, and with chunks > 1 it then takes those that others have not reached.
// What a GPU block keeps in shared memory, a thread keeps in its `local` memory.

#include <stddef.h>

#include "team.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 64")
#define GLOBAL
#define ALIGNED(reals) __attribute__((may_alias))
#if REAL_BYTES == 8
#define REAL_WORD unsigned long long
#else
#define REAL_WORD unsigned
#endif

typedef REAL real;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;
// The end of x.
typedef const void *reading_t;

#include "numbers.h"
#include "cpu_vectors.h"

// As wide as an address, so that a field's constant terms fold into the address that it is used in.
typedef ptrdiff_t term_t, field_t;
#define FIELD(type, record, offset) (*(const type *)((record) + (offset)))
#define FETCH(table, index) ((table) + (size_t)(index) * table##_BYTES)
#define READ(table, field, index) table##_##field(FETCH(table, index), index)

INLINE item_t read_item(call_t call, const number_t *from) {
    if (!MANY || call.columns == ITEM) return *(const item_t *)from;
    item_t item = no_item();
    __builtin_memcpy(&item, from, call.columns * sizeof(number_t));
    return item;
}

// Past `columns` the item holds the start of x's next rows, which is quicker than leaving them out.
INLINE const item_t *item_of_x(call_t call, const number_t *from, item_t *spare) {
    if (!MANY || __builtin_expect((const char *)call.reading - (const char *)from >= sizeof(item_t), 1))
        return (const item_t *)from;
    return __builtin_memcpy(spare, from, call.columns * sizeof(number_t));
}

INLINE void write_item(call_t call, number_t *to, item_t item) {
    if (!MANY || call.columns == ITEM) *(item_t *)to = item;
    else __builtin_memcpy(to, &item, call.columns * sizeof(number_t));
}

INLINE void add_item_atomically(call_t call, number_t *to, item_t item) {
    for (int i = 0; i < call.columns * NUMBER_REALS; i++) {
        real *const sum = (real *)to + i, before, after;
        __atomic_load(sum, &before, __ATOMIC_RELAXED);
        do after = before + item.at[i];
        while (!__atomic_compare_exchange(sum, &before, &after, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    }
}

// The value at `index` of a section of values or codes.
INLINE number_t value_of(int values, const char *section, size_t index, const char *dictionary) {
    if (values == PLAIN) return ((const number_t *)section)[index];
    if (values == FLOAT32) return (number_t){{((const float *)section)[index]}};
    return ((const number_t *)dictionary)[values == SINGLE ? 1 : ((const uchar *)section)[index]];
}

typedef struct __attribute__((aligned(64))) { int next; } queue_t;

typedef struct {
    void (*run)(const call_t *call, const void *data, const int *share, char *local);
    const call_t *call;
    const void *data;
    const int *shares;
    char *locals;
    size_t local_bytes;
    int steps, threads, chunks;
    queue_t *queues;
} stage_t;

static void run_shares(void *argument, int me) {
    const stage_t *stage = argument;
    char *local = stage->locals + me * stage->local_bytes;
    if (stage->chunks == 1) return stage->run(stage->call, stage->data, stage->shares + me * stage->steps, local);
    for (int turn = 0; turn < stage->threads; turn++) {
        const int owner = (me + turn) % stage->threads;
        int *next = &stage->queues[owner].next, chunk;
        while (__atomic_load_n(next, __ATOMIC_RELAXED) < stage->chunks &&
               (chunk = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < stage->chunks)
            stage->run(stage->call, stage->data, stage->shares + (owner * stage->chunks + chunk) * stage->steps, local);
    }
}

static void run_stage(stage_t stage) {
    queue_t queues[stage.threads];
    for (int t = 0; stage.chunks > 1 && t < stage.threads; t++) queues[t].next = 0;
    stage.queues = queues;
    run_team(stage.threads, run_shares, &stage);
}
