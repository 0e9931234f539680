"""The scalars of a solve, as `kernels/state.h` lays them out."""

from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

STATE_BYTES = 256
MAX_COUNT = 2**31 - 1


class Status(IntEnum):
    RUNNING = 0
    STARTING = 1
    CLAIMED = 2
    RESTARTING = 3
    BROKEN = 4
    STALLED = 5
    CONVERGED = 6
    OUT_OF_ITERATIONS = 7
    STAGNATED = 8
    BREAKDOWN = 9
    NOT_FINITE = 10
    INDEFINITE = 11
    INDEFINITE_PRECONDITIONER = 12
    UNSYMMETRIC = 13
    """Only the host finds this one and the next."""
    OUT_OF_TIME = 14


REASONS = {
    Status.CONVERGED: "converged",
    Status.OUT_OF_ITERATIONS: "it reached maxiter",
    Status.STAGNATED: "the residual has stopped falling; the tolerance may be past the precision's reach, "
    "or the matrix singular, or in need of a preconditioner",
    Status.BREAKDOWN: "the method broke down, also when started again; the matrix may be singular",
    Status.NOT_FINITE: "a NaN or an infinity is in the matrix, b, x0 or the preconditioner, or a number "
    "left the range of its dtype",
    Status.INDEFINITE: "the matrix is indefinite or singular, and cg needs a definite one; use gmres",
    Status.INDEFINITE_PRECONDITIONER: "the preconditioner is not definite, as cg needs; use gmres",
    Status.UNSYMMETRIC: "the matrix is not symmetric or Hermitian, as cg needs; use bicgstab or gmres",
    Status.OUT_OF_TIME: "it ran out of time",
}


@cache
def state_dtype(real: np.dtype[Any]) -> np.dtype[Any]:
    """The fields that the host uses, which come first."""
    counts = (
        "status",
        "iterations",
        "max_iterations",
        "cycles",
        "max_cycles",
        "has_guess",
        "restart",
        "patience",
    )
    numbers = "rtol", "atol", "scale", "b_norm", "residual"
    return np.dtype([(name, np.int32) for name in counts] + [(name, real) for name in numbers])
