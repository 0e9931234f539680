// What both engines share: the arguments, and the way from a sum to an element of Y.
//
// A_TYPE, X_TYPE and Y_TYPE are codes of types.h, and sums are `real`. Each of ALPHA, BETA and GAMMA is a number,
// or undefined if each output has its own. With IN_PLACE every output's Y_in is that output.
//
// A class's parameters. HEIGHT, WIDTH and TERMS are its shape, each 0 unless it is compiled in. A bundle has
// VECTORS outputs. A tile has ROWS x BESIDE rows, and is the work of SPLITS units, which lie side by side in the
// table. The last of them to end adds their sums, in order, so that no result depends on the timing.

#include "records.h"

#if A_TYPE == FP16 || A_TYPE == BF16
typedef unsigned short a_t;
#else
typedef real a_t;
#endif
#if X_TYPE == FP16 || X_TYPE == BF16
typedef unsigned short x_t;
#else
typedef real x_t;
#endif
#if Y_TYPE == FP16 || Y_TYPE == BF16
typedef unsigned short y_t;
#else
typedef real y_t;
#endif

// The tile from `row` of a bundle of outputs, which start at `output` and have `terms` each, one after another.
typedef struct __attribute__((aligned(16))) {
    int output, row, first_term, terms;
} unit_t;

// A height of 0 pads a bundle.
typedef struct __attribute__((aligned(32))) {
    place_t y, y_in;
    int y_step, y_in_step, height, unused;
#if !defined ALPHA || !defined BETA || !defined GAMMA
    real alpha, beta, gamma;
#endif
} output_t;

// The first four are one buffer, since NVIDIA's OpenCL driver takes a third of a microsecond for each.
typedef struct {
    GLOBAL const unit_t *units;
    GLOBAL const output_t *outputs;
    GLOBAL const term_t *terms;
    GLOBAL unsigned *partials;
    GLOBAL const a_t *a;
    GLOBAL const x_t *x;
    GLOBAL y_t *y;
    GLOBAL const y_t *y_in;
    place_t a_size, x_size;
} job_t;

#if IN_PLACE
#define JOB_PARAMETERS GLOBAL unsigned *tables, GLOBAL const a_t *a, GLOBAL const x_t *x, GLOBAL y_t *y
#define Y_IN y
#else
#define JOB_PARAMETERS GLOBAL unsigned *tables, GLOBAL const a_t *a, GLOBAL const x_t *x, GLOBAL y_t *y, GLOBAL const y_t *y_in
#define Y_IN y_in
#endif
#define JOB(a_size, x_size)                                                                                      \
    {(GLOBAL const unit_t *)tables, (GLOBAL const output_t *)tables, (GLOBAL const term_t *)tables, tables, a, x, y, \
     Y_IN, a_size, x_size}

#define LEAST(p, q) ((p) < (q) ? (p) : (q))
#define MOST(p, q) ((p) > (q) ? (p) : (q))
#define TILE (ROWS * BESIDE)

#ifdef ALPHA
#define ALPHA_OF(job, output) ((real)ALPHA)
#else
#define ALPHA_OF(job, output) (job).outputs[output].alpha
#endif
#ifdef BETA
#define BETA_OF(job, output) ((real)BETA)
#else
#define BETA_OF(job, output) (job).outputs[output].beta
#endif
#ifdef GAMMA
#define GAMMA_OF(job, output) ((real)GAMMA)
#else
#define GAMMA_OF(job, output) (job).outputs[output].gamma
#endif

#if defined __OPENCL_VERSION__ && !CAPABILITY
// OpenCL 1.2 lets only atomics carry data from one work-group to another.
#define PUBLISH(to, word) atomic_xchg(to, word)
#define FETCH(from) atomic_or(from, 0)
#define FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#define ARRIVE(counter) atomic_inc(counter)
#elif CAPABILITY
#define PUBLISH(to, word) (*(volatile GLOBAL unsigned *)(to) = (word))
#define FETCH(from) (*(volatile GLOBAL unsigned *)(from))
#define FENCE() asm volatile("fence.acq_rel.gpu;" ::: "memory")
#ifdef __OPENCL_VERSION__
#define ARRIVE(counter) atomic_inc(counter)
#else
#define ARRIVE(counter) atomicAdd(counter, 1)
#endif
#else
#define PUBLISH(to, word) (*(to) = (word))
#define FETCH(from) (*(from))
#define FENCE()
#define ARRIVE(counter) __atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL)
#endif

enum { WORDS = REAL_BYTES / 4 };

// Hands in one part of a sum. True for the last to do so, whose `sum` becomes the whole. An element's slot is a
// counter and then its parts. `parts` is a power of two, so the counter needs no reset.
INLINE int completes(GLOBAL unsigned *slots, place_t element, int part, int parts, real *sum) {
    GLOBAL unsigned *slot = slots + element * (1 + parts * WORDS);
    union { real value; unsigned words[WORDS]; } bits;
    bits.value = *sum;
    for (int i = 0; i < WORDS; i++) PUBLISH(slot + 1 + part * WORDS + i, bits.words[i]);
    FENCE();
    if (ARRIVE(slot) % parts != parts - 1) return 0;
    FENCE();
    real whole = 0;
    for (int first = 0; first < parts; first += 16) {
        UNROLLED for (int each = 0; each < LEAST(parts, 16); each++) {
            for (int i = 0; i < WORDS; i++) bits.words[i] = FETCH(slot + 1 + (first + each) * WORDS + i);
            whole += bits.value;
        }
    }
    *sum = whole;
    return 1;
}
