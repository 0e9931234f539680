// One of `elements.h` on a GPU: a thread for each element. The blocks start at the vectors' ends, which the product
// before them has left in the L2 cache.

#include "simt.h"
#include "elements.h"

KERNEL(BLOCK) elementwise(int size, PARAMETERS) {
    const arguments_t arguments = ARGUMENTS;
    const size_t i = (size_t)(BLOCK_COUNT - 1 - BLOCK_ID) * BLOCK + THREAD_ID;
    ADMIT_NEXT();
    AWAIT_PREVIOUS();
    if (i < size) ELEMENT(arguments, i, size);
}
