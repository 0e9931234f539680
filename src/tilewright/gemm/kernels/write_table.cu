// Stores the first `count` of the WORDS integers that come as its argument. A thread has one.

struct words_t { long long at[WORDS]; };

extern "C" __global__ void write_table(long long *table, long long count, const __grid_constant__ words_t words) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) table[i] = words.at[i];
}
