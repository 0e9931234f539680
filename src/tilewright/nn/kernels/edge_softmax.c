// `edge_softmax.h` on the CPU, where a team is one thread. Threads take runs of CHUNK nodes from a counter.

#include <stddef.h>
#include <tgmath.h>

#include "team.h"

#define CHUNK 128
#define EXP exp
#define GLOBAL
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")

typedef REAL real;
typedef unsigned uint;

#include "heads.h"

typedef struct { int member, size; } team_t;

INLINE heads_t combined(team_t team, heads_t own, int is_maximum) { return own; }

#include "edge_softmax.h"

typedef struct {
    arguments_t arguments;
    size_t next;
} job_t;

static void run_member(void *argument, int me) {
    job_t *job = argument;
    const arguments_t a = job->arguments;
    const int *starts = PASS == SOURCES ? a.column_starts : a.starts;
    for (size_t first; (first = __atomic_fetch_add(&job->next, CHUNK, __ATOMIC_RELAXED)) < (size_t)a.nodes;)
        for (size_t node = first; node < first + CHUNK && node < (size_t)a.nodes; node++)
            for (int head = 0; head < a.heads; head += GROUP)
                run_node(a, (team_t){0, 1}, node, head, starts[node], starts[node + 1], 0);
}

void edge_softmax(int threads, PARAMETERS) { run_team(threads, run_member, &(job_t){ARGUMENTS, 0}); }
