// The record that the products, their routing and their reference share. `tables.py` fills it.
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
