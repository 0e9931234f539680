// What the classes of the vector engine share, in C or in the OpenCL of a CPU. vector_class.h says who does what.

#ifdef __OPENCL_VERSION__
#include "simt.h"
#else
#include "team.h"
#define GLOBAL
typedef REAL real;
#endif
#include "types.h"

typedef real cell_t;
#include "vectors.h"
#include "job.h"

#define COLUMN_WAYS (SPLITS / TERM_WAYS)
#define CHAINS MOST(LEAST(SIZE / LANES, 8), 1)
#define IS_HALF(type) ((type) == FP16 || (type) == BF16)

// OpenCL wants every lane of a vector's initializer.
#define SAME(value, lane) value
#define SPREAD(type, value) ((type){EACH_LANE(SAME, value)})

enum { SHORT_ROW_BYTES = 1024, AHEAD_BYTES = 4096 };

typedef __typeof__(SPREAD(cells, 0) < SPREAD(cells, 0)) mask_t;

INLINE cells widened(halves codes, int type) {
    return __builtin_convertvector(type == FP16 ? from_fp16(codes) : (floats)(extended(codes) << 16), cells);
}

INLINE halves narrowed(cells values) {
    const floats singles = __builtin_convertvector(values, floats);
    return Y_TYPE == FP16 ? to_fp16(singles) : to_bf16(singles);
}

INLINE cells load_vector(GLOBAL const void *from, int type) {
    if (IS_HALF(type)) return widened(*(GLOBAL const halves *)from, type);
    return *(GLOBAL const cells *)from;
}

INLINE real load_element(GLOBAL const void *from, int type) {
    if (IS_HALF(type)) return widened(SPREAD(halves, *(GLOBAL const unsigned short *)from), type)[0];
    return *(GLOBAL const real *)from;
}

INLINE void store_vector(GLOBAL y_t *to, cells values) {
    if (IS_HALF(Y_TYPE)) *(GLOBAL halves *)to = narrowed(values);
    else *(GLOBAL cells *)to = values;
}

INLINE void store_element(GLOBAL y_t *to, real value) {
    *to = IS_HALF(Y_TYPE) ? narrowed(SPREAD(cells, value))[0] : value;
}

#define NUMBER(unused, lane) lane
INLINE mask_t lanes_between(int first, int end) {
    const cells numbers = {EACH_LANE(NUMBER, )};
    return (numbers >= (real)first) & (numbers < (real)end);
}

// A product's operands, from a tile's first row and a unit's first column.
typedef struct {
    GLOBAL const a_t *a;
    GLOBAL const x_t *x;
    place_t row_step, column_step, x_step;
    int width;
} product_t;

// One copy of these serves every class, which compiles sooner.
#define OUTLINE static __attribute__((noinline, unused))

OUTLINE void by_elements(real *sums, const product_t p, int first, int count) {
    for (int r = first; r < count; r++) {
        real sum = 0;
        for (int c = 0; c < p.width; c++)
            sum += load_element(p.a + r * p.row_step + c * p.column_step, A_TYPE) * load_element(p.x + c * p.x_step, X_TYPE);
        sums[r] += sum;
    }
}

INLINE void add_columns(real *sums, const product_t p, int first, const int columns, int count) {
    real x[4];
    UNROLLED for (int c = 0; c < columns; c++) x[c] = load_element(p.x + (first + c) * p.x_step, X_TYPE);
    for (int r = 0; r < count; r += LANES) {
        cells sum = load_vector(p.a + first * p.column_step + r, A_TYPE) * x[0];
        UNROLLED for (int c = 1; c < columns; c++) sum += load_vector(p.a + (first + c) * p.column_step + r, A_TYPE) * x[c];
        *(cells *)(sums + r) += sum;
    }
}

// With `room`, a vector may pass the last row. What it finds there lands in sums that are never used.
OUTLINE void by_columns(real *sums, const product_t p, int count, int room) {
    const int whole = room ? count : count / LANES * LANES;
    int c = 0;
    for (; c + 4 <= p.width; c += 4) add_columns(sums, p, c, 4, whole);
    for (; c < p.width; c++) add_columns(sums, p, c, 1, whole);
    if (whole < count) by_elements(sums, p, whole, count);
}

// What makes a tile's contiguous results. Its sums are `sums`, or if that is null `column` times x.
typedef struct {
    GLOBAL const y_t *y_in;
    const real *sums;
    GLOBAL const a_t *column;
    real x, alpha, beta, gamma;
} results_t;

INLINE cells results_from(const results_t of, int row) {
    cells rest = SPREAD(cells, of.gamma);
    if (of.beta != 0) rest += of.beta * load_vector(of.y_in + row, Y_TYPE);
    if (of.sums) return rest + of.alpha * *(const cells *)(of.sums + row);
    return rest + of.alpha * (load_vector(of.column + row, A_TYPE) * of.x);
}

// At least a vector of them. The last overlaps the one before, so it is worked out before any of Y changes.
INLINE void store_results(const job_t job, int output, GLOBAL y_t *y, GLOBAL const y_t *y_in, int count,
                          const real *sums, GLOBAL const a_t *column, real x) {
    const results_t of = {y_in, sums, column, x, ALPHA_OF(job, output), BETA_OF(job, output), GAMMA_OF(job, output)};
    const cells last = results_from(of, count - LANES);
    for (int r = 0; r < count - LANES; r += LANES) store_vector(y + r, results_from(of, r));
    store_vector(y + count - LANES, last);
}
