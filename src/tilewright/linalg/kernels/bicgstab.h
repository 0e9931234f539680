// BiCGSTAB, preconditioned on the right. An iteration is y = M p, t = A y, two passes, z = M r, q = A z, and three more.
//
// After a breakdown it starts again, with the true residual as its new shadow.

ADVANCE(bicgstab_begin) {
    s->rho = sums[0], s->norm = sqrt(real_part(sums[0]));
    return judge(s, s->norm);
}
ELEMENT(bicgstab_begin) {
    const scalar_t r = get(v.r, i);
    put(v.shadow, i, r), put(v.p, i, r), put_preconditioned(v, v.y, i, r);
}

WHILE_RUNNING(bicgstab_shadow)
ELEMENT(bicgstab_shadow) { add(sums, 0, inner(get(v.shadow, i), get(v.t, i))); }

ADVANCE(bicgstab_half) {
    if (s->status != RUNNING) return 0;
    if (!is_finite(magnitude(sums[0]))) return stop(s, NOT_FINITE);
    s->alpha = over(s->rho, sums[0]);
    return is_finite(magnitude(s->alpha)) ? 1 : stop(s, BROKEN);
}
ELEMENT(bicgstab_half) {
    const scalar_t r = minus(get(v.r, i), times(s->alpha, get(v.t, i)));
    put_preconditioned(v, v.z, i, r), put(v.r, i, r);
}

WHILE_RUNNING(bicgstab_fit)
ELEMENT(bicgstab_fit) {
    const scalar_t q = get(v.q, i);
    add(sums, 0, inner(q, get(v.r, i)));
    add_real(sums, 1, square(q));
}

ADVANCE(bicgstab_update) {
    if (s->status != RUNNING) return 0;
    const real length = real_part(sums[1]);
    s->omega = length == 0 ? ZERO : scaled(1 / length, sums[0]);
    return is_finite(length + magnitude(s->omega)) ? 1 : stop(s, NOT_FINITE);
}
ELEMENT(bicgstab_update) {
    const scalar_t half_way = get(v.r, i), z = PRECONDITIONER == NONE ? half_way : get(v.z, i);
    const scalar_t r = minus(half_way, times(s->omega, get(v.q, i)));
    add_real(sums, 0, square(r));
    add(sums, 1, inner(get(v.shadow, i), r));
    put(v.x, i, plus(get(v.x, i), plus(times(s->alpha, get(v.y, i)), times(s->omega, z))));
    put(v.r, i, r);
}

ADVANCE(bicgstab_turn) {
    if (s->status != RUNNING || !count_iteration(s, sqrt(real_part(sums[0])))) return 0;
    const real epsilon = EPSILON;
    s->beta = times(over(sums[1], s->rho), over(s->alpha, s->omega)), s->rho = sums[1];
    const int is_orthogonal = magnitude(s->rho) <= epsilon * epsilon * s->norm * s->residual;
    const int has_diverged = epsilon * s->residual > s->norm;
    return is_orthogonal || has_diverged || !is_finite(magnitude(s->beta)) ? stop(s, BROKEN) : 1;
}
ELEMENT(bicgstab_turn) {
    const scalar_t p = plus(get(v.r, i), times(s->beta, minus(get(v.p, i), times(s->omega, get(v.t, i)))));
    put_preconditioned(v, v.y, i, p), put(v.p, i, p);
}
