// Calls a CPU kernel on three Python objects, through the buffer protocol. For a small product the same
// checks in Python would take as long as the kernel. Anything out of the ordinary is left to Python.

#include "builtin.h"

typedef struct {
    struct { ptrdiff_t shape[2], code, by_row; } forms[3];
    bound_kernel_t kernel;
} plan_t;

// A method of the plan's bytes that takes a, b and c. Returns whether it computed the product.
static void *product(void *self, void *const *arguments, ptrdiff_t count) {
    const plan_t *plan = python.bytes_of(self);
    buffer_t views[3];
    int held = 0;
    while (held < 3 && get_array(arguments[held], views + held, plan->forms[held].code, 2, plan->forms[held].shape,
                                 (plan->forms[held].by_row ? 0 : F_CONTIGUOUS) | (held == 2 ? WRITABLE : 0)))
        held++;
    const int done = held == 3 && apart(views, views + 2) && apart(views + 1, views + 2);
    if (done) {
        void *const call[] = {views[0].start, views[1].start, views[2].start};
        run_bound(&plan->kernel, call, sizeof call);
    }
    while (held) python.release_buffer(views + --held);
    return python.bool_of(done);
}

BUILTIN(product);
