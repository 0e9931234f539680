// Calls a CPU kernel as y = alpha A x + beta y on two Python objects, through the buffer protocol.
//
// The same checks and pointers take several times as long in Python. Anything out of the ordinary
// is declined, and left to Python to handle or to explain. Python.h is not needed: Py_buffer and
// PyMethodDef are part of the stable ABI, and Python fills in the table of its functions.

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef REAL real;

typedef struct {
    char *start;
    void *owner;
    ptrdiff_t bytes, itemsize;
    int readonly, dimensions;
    const char *format;
    ptrdiff_t *shape, *strides, *suboffsets;
    void *internal;
} buffer_t;

struct {
    int (*get_buffer)(void *, buffer_t *, int);
    void (*release_buffer)(buffer_t *);
    void (*clear_error)(void);
    void *(*release_gil)(void);
    void (*take_gil)(void *);
    const void *(*bytes_of)(void *);
    double (*double_of)(void *);
    void *(*bool_of)(long);
} python;

typedef struct {
    void (*kernel)(const void *);
    ptrdiff_t rows, columns, leading_bytes;
    // The kernel's packed arguments up to x, padded to a pointer's alignment.
    char leading[];
} plan_t;

enum { WRITABLE = 0x1, FORMAT = 0x4, C_CONTIGUOUS = 0x38, FASTCALL = 0x80 };

static int get_vector(void *object, buffer_t *view, ptrdiff_t length, int flags) {
    if (python.get_buffer(object, view, flags | FORMAT | C_CONTIGUOUS)) {
        python.clear_error();
        return 0;
    }
    if (view->dimensions == 1 && view->shape[0] == length && (uintptr_t)view->start % sizeof(real) == 0 &&
        strcmp(view->format, sizeof(real) == sizeof(float) ? "f" : "d") == 0)
        return 1;
    python.release_buffer(view);
    return 0;
}

// A method of the plan's bytes that takes x, y and two floats. Returns whether it computed the product.
static void *product(void *self, void *const *arguments, ptrdiff_t count) {
    const plan_t *plan = python.bytes_of(self);
    buffer_t x, y;
    int done = 0;
    if (!get_vector(arguments[0], &x, plan->columns, 0)) return python.bool_of(0);
    if (get_vector(arguments[1], &y, plan->rows, WRITABLE)) {
        const uintptr_t x_at = (uintptr_t)x.start, y_at = (uintptr_t)y.start;
        done = x_at + x.bytes <= y_at || y_at + y.bytes <= x_at;
        if (done) {
            const struct { void *x, *y; real alpha, beta; } call = {
                x.start, y.start, python.double_of(arguments[2]), python.double_of(arguments[3])};
            char packed[plan->leading_bytes + sizeof call];
            memcpy(packed, plan->leading, plan->leading_bytes);
            memcpy(packed + plan->leading_bytes, &call, sizeof call);
            void *thread = python.release_gil();
            plan->kernel(packed);
            python.take_gil(thread);
        }
        python.release_buffer(&y);
    }
    python.release_buffer(&x);
    return python.bool_of(done);
}

struct { const char *name; void *function; int flags; const char *doc; } method = {"product", product, FASTCALL};
