// Makes the tensor maps of a list's products: X's and then Y's for each, after the workspace's first line. A warp makes one from its model.

#include "gpu.h"
#include "hopper.h"

extern "C" __global__ __launch_bounds__(THREADS) void describe(const __grid_constant__ map_t x,
                                                               const __grid_constant__ map_t y, map_t *workspace, CALL) {
    __shared__ __align__(128) map_t drafts[THREADS / 32];
    const int index = (BLOCK_ID * THREADS + THREAD_ID) / 32, is_y = index % 2, lane = THREAD_ID % 32;
    map_t &draft = drafts[THREAD_ID / 32];
    ADMIT_NEXT();
    ((uint *)&draft)[lane] = ((const uint *)(is_y ? &y : &x))[lane];
    __syncwarp();
    AWAIT_PREVIOUS();
    if (index / 2 >= count) return;
    const entry_t entry = ((const entry_t *)table)[index / 2];
    const int is_b = is_y != SWAP, along_k = is_y ? Y_ALONG_K : X_ALONG_K;
    const uint size = is_b ? entry.n : entry.m, k = entry.k;
    const char *at = is_b ? (const char *)b + entry.offsets[1] : (const char *)a + entry.offsets[0];
    // An empty matrix keeps the model, of which nothing is read.
    if (!lane && size && k) aim_map(draft, at, along_k ? k : size, along_k ? size : k, ITEM);
    __syncwarp();
    publish_map(workspace[1 + index], draft);
}
