"""The inputs of a comparison, and the check of results: a wrong product can be a fast one."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import TuningError
from tilewright.core.program import Array

POISON = 1e30
"""What a peer's output holds beforehand. It is finite, since a peer may multiply it by beta = 0."""


def random_values(size: int, dtype: np.dtype[Any]) -> Array:
    parts = np.random.default_rng(1).uniform(-1, 1, size * (2 if dtype.kind == "c" else 1))
    return parts.astype(np.finfo(dtype).dtype).view(dtype)


class Reference:
    """SciPy's product in double precision, for a vector or a block."""

    def __init__(self, csr: Any, x: Array) -> None:
        self._limits = np.finfo(x.dtype)
        x = x.astype(np.promote_types(x.dtype, np.float64), copy=False)
        wide = sp.csr_array((csr.data.astype(x.dtype, copy=False), csr.indices, csr.indptr), shape=csr.shape)
        self._exact, self._scale = wide @ x, abs(wide) @ np.abs(x)

    def error(self, result: Array) -> float:
        """The largest |result - exact| over |A||x|, leaving out sums that could overflow."""
        if result[self._scale == 0].any():
            return np.inf
        judged = (self._scale > 0) & (self._scale < self._limits.max)
        return float(np.max(np.abs(result[judged] - self._exact[judged]) / self._scale[judged], initial=0))

    def check(self, who: str, result: Array) -> float:
        """The error, which must be no more than rounding explains."""
        error = self.error(result)
        # Written so that a NaN fails.
        if not error <= 1000 * self._limits.eps**0.75:
            raise TuningError(f"{who} gives a wrong result on this matrix, so its time would mean nothing")
        return error
