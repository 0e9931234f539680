// Real or complex arithmetic on the elements of vectors, on every device.
//
// A vector holds STORED numbers, in pairs if COMPLEX. All arithmetic is in `real`, which is double wherever
// the device has it.

#define PARTS (1 + COMPLEX)

#ifndef VECTOR_SPACE
#define VECTOR_SPACE GLOBAL
#endif

typedef VECTOR_SPACE STORED *vector_t;

#if COMPLEX

typedef struct { real re, im; } scalar_t;

INLINE scalar_t scalar(real re, real im) {
    const scalar_t made = {re, im};
    return made;
}
INLINE real real_part(scalar_t a) { return a.re; }
INLINE real imaginary_part(scalar_t a) { return a.im; }
INLINE scalar_t plus(scalar_t a, scalar_t b) { return scalar(a.re + b.re, a.im + b.im); }
INLINE scalar_t minus(scalar_t a, scalar_t b) { return scalar(a.re - b.re, a.im - b.im); }
INLINE scalar_t times(scalar_t a, scalar_t b) { return scalar(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }
INLINE scalar_t scaled(real factor, scalar_t a) { return scalar(factor * a.re, factor * a.im); }
INLINE scalar_t conjugate(scalar_t a) { return scalar(a.re, -a.im); }
INLINE real square(scalar_t a) { return a.re * a.re + a.im * a.im; }
INLINE real magnitude(scalar_t a) { return hypot(a.re, a.im); }
INLINE real rough_magnitude(scalar_t a) { return fabs(a.re) + fabs(a.im); }
INLINE scalar_t over(scalar_t a, scalar_t b) {
    const real shrink = 1 / rough_magnitude(b);
    return scaled(shrink / square(scaled(shrink, b)), times(a, conjugate(scaled(shrink, b))));
}

#else

typedef real scalar_t;

INLINE scalar_t scalar(real re, real im) { return re; }
INLINE real real_part(scalar_t a) { return a; }
INLINE real imaginary_part(scalar_t a) { return 0; }
INLINE scalar_t plus(scalar_t a, scalar_t b) { return a + b; }
INLINE scalar_t minus(scalar_t a, scalar_t b) { return a - b; }
INLINE scalar_t times(scalar_t a, scalar_t b) { return a * b; }
INLINE scalar_t scaled(real factor, scalar_t a) { return factor * a; }
INLINE scalar_t conjugate(scalar_t a) { return a; }
INLINE real square(scalar_t a) { return a * a; }
INLINE real magnitude(scalar_t a) { return fabs(a); }
INLINE real rough_magnitude(scalar_t a) { return fabs(a); }
INLINE scalar_t over(scalar_t a, scalar_t b) { return a / b; }

#endif

#define ZERO scalar(0, 0)

// A term of the inner product of a and b.
INLINE scalar_t inner(scalar_t a, scalar_t b) { return times(conjugate(a), b); }
INLINE int is_finite(real a) { return a - a == 0; }

INLINE scalar_t get(VECTOR_SPACE const STORED *vector, size_t i) {
    return scalar(vector[i * PARTS], vector[i * PARTS + COMPLEX]);
}

INLINE void put(vector_t vector, size_t i, scalar_t a) {
    vector[i * PARTS] = real_part(a);
    if (COMPLEX) vector[i * PARTS + 1] = imaginary_part(a);
}
