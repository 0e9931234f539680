// Restarted GMRES, preconditioned on the left as SciPy's is, so that it minimises the norm of M r.
//
// p is the newest column of the basis. An iteration is t = A p, q = M t, and classical Gram-Schmidt: project,
// collect, subtract. That can multiply the loss of orthogonality by the factor by which it shortens q. Once
// the product of those factors could matter, each iteration of the cycle does it a second time.
//
// `small` has rows of restart + GROUP scalars: the coefficients to subtract, the rotations' cosines and sines,
// the rotated right-hand side, and then each column of the triangular factor. `rho` is that side's last element.

// The columns of the basis that one group of blocks projects on.
#define GROUP MAX_SUMS
#define SMALL(row) (v.small + (size_t)(row) * (s->restart + GROUP))
#define COEFFICIENTS SMALL(0)
#define COSINES SMALL(1)
#define SINES SMALL(2)
#define SIDE SMALL(3)
#define FACTOR(column) SMALL(4 + (column))
#define BASIS(column) (v.basis + (column) * v.stride * PARTS)

INLINE void gmres_append(const state_t *s, vectors_t v, size_t i, scalar_t a) {
    const scalar_t unit = scaled(1 / s->norm, a);
    put(BASIS(s->columns), i, unit), put(v.p, i, unit);
}

// A pass that COMBINES calls this before its elements, for so many neighbours at once. It leaves the combination
// of the first `terms` columns in the last of their sums.
INLINE void combine(const state_t *s, vectors_t v, size_t i, int lanes, real *sums) {
    real total[PARTS * SUM_STRIDE];
    UNROLLED for (int k = 0; k < PARTS * SUM_STRIDE; k++) total[k] = 0;
    for (int k = 0; k < s->terms; k++)
        EACH_LANE(lane, lanes) add(total + lane, 0, times(COEFFICIENTS[k], get(BASIS(k), i + lane)));
    UNROLLED for (int k = 0; k < PARTS * SUM_STRIDE; k++) sums[(MAX_SUMS - 1) * PARTS * SUM_STRIDE + k] = total[k];
}

INLINE scalar_t combined(const real *sums) {
    const real *last = sums + (MAX_SUMS - 1) * PARTS * SUM_STRIDE;
    return scalar(last[0], last[COMPLEX * SUM_STRIDE]);
}

INLINE void gmres_add_projections(const state_t *s, vectors_t v, size_t i, int group, real *sums, scalar_t q) {
    UNROLLED for (int k = 0; k < GROUP; k++) {
        const int column = group * GROUP + k;
        add(sums, k, inner(get(BASIS(column < s->columns ? column : s->columns), i), q));
    }
}

INLINE void gmres_keep_rest(const state_t *s, vectors_t v, size_t i, real *sums, scalar_t q) {
    const scalar_t rest = minus(q, combined(sums));
    put(v.q, i, rest);
    add_real(sums, 0, square(rest));
    add_real(sums, 1, square(q));
}

ADVANCE(gmres_judge) {
    is_open(s, sqrt(real_part(sums[0])));
    return 0;
}
NO_ELEMENT(gmres_judge)

ADVANCE(gmres_measure) { return s->status < STALLED; }
ELEMENT(gmres_measure) { add_real(sums, 0, square(get_z(v, i, get(v.r, i)))); }

ADVANCE(gmres_begin) {
    if (s->status >= STALLED) return 0;
    s->norm = sqrt(real_part(sums[0])), s->rho = scalar(s->norm, 0);
    s->columns = 0, s->loss = EPSILON;
    if (!is_finite(s->norm)) return stop(s, NOT_FINITE);
    return s->norm == 0 ? stop(s, BREAKDOWN) : starts_again(s, s->norm);
}
ELEMENT(gmres_begin) { gmres_append(s, v, i, get_z(v, i, get(v.r, i))); }

ADVANCE(gmres_project) {
    s->again = 0, s->terms = s->columns + 1;
    return s->status == RUNNING && group * GROUP <= s->columns;
}
ELEMENT(gmres_project) { gmres_add_projections(s, v, i, group, sums, preconditioned(v, i, get(v.q, i))); }

// One block for each group.
ADVANCE(gmres_collect) {
    for (int k = group * GROUP; s->status == RUNNING && k < (group + 1) * GROUP && k <= s->columns; k++) {
        COEFFICIENTS[k] = sums[k % GROUP];
        FACTOR(s->columns)[k] = s->again ? plus(FACTOR(s->columns)[k], sums[k % GROUP]) : sums[k % GROUP];
    }
    return 0;
}
NO_ELEMENT(gmres_collect)

WHILE_RUNNING(gmres_subtract)
ELEMENT(gmres_subtract) { gmres_keep_rest(s, v, i, sums, preconditioned(v, i, get(v.q, i))); }

ADVANCE(gmres_project_again) {
    if (s->status != RUNNING) return 0;
    s->norm = sqrt(real_part(sums[0])), s->length = sqrt(real_part(sums[1]));
    s->loss = fmin(s->loss * s->length / s->norm, (real)1);
    s->again = s->loss * s->loss > (real)EPSILON;
    return s->again && group * GROUP <= s->columns;
}
ELEMENT(gmres_project_again) { gmres_add_projections(s, v, i, group, sums, get(v.q, i)); }

ADVANCE(gmres_collect_again) { return s->again && gmres_collect_advance(s, sums, v, group); }
NO_ELEMENT(gmres_collect_again)

ADVANCE(gmres_subtract_again) { return s->status == RUNNING && s->again; }
ELEMENT(gmres_subtract_again) { gmres_keep_rest(s, v, i, sums, get(v.q, i)); }

// One block. The earlier rotations, and a new one that clears `norm` from below the diagonal.
ADVANCE(gmres_rotate) {
    if (s->status != RUNNING) return 0;
    if (s->again) s->norm = sqrt(real_part(sums[0]));
    if (!is_finite(s->length + s->norm)) return stop(s, NOT_FINITE);
    VECTOR_SPACE scalar_t *column = FACTOR(s->columns);
    scalar_t upper = column[0];
    for (int k = 0; k < s->columns; k++) {
        const scalar_t lower = column[k + 1], cosine = COSINES[k];
        const real sine = real_part(SINES[k]);
        column[k] = plus(inner(cosine, upper), scaled(sine, lower));
        upper = minus(times(cosine, lower), scaled(sine, upper));
    }
    const real diagonal = hypot(magnitude(upper), s->norm), noise = 8 * (real)EPSILON * s->length;
    if (diagonal <= noise) return stop(s, BROKEN);
    const scalar_t cosine = scaled(1 / diagonal, upper);
    const real sine = s->norm / diagonal;
    column[s->columns] = scalar(diagonal, 0), COSINES[s->columns] = cosine, SINES[s->columns] = scalar(sine, 0);
    SIDE[s->columns++] = inner(cosine, s->rho), s->rho = scaled(-sine, s->rho);
    if (count_iteration(s, magnitude(s->rho)) && (s->columns == s->restart || s->norm <= noise))
        s->status = RESTARTING;
    return 0;
}
NO_ELEMENT(gmres_rotate)

WHILE_RUNNING(gmres_extend)
ELEMENT(gmres_extend) { gmres_append(s, v, i, get(v.q, i)); }

// One block. At the end of a cycle, the coefficients of the correction.
ADVANCE(gmres_solve) {
    s->cycles++, s->terms = s->columns;
    for (int k = s->columns - 1; k >= 0; k--) {
        scalar_t rest = SIDE[k];
        for (int later = s->columns - 1; later > k; later--) rest = minus(rest, times(FACTOR(later)[k], COEFFICIENTS[later]));
        COEFFICIENTS[k] = scaled(1 / real_part(FACTOR(k)[k]), rest);
    }
    return 0;
}
NO_ELEMENT(gmres_solve)

ADVANCE(gmres_correct) { return s->columns > 0; }
ELEMENT(gmres_correct) { put(v.x, i, plus(get(v.x, i), combined(sums))); }
