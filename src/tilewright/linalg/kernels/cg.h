// Conjugate gradients. An iteration is q = A p, and the passes from `cg_curvature` on.
//
// x is updated beside p, which saves reading p once. A matrix or a preconditioner may be negative definite:
// `omega` and `rho` keep their signs, and only a change of sign stops the solve.

ADVANCE(cg_judge) { return judge(s, sqrt(real_part(sums[0]))); }
NO_ELEMENT(cg_judge)

WHILE_RUNNING(cg_begin)
ELEMENT(cg_begin) {
    const scalar_t r = get(v.r, i), z = get_z(v, i, r);
    put(v.p, i, z);
    add(sums, 0, inner(r, z));
}

ADVANCE(cg_first) {
    if (s->status != RUNNING) return 0;
    s->rho = scalar(real_part(sums[0]), 0), s->omega = ZERO;
    if (!is_finite(real_part(s->rho))) return stop(s, NOT_FINITE);
    return real_part(s->rho) == 0 ? stop(s, INDEFINITE_PRECONDITIONER) : 0;
}
NO_ELEMENT(cg_first)

WHILE_RUNNING(cg_curvature)
ELEMENT(cg_curvature) { add_real(sums, 0, real_part(inner(get(v.p, i), get(v.q, i)))); }

// In its place, after a product that has left the terms in `small`.
WHILE_RUNNING(cg_add_up)
ELEMENT(cg_add_up) { add_real(sums, 0, ((VECTOR_SPACE const real *)v.small)[i]); }

ADVANCE(cg_update) {
    if (s->status != RUNNING) return 0;
    const real curvature = real_part(sums[0]), before = real_part(s->omega);
    if (!is_finite(curvature)) return stop(s, NOT_FINITE);
    if (curvature == 0 || (before != 0 && (curvature < 0) != (before < 0))) return stop(s, INDEFINITE);
    s->omega = scalar(curvature, 0), s->alpha = scalar(real_part(s->rho) / curvature, 0);
    return 1;
}

INLINE void cg_add_sums(vectors_t v, size_t i, scalar_t r, real *sums) {
    add_real(sums, 0, square(r));
    if (PRECONDITIONER != NONE) add_real(sums, 1, real_part(inner(r, get_z(v, i, r))));
}

ELEMENT(cg_update) {
    const scalar_t r = minus(get(v.r, i), scaled(real_part(s->alpha), get(v.q, i)));
    if (PRECONDITIONER != APART) cg_add_sums(v, i, r, sums);
    put(v.r, i, r);
}

// Only after z = M r by other kernels.
WHILE_RUNNING(cg_sums)
ELEMENT(cg_sums) { cg_add_sums(v, i, get(v.r, i), sums); }

ADVANCE(cg_turn) {
    if (s->status != RUNNING) return 0;
    const real rho = real_part(sums[PRECONDITIONER != NONE]), beta = rho / real_part(s->rho);
    s->beta = scalar(beta, 0), s->rho = scalar(rho, 0);
    if (count_iteration(s, sqrt(real_part(sums[0]))) && !(beta > 0))
        s->status = is_finite(beta) ? INDEFINITE_PRECONDITIONER : NOT_FINITE;
    return 1;
}
ELEMENT(cg_turn) {
    const scalar_t p = get(v.p, i), x = get(v.x, i), z = get_z(v, i, get(v.r, i));
    put(v.x, i, plus(x, scaled(real_part(s->alpha), p)));
    put(v.p, i, plus(z, scaled(real_part(s->beta), p)));
}
