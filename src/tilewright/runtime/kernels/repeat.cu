// The last kernel in the body of a graph's WHILE node. The loop goes on until the flag is set or the time is up.
//
// `start` is the time of the first round, and 0 between launches of the graph.

extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

extern "C" __global__ void repeat(unsigned long long handle, const int *flag, unsigned long long *start,
                                  unsigned long long nanoseconds) {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    const unsigned long long first = *start ? *start : now;
    const bool goes_on = !*flag && now - first < nanoseconds;
    *start = goes_on ? first : 0;
    cudaGraphSetConditional(handle, goes_on);
}
