// Calls a CPU kernel as y = alpha A x + beta y on two Python objects, through the buffer protocol.
//
// The same checks and pointers take several times as long in Python. Anything out of the ordinary
// is declined, and left to Python to handle or to explain.

#include "builtin.h"

typedef REAL real;

typedef struct {
    ptrdiff_t rows, columns;
    bound_kernel_t kernel;
} plan_t;

enum { CODE = sizeof(real) == sizeof(float) ? 'f' : 'd' };

// A method of the plan's bytes that takes x, y and two floats. Returns whether it computed the product.
static void *product(void *self, void *const *arguments, ptrdiff_t count) {
    const plan_t *plan = python.bytes_of(self);
    buffer_t x, y;
    int done = 0;
    if (!get_array(arguments[0], &x, CODE, 1, &plan->columns, 0)) return python.bool_of(0);
    if (get_array(arguments[1], &y, CODE, 1, &plan->rows, WRITABLE)) {
        done = apart(&x, &y);
        if (done) {
            const struct { void *x, *y; real alpha, beta; } call = {
                x.start, y.start, python.double_of(arguments[2]), python.double_of(arguments[3])};
            run_bound(&plan->kernel, &call, sizeof call);
        }
        python.release_buffer(&y);
    }
    python.release_buffer(&x);
    return python.bool_of(done);
}

BUILTIN(product);
