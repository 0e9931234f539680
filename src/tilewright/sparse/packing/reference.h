// y = A x in float64, and the error that rounding to REAL may add to each real of y.
// `reference.py` derives the bound. The part is the whole matrix.

typedef struct { const real *x; double *y; real *bound; } reference_row_t;

STEP(reference_row)(const part_t *part, const void *arguments, long row) {
    const reference_row_t *job = arguments;
    const real *x = job->x;
    const int single = sizeof(real) == sizeof(float), reals = part->reals;
    const double epsilon = single ? __FLT_EPSILON__ : __DBL_EPSILON__;
    const double smallest = single ? __FLT_MIN__ : __DBL_MIN__, largest = single ? __FLT_MAX__ : __DBL_MAX__;
    for (int half = 0; half < reals; half++) {
        const long start = part->starts[row], length = (long)part->lengths[row] * reals;
        double sum = 0, magnitude = 0, peak = 0;
        // Each half of a complex product is two real products.
        for (long j = start * reals; j < start * reals + length; j++) {
            const int imaginary = j & (reals - 1);
            const real value = imaginary && !half ? -part->values[j] : part->values[j];
            const double product =
                (double)value * x[(long)part->indices[j >> (reals - 1)] * reals + (imaginary ^ half)];
            const double size = isfinite(value) ? fabs(product) : 0;
            sum += product, magnitude += size, peak = MAX(peak, size);
        }
        const double reach = MIN(magnitude, 8 * sqrt(peak) * sqrt(magnitude));
        job->y[row * reals + half] = sum;
        job->bound[row * reals + half] = magnitude > largest / 2
                                             ? INFINITY
                                             : (4 + 3 * sqrt(length)) * epsilon * reach + (length + 2.0) * smallest;
    }
    return 0;
}

int reference(const part_t *part, const real *x, double *y, real *bound) {
    return IN_PARALLEL(reference_row, part->segments, x, y, bound);
}
