// Stands for the rest of a program between timed calls: it adds 1 to an array, four floats a thread.

#include "simt.h"

KERNEL(128) foreign(GLOBAL float4 *numbers) {
    float4 four = numbers[BLOCK_ID * 128 + THREAD_ID];
    four.x += 1, four.y += 1, four.z += 1, four.w += 1;
    numbers[BLOCK_ID * 128 + THREAD_ID] = four;
}
