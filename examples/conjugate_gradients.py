"""Solves a 3-D Poisson problem by conjugate gradients, and times it end to end, tuning included.

    python examples/conjugate_gradients.py --size 100 --solves 10
    python examples/conjugate_gradients.py --size 200 --solves 10 --device cuda

The solver is the same for every rival: only `A @ p` differs. With `cuda` it needs CuPy.
"""

import numpy as np
import scipy.sparse as sp
from racing import options, race


def conjugate_gradients(A, b, tolerance=1e-8):
    x, r, p = 0 * b, b.copy(), b.copy()
    rr = r @ r
    goal = tolerance**2 * float(rr)
    while float(rr) > goal:
        # On a GPU, looking at the residual waits for the device, so it is done every ten steps.
        for _ in range(10):
            Ap = A @ p
            step = rr / (p @ Ap)
            x += step * p
            r -= step * Ap
            rr, before = r @ r, rr
            p *= rr / before
            p += r
    return x


args = options(__doc__, size=30)
line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(args.size, args.size))
A = sp.kronsum(sp.kronsum(line, line), line, "csr")
b = np.random.default_rng(0).random(A.shape[0])
race(args, A, b, conjugate_gradients, lambda x: np.linalg.norm(A @ x - b) / np.linalg.norm(b))
