// The passes that every method shares: scaling, and the true residual, which alone decides success.

#define MAX_EXPONENT (sizeof(real) == 8 ? 1000 : 120)
#define SHRINK_BITS 32
#define MAX_FAILURES 3

// The second sum cannot overflow, and the first cannot vanish.
ALWAYS(measure)
ELEMENT(measure) {
    add_real(sums, 0, rough_magnitude(get(v.b, i)));
    add_real(sums, 1, rough_magnitude(scaled((real)1 / (1ul << SHRINK_BITS), get(v.b, i))));
}

ADVANCE(rescale) {
    const real total = real_part(sums[0]), shrunk = real_part(sums[1]);
    s->scale = 1;
    if (total == 0 || !is_finite(shrunk)) {
        s->has_guess = 0, s->status = total == 0 ? CONVERGED : NOT_FINITE;
        return 1;
    }
    const int exponent = is_finite(total) ? ilogb(total) : ilogb(shrunk) + SHRINK_BITS, most = MAX_EXPONENT;
    s->scale = ldexp((real)1, exponent > most ? -most : exponent < -most ? most : -exponent);
    return 1;
}
ELEMENT(rescale) {
    const scalar_t b = scaled(s->scale, get(v.b, i)), x = scaled(s->scale, get(v.x, i));
    put(v.b, i, b);
    put(v.x, i, s->has_guess ? x : ZERO);
    add_real(sums, 0, square(b));
}

ADVANCE(set_target) {
    s->residual = s->b_norm = sqrt(real_part(sums[0]));
    s->target = fmax(s->rtol * s->b_norm, s->atol * s->scale);
    return 0;
}
NO_ELEMENT(set_target)

// After q = A x.
ALWAYS(true_residual)
ELEMENT(true_residual) {
    const scalar_t r = minus(get(v.b, i), get(v.q, i));
    put(v.r, i, r);
    add_real(sums, 0, square(r));
}

// Whether the true residual leaves the solve open. The status is then still that of the pause.
INLINE int is_open(STATE_SPACE state_t *s, real residual) {
    if (s->status == CONVERGED) return 0;
    s->residual = residual;
    if (!is_finite(residual)) return stop(s, NOT_FINITE);
    if (residual <= s->target) return stop(s, CONVERGED);
    if (s->status > STALLED) return 0;
    return s->iterations < s->max_iterations && s->cycles < s->max_cycles ? 1 : stop(s, OUT_OF_ITERATIONS);
}

// Whether the method starts again. `norm` is the residual as the method measures it.
INLINE int starts_again(STATE_SPACE state_t *s, real norm) {
    const int pause = s->status;
    // A whole cycle of GMRES may gain very little, and still be on its way.
    const real needed = pause == RESTARTING ? (real)0.99999f : (real)0.9f;
    if (pause == STARTING || norm < needed * s->best) s->best = norm, s->failures = 0;
    else if (++s->failures == MAX_FAILURES) return stop(s, pause == BROKEN ? BREAKDOWN : STAGNATED);
    // An estimate that was too hopeful is held to less. Past the vectors' precision it means nothing.
    s->aim = fmax((pause == CLAIMED ? s->target / 4 : s->target) * (norm / s->residual), (real)EPSILON * norm);
    s->lowest = norm, s->lowest_at = s->iterations, s->status = RUNNING;
    return 1;
}

INLINE int judge(STATE_SPACE state_t *s, real residual) { return is_open(s, residual) && starts_again(s, residual); }

// The solution goes to q.
ALWAYS(unscale)
ELEMENT(unscale) {
    const scalar_t x = get(v.x, i);
    put(v.q, i, scaled(1 / s->scale, x));
    add_real(sums, 0, rough_magnitude(minus(scaled(s->scale, get(v.q, i)), x)));
    add_real(sums, 1, rough_magnitude(x));
}

// A solution that overflows or underflows its type is not the one that was checked.
ADVANCE(conclude) {
    const int is_kept = real_part(sums[0]) <= (real)EPSILON * real_part(sums[1]);
    if (s->status == CONVERGED && !is_kept) s->status = NOT_FINITE;
    return 0;
}
NO_ELEMENT(conclude)
