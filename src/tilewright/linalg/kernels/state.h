// The scalars of a solve, and what a pass is.
//
// A PASS goes once over the vectors. `NAME_advance` turns the sums of the pass before it into new scalars, and says
// whether there is work to do. `NAME_element` then does that work for one index, and adds to the pass's own sums.
// It reads before it writes: vectors may be the same, so no compiler would move a load ahead of a store.
// Every block of a GPU advances for itself, from the same partial sums in the same order. So no block waits for
// another, nothing is atomic, and a solve gives the same bits every time.
//
// A pass reads one RECORD and writes another. That is a `state_t`, and from STATE_BYTES on the partial sums:
// for each group, for each sum, one from each block. Only GMRES's projections have more than one group.
//
// Once `status` is not RUNNING, the passes of the loop do nothing. PRECONDITIONER is NONE, DIAGONAL if the passes
// apply it themselves, or APART if other kernels do. EPSILON is that of the vectors' type. `state.py` has the same
// fields and statuses.

#define STATE_BYTES 256
#define MAX_SUMS 4

#define NONE 0
#define DIAGONAL 1
#define APART 2

enum {
    RUNNING,
    // Pauses, after which the true residual decides.
    STARTING, CLAIMED, RESTARTING, BROKEN,
    // A pause after which the host decides.
    STALLED,
    CONVERGED, OUT_OF_ITERATIONS, STAGNATED, BREAKDOWN, NOT_FINITE, INDEFINITE, INDEFINITE_PRECONDITIONER
};

// b, x and all norms are multiplied by `scale`, a power of two that keeps squares within range.
typedef struct {
    int status, iterations, max_iterations, cycles, max_cycles, has_guess, restart, patience;
    real rtol, atol, scale, b_norm, residual;
    // The true residual must reach `target`. The loop pauses when its own estimate reaches `aim`.
    real target, aim;
    // The least residual at a restart, and the restarts since that fell. The least estimate, and its iteration.
    real best, lowest;
    int failures, lowest_at;
    // For GMRES: the columns of this cycle, those to combine, and whether a second orthogonalisation is due.
    int columns, terms, again;
    real norm, length, loss;
    scalar_t rho, alpha, beta, omega;
} state_t;

// Where the state is while it advances.
#ifndef STATE_SPACE
#define STATE_SPACE
#endif

// Between phases, q holds nothing. y and z are preconditioned vectors; with no preconditioner they are the
// vectors themselves. A column of `basis` starts every `stride` elements.
typedef struct {
    vector_t b, x, r, p, q, y, z, t, shadow, diagonal, basis;
    VECTOR_SPACE scalar_t *small;
    size_t stride;
} vectors_t;

#define ADVANCE(name) INLINE int name##_advance(STATE_SPACE state_t *s, const scalar_t *sums, vectors_t v, int group)
#define ELEMENT(name) INLINE void name##_element(const state_t *s, vectors_t v, size_t i, int group, real *sums)
#define NO_ELEMENT(name) ELEMENT(name) {}
#define WHILE_RUNNING(name) ADVANCE(name) { return s->status == RUNNING; }
#define ALWAYS(name) ADVANCE(name) { return 1; }

INLINE void add(real *sums, int which, scalar_t term) {
    sums[which * PARTS * SUM_STRIDE] += real_part(term);
    if (COMPLEX) sums[(which * PARTS + 1) * SUM_STRIDE] += imaginary_part(term);
}

INLINE void add_real(real *sums, int which, real term) { sums[which * PARTS * SUM_STRIDE] += term; }

INLINE scalar_t preconditioned(vectors_t v, size_t i, scalar_t a) {
    return PRECONDITIONER == DIAGONAL ? times(get(v.diagonal, i), a) : a;
}

// z = M r, whoever applies M.
INLINE scalar_t get_z(vectors_t v, size_t i, scalar_t r) {
    return PRECONDITIONER == APART ? get(v.z, i) : preconditioned(v, i, r);
}

INLINE void put_preconditioned(vectors_t v, vector_t to, size_t i, scalar_t a) {
    if (PRECONDITIONER == DIAGONAL) put(to, i, preconditioned(v, i, a));
}

INLINE int stop(STATE_SPACE state_t *s, int status) {
    s->status = status;
    return 0;
}

// Ends an iteration, whose estimate of the residual is given. Returns whether another follows.
INLINE int count_iteration(STATE_SPACE state_t *s, real residual) {
    s->iterations++, s->residual = residual;
    if (!is_finite(residual)) return stop(s, NOT_FINITE);
    if (residual <= s->aim) return stop(s, CLAIMED);
    if (s->iterations >= s->max_iterations) return stop(s, RESTARTING);
    if (residual < s->lowest) s->lowest = residual, s->lowest_at = s->iterations;
    // The pass still ends its work, so that the host can carry on.
    if (s->patience && s->iterations - s->lowest_at > s->patience) s->status = STALLED;
    return 1;
}
