"""Inputs whose product is known in float64, for a small part of what the product costs.

Each row of A is drawn from a pool of random rows, and each column of B from a pool of random columns.
So every element of C is an element of the pools' product, and every one is checked.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.gemm.engines.engine import KERNELS
from tilewright.gemm.problem import Operand, Problem
from tilewright.runtime import host
from tilewright.runtime.cpu import CpuDevice
from tilewright.runtime.device import Program
from tilewright.runtime.kernel import Array, Kernel, Launch
from tilewright.tuning.verify import Check, Output, WrongResult

_POOL_ELEMENTS = 1 << 20
_LEAST_POOL, _MOST_POOL = 7, 251
_ELEMENTS_A_THREAD = 1 << 18


@dataclass(frozen=True, eq=False)
class PooledOutput(Output):
    """Element j of line i must be within `bound` of `expected`, both at `[line_of[i], place_of[j]]`."""

    line_of: Array = field(kw_only=True)
    place_of: Array = field(kw_only=True)

    @property
    def size(self) -> int:
        return self.line_of.size * self.place_of.size

    @cached_property
    def _judge(self) -> Program:
        narrow = self.dtype.itemsize == 2
        with np.errstate(invalid="ignore"):
            values = np.arange(narrow << 16, dtype=np.uint16).view(self.dtype).astype(np.float32)
        members = min(host.default_threads(), 1 + self.size // _ELEMENTS_A_THREAD)
        sizes = members, self.line_of.size, self.place_of.size, self.expected.shape[1]
        tables = values, self.line_of, self.place_of, self.expected, self.bound
        kernel = Kernel.from_file(KERNELS / "judge.c", "judge", "iiiidPPPPPPP", {"NARROW": int(narrow)})
        return CpuDevice().prepare([Launch(kernel, (*sizes, float(_limits(self.dtype).max), *tables))])

    def compare(self, actual: Array) -> float:
        worst = np.empty(self.line_of.size)
        self._judge(None, actual.ctypes.data, worst.ctypes.data)
        if worst[line := int(worst.argmax())] <= 1:
            return float(worst[line])
        got = actual.reshape(self.line_of.size, -1)[line].astype(np.float64)
        want, bound = (table[self.line_of[line], self.place_of] for table in (self.expected, self.bound))
        place = int(np.argmax(~(np.abs(got - want) <= bound)))
        raise WrongResult.at(line * got.size + place, got[place], want[place], bound[place])


def checks(problem: Problem, seed: int) -> list[Check]:
    """Normal numbers, which are timed; then signs, whose sums are exact, so that one lost term shows."""
    rng = np.random.default_rng(seed)
    return [check(problem, rng, exact) for exact in (False, True)]


def check(
    problem: Problem, rng: np.random.Generator, exact: bool = False
) -> tuple[Array, Array, PooledOutput]:
    """A and B as they lie in memory, and what C must be."""
    rows, row_of = _pool(problem.m, problem, rng, exact)
    columns, column_of = _pool(problem.n, problem, rng, exact)
    expected, scale = np.zeros((2, len(rows), len(columns)))
    depth = _POOL_ELEMENTS // _LEAST_POOL
    for start in range(0, problem.k, depth):
        left, right = (pool[:, start : start + depth].astype(np.float64) for pool in (rows, columns))
        expected += left @ right.T
        scale += np.abs(left) @ np.abs(right).T
    limits = _limits(problem.c.numpy)
    expected = expected.clip(-float(limits.max), float(limits.max))
    # Tensor cores cut their sums off where others round them, so the error grows faster than Sum|a||b| does.
    summing = 0.0 if exact else 2.0**-23 * (4 + math.sqrt(problem.k) / 4) * scale
    bound = summing + (np.abs(expected) + summing) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    if not problem.c.by_row:
        expected, bound = expected.T.copy(), bound.T.copy()
    line_of, place_of = (row_of, column_of) if problem.c.by_row else (column_of, row_of)
    output = PooledOutput(problem.c.numpy, np.nan, expected, bound, line_of=line_of, place_of=place_of)
    return _spread(rows, row_of, problem.a), _spread(columns, column_of, problem.b.transposed), output


def _limits(dtype: np.dtype[Any]) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _pool(count: int, problem: Problem, rng: np.random.Generator, exact: bool) -> tuple[Array, Array]:
    """Vectors of length k, and which of them each of `count` is."""
    size = min(count, max(_LEAST_POOL, min(_POOL_ELEMENTS // problem.k, _MOST_POOL)))
    if exact:
        pool = np.array([-1, 1], problem.a.numpy)[rng.integers(0, 2, (size, problem.k), np.uint8)]
    else:
        pool = rng.standard_normal((size, problem.k), np.float32).astype(problem.a.numpy)
    return pool, rng.permutation(count).astype(np.int32) % size


def _spread(pool: Array, which: Array, operand: Operand) -> Array:
    bits = pool.view(f"u{pool.itemsize}")
    source, axis = (bits, 0) if operand.by_row else (np.ascontiguousarray(bits.T), 1)
    spread = host.off_line_array((which.size, pool.shape[1])[:: -1 if axis else 1], bits.dtype)
    # With the default mode, NumPy would fill a copy first.
    return source.take(which, axis, spread, "clip").view(pool.dtype)
