// Where many matrices are, through the buffer protocol. In Python an address alone takes a microsecond.

#include "builtin.h"

// Takes a table of three integers a matrix, flags for the buffer protocol, and the matrices. If all have those flags
// and are aligned, it fills in their addresses, rows and columns, and returns True.
static void *survey(void *self, void *const *arguments, ptrdiff_t count) {
    const int flags = (ptrdiff_t)python.address_of(arguments[1]);
    buffer_t table, view;
    python.get_buffer(arguments[0], &table, WRITABLE);
    ptrdiff_t *facts = (ptrdiff_t *)table.start, done = 2;
    for (; done < count && !python.get_buffer(arguments[done], &view, flags); done++) {
        const int plain = view.dimensions == 2 && (uintptr_t)view.start % view.itemsize == 0;
        if (plain) *facts++ = (ptrdiff_t)view.start, *facts++ = view.shape[0], *facts++ = view.shape[1];
        python.release_buffer(&view);
        if (!plain) break;
    }
    python.clear_error();
    python.release_buffer(&table);
    return python.bool_of(done == count);
}

BUILTIN(survey);
