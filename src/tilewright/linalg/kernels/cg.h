// Conjugate gradients, in the two orders that `methods.py` lists.
//
// With no preconditioner or a diagonal one, x is updated beside p, which saves reading p once. A preconditioner
// with kernels of its own comes first in the iteration instead, so that it is never applied to a converged residual.
//
// A matrix or a preconditioner may be negative definite: `omega` and `rho` keep their signs, and only a change of
// sign stops the solve. Both are 0 before the first iteration.

ADVANCE(cg_judge) {
    s->rho = s->omega = ZERO;
    return judge(s, sqrt(real_part(sums[0])));
}
NO_ELEMENT(cg_judge)

WHILE_RUNNING(cg_begin)
ELEMENT(cg_begin) {
    const scalar_t r = get(v.r, i), z = get_z(v, i, r);
    put(v.p, i, z);
    add(sums, 0, inner(r, z));
}

ADVANCE(cg_first) {
    if (s->status != RUNNING) return 0;
    s->rho = scalar(real_part(sums[0]), 0);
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

ELEMENT(cg_update) {
    const scalar_t r = minus(get(v.r, i), scaled(real_part(s->alpha), get(v.q, i)));
    add_real(sums, 0, square(r));
    if (PRECONDITIONER != NONE) add_real(sums, 1, real_part(inner(r, get_z(v, i, r))));
    put(v.r, i, r);
}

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

// The rest are for the other order. This one follows z = M r.
WHILE_RUNNING(cg_rho)
ELEMENT(cg_rho) { add_real(sums, 0, real_part(inner(get(v.r, i), get(v.z, i)))); }

ADVANCE(cg_direction) {
    if (s->status != RUNNING) return 0;
    const real rho = real_part(sums[0]), before = real_part(s->rho), beta = before != 0 ? rho / before : 0;
    if (!is_finite(rho) || !is_finite(beta)) return stop(s, NOT_FINITE);
    if (rho == 0 || beta < 0) return stop(s, INDEFINITE_PRECONDITIONER);
    s->beta = scalar(beta, 0), s->rho = scalar(rho, 0);
    return 1;
}
// At first p may hold anything.
ELEMENT(cg_direction) {
    const scalar_t z = get(v.z, i), turned = plus(z, scaled(real_part(s->beta), get(v.p, i)));
    put(v.p, i, real_part(s->beta) != 0 ? turned : z);
}

ADVANCE(cg_step) { return cg_update_advance(s, sums, v, group); }
ELEMENT(cg_step) {
    const scalar_t r = minus(get(v.r, i), scaled(real_part(s->alpha), get(v.q, i)));
    const scalar_t x = plus(get(v.x, i), scaled(real_part(s->alpha), get(v.p, i)));
    add_real(sums, 0, square(r));
    put(v.r, i, r);
    put(v.x, i, x);
}

ADVANCE(cg_count) { return s->status == RUNNING && count_iteration(s, sqrt(real_part(sums[0]))); }
NO_ELEMENT(cg_count)
