// Calls a built function on arrays like those that it was last called with.
//
// The same checks and packing take several times as long in Python. Anything else is declined, and left
// to Python to handle or to explain.

#include "builtin.h"

// After this come, as words, for each array its format, whether it is written, its bytes, its dimensions
// and its shape; then for each step its function, and the length and words of its arguments up to the arrays.
// An array of format 0 is passed as its address, by a caller that has checked the rest.
typedef struct {
    ptrdiff_t alignment, steps, has_status;
    ptrdiff_t words[];
} plan_t;

static int run_steps(const plan_t *plan, const ptrdiff_t *next, const buffer_t *views, ptrdiff_t count) {
    int status = 0;
    void *thread = python.release_gil();
    for (ptrdiff_t step = 0; step < plan->steps && !status; step++, next += 2 + next[1]) {
        void *packed[next[1] + count + 1];
        memcpy(packed, next + 2, next[1] * sizeof *next);
        for (int i = 0; i < count; i++) packed[next[1] + i] = views[i].start;
        if (plan->has_status)
            status = ((int (*)(void *))next[0])(packed);
        else
            ((void (*)(void *))next[0])(packed);
    }
    python.take_gil(thread);
    return !status;
}

// A method of the plan's bytes. Returns whether every step ran. Steps may be run again: they write only outputs.
static void *call(void *self, void *const *arguments, ptrdiff_t count) {
    const plan_t *plan = python.bytes_of(self);
    const ptrdiff_t *next = plan->words;
    buffer_t views[count + 1];
    int written[count + 1], held = 0, fine = 1;
    for (; fine && held < count; held++, next += 4 + next[3]) {
        buffer_t *view = views + held;
        written[held] = next[1];
        if (!next[0])
            *view = (buffer_t){.start = python.address_of(arguments[held]), .bytes = next[2]};
        else if (!get_array(arguments[held], view, next[0], next[3], next + 4, next[1] ? WRITABLE : 0))
            break;
        fine = ((uintptr_t)view->start & (plan->alignment - 1)) == 0;
        for (int other = 0; other < held; other++)
            fine &= !(written[held] || written[other]) || apart(view, views + other);
    }
    fine = fine && held == count && run_steps(plan, next, views, count);
    while (held--)
        if (views[held].owner) python.release_buffer(views + held);
    return python.bool_of(fine);
}

BUILTIN(call);
