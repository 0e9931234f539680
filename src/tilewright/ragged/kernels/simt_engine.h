// What the classes of the SIMT engine share. simt_class.h says who does what.

#include "simt.h"
#include "types.h"
#include "halves.h"
#include "job.h"

#define TEAM (SIZE * BESIDE)
#define COLUMN_WAYS (SIZE * SPLITS / TERM_WAYS)
#define SUMS (VECTORS * ROWS)
#define MINE ((SUMS + SIZE - 1) / SIZE)
// From one member of a group to the next, in threads.
#define STRIDE (BY_COLUMN ? BESIDE : 1)
// The members that one warp adds by shuffles, and the parts that then meet in shared memory.
#define FOLDED (CAPABILITY ? LEAST(SIZE, MOST(32 / STRIDE, 1)) : 1)
#define PARTS (SIZE / FOLDED)
#define FINAL_PARTS (PARTS > 16 ? 16 : PARTS)
#define ROW_GAP (BY_COLUMN ? 1 : BESIDE)
// Unrolling it would cost registers that the whole kernel then lacks.
#define ROLLED _Pragma("unroll 1")

// The elements of A in one load, and the words that as many of X take.
enum { PIECE = 16 / sizeof(a_t), X_WORDS = PIECE * sizeof(x_t) / 4 };

// A barrier under a branch makes some OpenCL compilers copy all that follows it, so where the code is portable
// the kernel calls a class once for each phase, with the barriers between the calls.
enum { MULTIPLY, NARROW, FINISH };
#if CAPABILITY
#define IS_PHASE(which) 1
#define END_PHASE() BARRIER()
#else
#define IS_PHASE(which) (phase == (which))
#define END_PHASE()
#endif

#define WIDEN(element, type) ((type) == FP16 || (type) == BF16 ? (real)float_of(element, type) : (real)(element))
#define NOT_A_NUMBER float_of(0x7fc00000, FP32)

INLINE y_t narrow(real value) {
    if (Y_TYPE == FP16 || Y_TYPE == BF16) return half_of(value, Y_TYPE);
    return value;
}

INLINE real element_of(const uint *words, int i, int type) {
    if (type == BF16) return float_of(i & 1 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16, FP32);
    if (type == FP16) return float_of(i & 1 ? words[i / 2] >> 16 : words[i / 2], FP16);
    real_bits_t bits;
    UNROLLED for (int word = 0; word < WORDS; word++) bits.words[word] = words[i * WORDS + word];
    return bits.value;
}

// Ends a basic block, by a loop that no width enters. The assembler would otherwise put the first load's products
// ahead of the later loads, which saves registers and costs several trips to memory.
#if CAPABILITY
#define AFTER_LOADS(width)                                                                                       \
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %0, 0x7fffffff; NEVER: @p pmevent 0; @p bra NEVER; }"           \
                 ::"r"(width) : "memory")
#else
#define AFTER_LOADS(width)
#endif

// With `again`, its cache line will be wanted soon.
INLINE void load_or_clear(uint *words, GLOBAL const void *from, int bytes, int wanted, int again) {
    UNROLLED for (int i = 0; i < (bytes + 3) / 4; i++) words[i] = 0;
#if CAPABILITY >= 80
    // The assembler would put each load of `load_once` behind a branch of its own.
#define LOAD_IF_WANTED(hint)                                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" hint ".v4.u32 {%0, %1, %2, %3}, [%4]; }"   \
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])                                \
                 : "l"((GLOBAL const uint4 *)from + i), "r"(wanted))
    UNROLLED for (int i = 0; i < bytes / 16; i++, words += 4) {
        if (again) LOAD_IF_WANTED("");
        else LOAD_IF_WANTED(".L1::no_allocate");
    }
    if (bytes >= 16) return;
#endif
    if (wanted) load_once(words, (GLOBAL const char *)from, bytes, keeping(1), again);
}

// Whether every line suits loads of so many bytes.
#define ALIGNED(first, step, bytes) (!(((uint)(size_t)(first) | (uint)(step) * (uint)sizeof *(first)) % LEAST(bytes, 16)))
