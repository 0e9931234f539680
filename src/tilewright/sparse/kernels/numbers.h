// The arithmetic of a product, on every device: real or complex, for one vector or several.
//
// COMPLEX: whether a number is two reals. An item is the ITEM numbers that a thread holds of one row
// of x or y. MANY: whether those are blocks of vectors, stored row by row. DOT: whether a GPU also leaves the
// terms of the real part of x . A x, of the type TERM. SMOOTH: whether a GPU makes a step of `smoothed` in place of
// the product.

#include "format.h"

#ifndef DOT
#define DOT 0
#endif
#ifndef SMOOTH
#define SMOOTH 0
#endif

#define NUMBER_REALS (1 + COMPLEX)
#define ITEM_REALS (ITEM * NUMBER_REALS)
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
#if COMPLEX && ITEM > 8
// Only a CPU has such items. Unrolled, they are too much for GCC's vectoriser.
#define EACH_NUMBER(n) _Pragma("omp simd") for (int n = 0; n < ITEM; n++)
#else
#define EACH_NUMBER(n) EACH(n, ITEM)
#endif

typedef struct ALIGNED(NUMBER_REALS) { real at[NUMBER_REALS]; } number_t;
typedef struct ALIGNED(ITEM_REALS) { real at[ITEM_REALS]; } item_t;

#define VALUE_BYTES(values) ((values) == PLAIN ? (int)sizeof(number_t) : (values) == FLOAT32 ? 4 : (values) == DICTIONARY)
// In terms of the parameters of a step of slices.
#define NUMBERS (HEIGHT * BREADTH)
#define HAS(form) (FORMS >> -(form) & 1)

// What every step of one call knows. x and y start at this thread's first column, their rows are
// `stride` bytes apart, and the thread has `columns` of them: 0 if it only keeps its warp company.
// `reading` is what the device needs to know to read well.
typedef struct {
    GLOBAL const number_t *x;
    GLOBAL number_t *y;
    GLOBAL item_t *partials;
    GLOBAL uint *arrivals;
    number_t alpha, beta;
    uint rows, stride;
    int columns;
    reading_t reading;
#if DOT
    TERM *own_term;
    GLOBAL TERM *terms;
#endif
#if SMOOTH
    GLOBAL const number_t *inverse;
    GLOBAL const OUTER *b;
    GLOBAL OUTER *out;
    int ends;
#endif
} call_t;

#define ROW(array, call, row) \
    ((GLOBAL number_t *)((GLOBAL char *)(array) + (size_t)(row) * (MANY ? (call).stride : (uint)sizeof(number_t))))
#define PARTIAL(call, index) ((call).partials + (size_t)(index) * GROUP)

INLINE item_t no_item(void) {
    item_t zero;
    EACH(i, ITEM_REALS) zero.at[i] = 0;
    return zero;
}

INLINE item_t plus(item_t sum, item_t more) {
    EACH(i, ITEM_REALS) sum.at[i] += more.at[i];
    return sum;
}

INLINE item_t plus_product(item_t sum, number_t factor, item_t item) {
    const real re = factor.at[0], im = factor.at[COMPLEX];
    EACH_NUMBER(n) {
        const int i = n * NUMBER_REALS, j = i + COMPLEX;
        sum.at[i] += re * item.at[i];
        if (COMPLEX) sum.at[j] += re * item.at[j], sum.at[i] += -im * item.at[j], sum.at[j] += im * item.at[i];
    }
    return sum;
}

// A real factor keeps the two halves apart, so an infinity in one makes no NaN in the other.
INLINE item_t scaled(number_t factor, item_t item) {
    if (COMPLEX && factor.at[COMPLEX] != 0) return plus_product(no_item(), factor, item);
    EACH(i, ITEM_REALS) item.at[i] *= factor.at[0];
    return item;
}

INLINE int is_zero(number_t number) { return number.at[0] == 0 && number.at[COMPLEX] == 0; }

INLINE int is_padding(number_t number) {
    const union { real value; REAL_WORD word; } bits = {number.at[0]};
    return bits.word == (REAL_WORD)1 << (8 * REAL_BYTES - 1);
}

INLINE item_t read_item(call_t call, GLOBAL const number_t *from);
INLINE void write_item(call_t call, GLOBAL number_t *to, item_t item);
INLINE void add_item_atomically(call_t call, GLOBAL number_t *to, item_t item);

#if SMOOTH
// A row of x + alpha * inverse * (b - A x), or with alpha = 0 of b - A x. It goes to y, or with `ends` to `out`.
// That and b hold OUTER numbers, which may be wider than the matrix's.
INLINE void smoothed(call_t call, size_t row, item_t sum) {
    const int is_residual = call.alpha.at[0] == 0;
    number_t factor = {{1}};
    item_t before = no_item();
    if (!is_residual) factor = call.inverse[row], before = read_item(call, call.x + row);
    EACH(i, NUMBER_REALS) sum.at[i] = (real)(call.b[row * NUMBER_REALS + i] - sum.at[i]), factor.at[i] *= call.alpha.at[0];
    if (!is_residual) sum = plus_product(before, factor, sum);
    if (call.ends) EACH(i, NUMBER_REALS) call.out[row * NUMBER_REALS + i] = sum.at[i];
    else write_item(call, call.y + row, sum);
}
#endif

// Hands on the sum for row `down` of a segment. With beta = 0, y is not read: it may hold NaNs.
INLINE void deliver(call_t call, int mode, int partials, uint target, int down, item_t sum) {
    if (MANY && !call.columns) return;
    if (partials && target >= call.rows) {
        *PARTIAL(call, target - call.rows + down) = sum;
    } else if (!down || target + down < call.rows) {
#if SMOOTH
        smoothed(call, target + down, sum);
#else
        GLOBAL number_t *to = ROW(call.y, call, target + down);
#if DOT
        const item_t factor = read_item(call, call.x + target + down);
        EACH(i, ITEM_REALS) *call.own_term += (TERM)factor.at[i] * sum.at[i];
#endif
        sum = scaled(call.alpha, sum);
        if (mode == ADD) sum = plus(sum, read_item(call, to));
        if (mode == SET && !is_zero(call.beta)) sum = plus(sum, scaled(call.beta, read_item(call, to)));
        if (mode == ATOMIC) add_item_atomically(call, to, sum);
        else write_item(call, to, sum);
#endif
    }
}
