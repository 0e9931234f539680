// Graph attention's weights and their gradient, for one node and GROUP of the heads. The graph is in CSR, with a row
// for each target.
//
//     ends, of_ends      [node][2][head]   what a node adds to a score as the target and as the source; its gradient
//     weights, gradient  [head][entry]     as the products with blocks take their values
//     of_scores          [entry][head]     the gradient of each score, on its way to the sources
//
// PASS is FORWARD, or for the gradient first TARGETS and then SOURCES. With HAS_COUNTS an entry stands for so many
// edges. The threads of a team take a node's entries in turn, and `combined` gives each of them the team's result.

#define FORWARD 0
#define TARGETS 1
#define SOURCES 2

// A hub is a node with more than MAX_DEGREE entries. `by_column` lists the entries in the order of their sources.
#define GRAPH(array) array(starts) array(columns) array(hubs) array(column_starts) array(by_column) array(column_hubs)
#define AS_PARAMETER(name) GLOBAL const int *name,
#define AS_FIELD(name) GLOBAL const int *name;
#define AS_ARGUMENT(name) name,

#if PASS == FORWARD
#define OWN_PARAMETERS GLOBAL const float *counts, GLOBAL real *weights
#define OWN_ARGUMENTS counts, weights, 0, 0, 0
#else
#define OWN_PARAMETERS GLOBAL real *weights, GLOBAL const real *gradient, GLOBAL real *of_scores, GLOBAL real *of_ends
#define OWN_ARGUMENTS 0, weights, gradient, of_scores, of_ends
#endif
#define PARAMETERS int nodes, int entries, int heads, GRAPH(AS_PARAMETER) GLOBAL const real *ends, real slope, OWN_PARAMETERS
#define ARGUMENTS {nodes, entries, heads, GRAPH(AS_ARGUMENT) ends, slope, OWN_ARGUMENTS}

typedef struct {
    int nodes, entries, heads;
    GRAPH(AS_FIELD)
    GLOBAL const real *ends;
    real slope;
    GLOBAL const float *counts;
    GLOBAL real *weights;
    GLOBAL const real *gradient;
    GLOBAL real *of_scores, *of_ends;
} arguments_t;

#define EACH_HEAD UNROLLED for (int h = 0; h < GROUP; h++)
#define EACH_ENTRY for (uint e = first + team.member; e < end; e += team.size)
#define AT(array, row) (*(GLOBAL heads_t *)((array) + (size_t)(row) * a.heads + head))
#define BY_HEAD(array) (array)[(size_t)(head + h) * a.entries + e]

INLINE heads_t filled(real number) {
    heads_t all;
    EACH_HEAD all.of[h] = number;
    return all;
}

// The scores before the leaky ReLU.
INLINE heads_t added(const arguments_t a, heads_t target, uint e, int head) {
    const heads_t source = AT(a.ends, 2 * (size_t)a.columns[e] + 1);
    EACH_HEAD target.of[h] += source.of[h];
    return target;
}

INLINE real leaky(real number, real slope) { return number > 0 ? number : slope * number; }

// The node's entries are from `first` to `end`. A team with no node of its own is `is_idle`, and has none.
INLINE void run_node(const arguments_t a, team_t team, size_t node, int head, uint first, uint end, int is_idle) {
    heads_t total = filled(0);
#if PASS == FORWARD
    const heads_t target = AT(a.ends, 2 * node);
    heads_t top = filled(-INFINITY);
    EACH_ENTRY {
        const heads_t sum = added(a, target, e, head);
        EACH_HEAD top.of[h] = merged(top.of[h], leaky(sum.of[h], a.slope), 1);
    }
    top = combined(team, top, 1);
    EACH_ENTRY {
        const heads_t sum = added(a, target, e, head);
        const real count = HAS_COUNTS ? a.counts[e] : 1;
        EACH_HEAD total.of[h] += BY_HEAD(a.weights) = count * EXP(leaky(sum.of[h], a.slope) - top.of[h]);
    }
    total = combined(team, total, 0);
    EACH_HEAD total.of[h] = 1 / total.of[h];
    EACH_ENTRY {
        heads_t power;
        EACH_HEAD power.of[h] = BY_HEAD(a.weights);
        EACH_HEAD BY_HEAD(a.weights) = power.of[h] * total.of[h];
    }
#else
#if PASS == TARGETS
    const heads_t target = AT(a.ends, 2 * node);
    heads_t mean = filled(0);
    EACH_ENTRY EACH_HEAD mean.of[h] += BY_HEAD(a.weights) * BY_HEAD(a.gradient);
    mean = combined(team, mean, 0);
    EACH_ENTRY {
        const heads_t sum = added(a, target, e, head);
        heads_t own;
        EACH_HEAD own.of[h] = BY_HEAD(a.weights) * (BY_HEAD(a.gradient) - mean.of[h]) * (sum.of[h] > 0 ? 1 : a.slope);
        EACH_HEAD total.of[h] += own.of[h];
        AT(a.of_scores, e) = own;
    }
#else
    EACH_ENTRY {
        const heads_t own = AT(a.of_scores, a.by_column[e]);
        EACH_HEAD total.of[h] += own.of[h];
    }
#endif
    total = combined(team, total, 0);
    if (!is_idle && team.member == 0) AT(a.of_ends, 2 * node + (PASS == SOURCES)) = total;
#endif
}
