// Calls a built CPU function on NumPy arrays of the shapes that it was last called with.
//
// The same checks and pointers take several times as long in Python. Anything else is declined, and left
// to Python to handle or to explain.

#include "builtin.h"

// After this come, for each array, its format, whether it is written, its dimensions and its shape, and
// then the kernel's packed arguments up to the arrays.
typedef struct {
    void (*kernel)(const void *);
    ptrdiff_t leading_bytes;
    ptrdiff_t arrays[];
} plan_t;

// A method of the plan's bytes. Returns whether it ran the kernel.
static void *call(void *self, void *const *arguments, ptrdiff_t count) {
    const plan_t *plan = python.bytes_of(self);
    const ptrdiff_t *next = plan->arrays;
    buffer_t views[count + 1];
    int written[count + 1], held = 0, fine = 1;
    while (fine && held < count) {
        written[held] = next[1];
        if (!get_array(arguments[held], views + held, next[0], next[2], next + 3, next[1] ? WRITABLE : 0)) break;
        for (int other = 0; other < held; other++)
            fine &= !(written[held] || written[other]) || apart(views + held, views + other);
        next += 3 + next[2];
        held++;
    }
    if ((fine &= held == count)) {
        char packed[plan->leading_bytes + (count + 1) * sizeof(void *)];
        memcpy(packed, next, plan->leading_bytes);
        for (int i = 0; i < count; i++)
            memcpy(packed + plan->leading_bytes + i * sizeof(void *), &views[i].start, sizeof(void *));
        run_without_gil(plan->kernel, packed);
    }
    while (held) python.release_buffer(views + --held);
    return python.bool_of(fine);
}

BUILTIN(call);
