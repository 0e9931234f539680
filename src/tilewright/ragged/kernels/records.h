// The records of a plan's tables, for C, CUDA and OpenCL. `problem.py` and `tables.py` fill them.
//
// Places and steps count elements. A step along an axis of one element is 0.

#ifdef __OPENCL_VERSION__
typedef long place_t;
#else
typedef long long place_t;
#endif

// One matrix times one vector. With a width of 0 it is left out, and with less an index was bad.
typedef struct __attribute__((aligned(16))) {
    place_t a, x;
    int row_step, column_step, x_step, width;
} term_t;

// A height of 0 pads a bundle.
typedef struct __attribute__((aligned(16))) {
    place_t y, y_in;
    int y_step, y_in_step, height, unused;
} output_t;

// The tile from `row` of a bundle of outputs, which start at `output` and have `terms` each, one after another.
typedef struct __attribute__((aligned(16))) {
    int output, row, first_term, terms;
} unit_t;
