"""The calls that a sparse kernel must get right.

The bound for a row of n entries is (4 + 3 sqrt(n)) eps R, plus an allowance for underflow. R bounds
every partial sum. It is the row of |A||x| or, if smaller, 8 sqrt(|A||x| max|a x|), which is at
least 8 standard deviations because the signs of x are random. Up to 40 entries the first factor is
the worst case of rounding. Past that it grows as rounding errors do, like a random walk: the worst
case would let a kernel drop a whole piece of a long row unseen. A row whose sum could overflow has no bound.
"""

import numpy as np

from tilewright.sparse.packing.part import Part
from tilewright.tuning.verify import Check, Output


def checks(matrix: Part, seed: int, vectors: int = 1) -> list[Check]:
    """Complex numbers are pairs of reals here. Several vectors are one, times signed powers of two."""
    real = np.dtype(matrix.values.dtype.char.lower())
    reals = matrix.values.itemsize // real.itemsize
    x = np.random.default_rng(seed).random((matrix.columns, reals), real)
    # Away from zero, so that no entry of the matrix goes untested.
    x -= 0.5
    x += np.copysign(0.5, x)
    expected, bound = np.empty((matrix.segments, reals)), np.empty((matrix.segments, reals), real)
    matrix.run("reference", x, expected, bound)
    if vectors > 1:
        # None is above 1, so no sum overflows that did not before, and the bound still holds.
        scales = (-0.5) ** (np.arange(vectors, dtype=real) % 7)[:, None]
        x, expected = (each[:, None] * scales for each in (x, expected))
        bound = bound[:, None].repeat(vectors, 1)

    def factors(alpha: float, beta: float) -> tuple[float, ...]:
        return ((alpha, beta) if reals == 1 else (alpha, 0.0, beta, 0.0)) + (vectors, 0) * (vectors > 1)

    # The second call starts from y = A x, so its result needs no arrays of its own.
    alpha, beta = 0.375, 0.125
    return [
        (x, Output(real, np.nan, expected, bound), *factors(1.0, 0.0)),
        (x, Output(real, expected, expected, bound, alpha + beta), *factors(alpha, beta)),
    ]
