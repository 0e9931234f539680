// Calls a CPU kernel on Python objects, through the buffer protocol. For a small product the same checks in
// Python would take as long as the kernel. Anything out of the ordinary is left to Python.

#include "builtin.h"
#include "kernels/forms.h"

enum { A, B, C, FIRST, SECOND, ARRAYS };

// A first size of 0 stands for the call's m.
typedef struct { ptrdiff_t dimensions, turned, shape[5]; char formats[8]; } form_t;

typedef struct {
    form_t forms[ARRAYS];
    void *none;
    bound_kernel_t kernel;
} plan_t;

typedef struct {
    void *arrays[ARRAYS];
    int codes, count;
} call_t;

// The format that the object has, of those allowed, or 0.
static char take(void *object, buffer_t *view, form_t form, ptrdiff_t m, int flags) {
    if (!form.shape[0]) form.shape[0] = m;
    const char *format = form.formats;
    while (*format && !get_array(object, view, *format, form.dimensions, form.shape, flags | form.turned * F_CONTIGUOUS))
        format++;
    return *format;
}

// A method of the plan's bytes that takes the arrays, and then m. Returns whether it computed the product.
static void *product(void *self, void *const *arguments, ptrdiff_t count) {
    const plan_t *plan = python.bytes_of(self);
    call_t call = {.count = (ptrdiff_t)python.address_of(arguments[ARRAYS])};
    buffer_t views[ARRAYS];
    int held = 0, done = 1;
    for (int i = 0; i < ARRAYS && done; i++) {
        if (i >= FIRST && arguments[i] == plan->none) continue;
        const char format = take(arguments[i], views + held, plan->forms[i], call.count, (i == C) * WRITABLE);
        if ((done = format)) call.arrays[i] = views[held++].start;
        const int code = format == 'e' ? FP16 : format == 'f' ? FP32 : format == 'i' ? INT32 : INT64;
        if (i >= FIRST) call.codes |= code << 4 * (i - FIRST);
    }
    for (int i = 0; i < held && done; i++) done = i == C || apart(views + i, views + C);
    if (done) run_bound(&plan->kernel, &call, sizeof call);
    while (held) python.release_buffer(views + --held);
    return python.bool_of(done);
}

BUILTIN(product);
