// `edge_softmax.h` in CUDA and OpenCL. For each group of heads, the first `hub_count` blocks take a hub each as one
// team. The others have a team of LANES threads for each node, in order.

#include "simt.h"
#include "heads.h"

#define EXP exp
#ifndef INFINITY
#define INFINITY __int_as_float(0x7F800000)
#endif

typedef struct {
    int member, size;
    LOCAL heads_t *exchange;
} team_t;

// All threads of the block call it.
INLINE heads_t combined(team_t team, heads_t own, int is_maximum) {
#if CAPABILITY
    UNROLLED for (int distance = 16; distance; distance /= 2)
        if (distance < team.size) UNROLLED for (int h = 0; h < GROUP; h++)
            own.of[h] = merged(own.of[h], shuffle(own.of[h], THREAD_ID ^ distance), is_maximum);
    if (team.size == LANES) return own;
#endif
    BARRIER();
    team.exchange[THREAD_ID] = own;
    BARRIER();
    const int leader = THREAD_ID - team.member, apart = CAPABILITY ? 32 : 1;
    own = team.exchange[leader];
    for (int other = apart; other < team.size; other += apart) UNROLLED for (int h = 0; h < GROUP; h++)
        own.of[h] = merged(own.of[h], team.exchange[leader + other].of[h], is_maximum);
    return own;
}

#include "edge_softmax.h"

KERNEL(BLOCK) edge_softmax(int hub_count, PARAMETERS) {
    DECLARE_SHARED(shared, BLOCK * GROUP * REAL_BYTES);
    const arguments_t arguments = ARGUMENTS;
    const int groups = heads / GROUP, block = BLOCK_ID / groups, is_hub = block < hub_count;
    const team_t team = {is_hub ? THREAD_ID : THREAD_ID % LANES, is_hub ? BLOCK : LANES, (LOCAL heads_t *)shared};
    if (PASS == SOURCES) starts = column_starts, hubs = column_hubs;
    const uint wanted = is_hub ? hubs[block] : (uint)(block - hub_count) * (BLOCK / LANES) + THREAD_ID / LANES;
    const uint node = min(wanted, (uint)nodes - 1), first = starts[node], end = starts[node + 1];
    const int is_idle = wanted != node || (!is_hub && end - first > MAX_DEGREE);
    run_node(arguments, team, node, BLOCK_ID % groups * GROUP, first, is_idle ? first : end, is_idle);
}
