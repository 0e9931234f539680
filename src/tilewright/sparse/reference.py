"""The calls that a sparse kernel must get right.

The bound for a row of n entries is (4 + 3 sqrt(n)) eps R, plus an allowance for underflow. R bounds
every partial sum. It is the row of |A||x| or, if smaller, 8 sqrt(|A||x| max|a x|), which is at
least 8 standard deviations because the signs of x are random. Up to 40 entries the first factor is
the worst case of rounding. Past that it grows as rounding errors do, like a random walk: the worst
case would let a kernel drop a whole piece of a long row unseen. A row whose sum could overflow has no bound.
"""

import numpy as np

from tilewright.sparse.matrix import Matrix
from tilewright.sparse.packing import native
from tilewright.tuning.verify import Check, Output


def checks(matrix: Matrix, seed: int, threads: int) -> list[Check]:
    x = np.random.default_rng(seed).random(matrix.columns, matrix.dtype)
    # Away from zero, so that no entry of the matrix goes untested.
    x -= 0.5
    x += np.copysign(0.5, x)
    expected, bound = np.empty(matrix.rows), np.empty(matrix.rows, matrix.dtype)
    native.call("reference", matrix, threads, x, expected, bound)
    # The second call starts from y = A x, so its result needs no arrays of its own.
    alpha, beta = 0.375, 0.125
    return [
        (x, Output(matrix.dtype, np.nan, expected, bound), 1.0, 0.0),
        (x, Output(matrix.dtype, expected, expected, bound, alpha + beta), alpha, beta),
    ]
