// What a C function needs to be a Python builtin that reads arrays through the buffer protocol.
//
// Python.h is not needed: Py_buffer and PyMethodDef are part of the stable ABI, and builtin.py fills in
// the table of Python's functions. BUILTIN(function) exports one that takes (self, arguments, count).

#include <stddef.h>
#include <stdint.h>
#include <string.h>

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
    void *(*address_of)(void *);
} python;

enum { WRITABLE = 0x1, FORMAT = 0x4, C_CONTIGUOUS = 0x38, F_CONTIGUOUS = 0x58, FASTCALL = 0x80 };

// Whether the object is a contiguous, aligned array of this format and shape, by rows unless `flags` has
// F_CONTIGUOUS. If so, the caller releases `view`.
static int get_array(void *object, buffer_t *view, char format, int dimensions, const ptrdiff_t *shape, int flags) {
    if (python.get_buffer(object, view, flags | FORMAT | (flags & F_CONTIGUOUS ? 0 : C_CONTIGUOUS))) {
        python.clear_error();
        return 0;
    }
    if (view->format[0] == format && !view->format[1] && (uintptr_t)view->start % view->itemsize == 0 &&
        view->dimensions == dimensions && (!dimensions || !memcmp(view->shape, shape, dimensions * sizeof *shape)))
        return 1;
    python.release_buffer(view);
    return 0;
}

static int apart(const buffer_t *a, const buffer_t *b) {
    const uintptr_t a_at = (uintptr_t)a->start, b_at = (uintptr_t)b->start;
    return a_at + a->bytes <= b_at || b_at + b->bytes <= a_at;
}

// A CPU kernel with its packed leading arguments, padded to a pointer's alignment.
typedef struct {
    void (*function)(const void *);
    ptrdiff_t leading_bytes;
    char leading[];
} bound_kernel_t;

// Runs it without the GIL, with the rest of its arguments.
static inline void run_bound(const bound_kernel_t *kernel, const void *rest, size_t rest_bytes) {
    char packed[kernel->leading_bytes + rest_bytes];
    memcpy(packed, kernel->leading, kernel->leading_bytes);
    memcpy(packed + kernel->leading_bytes, rest, rest_bytes);
    void *thread = python.release_gil();
    kernel->function(packed);
    python.take_gil(thread);
}

#define BUILTIN(function) \
    struct { const char *name; void *entry; int flags; const char *doc; } method = {#function, function, FASTCALL}
