"""The calls that these kernels must get right.

A sum of n terms may be off by (4 + 3 sqrt(n)) eps times the sum of their sizes, as in `sparse/reference.py`,
and then by the rounding to the result's type.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.program import Array
from tilewright.sparse.spmm.problem import Pattern, Problem, Variant
from tilewright.tuning.verify import Check, Output
from tilewright.tuning.verify.on_device import Pooling

_PERIOD = 7
_SAMPLED_NUMBERS, _MAX_SAMPLED_ROWS, _MAX_SAMPLED_ENTRIES = 1 << 21, 2000, 40_000
_CHUNK = 1 << 18


def _random(rng: np.random.Generator, dtype: DType, *shape: int) -> Array:
    """Away from zero, so that no term goes untested."""
    numbers = rng.random(shape, np.float32) - 0.5
    return np.asarray((numbers + np.copysign(0.5, numbers)).astype(dtype.numpy))


def _bound(problem: Problem, dtype: DType, terms: Any, sizes: Array, expected: Array) -> Array:
    own, result = np.finfo(problem.real.numpy), ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    rounding = float(result.eps) * abs(expected) + float(result.smallest_subnormal)
    bound: Array = (4 + 3 * np.sqrt(terms)) * float(own.eps) * sizes + rounding
    return np.where(abs(expected) + bound < float(result.max), bound, np.inf)


@dataclass(frozen=True, eq=False)
class _Periodic(Output):
    """Rows of k elements, in which the `_PERIOD` expected values repeat."""

    k: int = 1

    @property
    def size(self) -> int:
        return len(self.expected) * self.k

    @property
    def pooling(self) -> Pooling:
        rows = np.arange(len(self.expected))
        return Pooling(rows * self.k, np.full(len(rows), self.k), rows * _PERIOD, np.arange(self.k) % _PERIOD)

    def compare(self, actual: Array) -> float:
        places, step, worst = np.arange(self.k) % _PERIOD, 1 + _CHUNK // self.k, 0.0
        for start in range(0, len(self.expected), step):
            expected, bound = (
                each[start : start + step].take(places, 1) for each in (self.expected, self.bound)
            )
            part = actual[start * self.k : (start + step) * self.k]
            worst = max(worst, Output(self.dtype, 0.0, expected, bound).compare(part))
        return worst


def whole_checks(pattern: Pattern, problem: Problem, values: Array, seed: int) -> list[Check]:
    """One call at the real size, to be timed. A block is one vector times signed powers of two."""
    rng, k, real = np.random.default_rng(seed), problem.k, problem.real.numpy
    scales = (-0.5) ** np.arange(_PERIOD)
    left, right = (
        _random(rng, problem.dtype, size).astype(float) for size in (pattern.rows, pattern.columns)
    )

    def block(vector: Array) -> Array:
        return np.outer(vector, scales).astype(problem.dtype.numpy).take(np.arange(k) % _PERIOD, 1)

    if problem.operation == "sddmm":
        expected = left.repeat(pattern.lengths) * right[pattern.indices] * (np.resize(scales, k) ** 2).sum()
        bound = _bound(problem, problem.real, k, abs(expected), expected)
        return [(block(left), block(right), Output(real, np.nan, expected, bound))]
    matrix = pattern.with_values(values.astype(float))
    expected, sizes = np.outer(matrix @ right, scales), np.outer(abs(matrix) @ abs(right), abs(scales))
    with np.errstate(all="ignore"):
        bound = _bound(problem, problem.dtype, pattern.lengths[:, None], sizes, expected)
    y = _Periodic(problem.dtype.numpy, np.nan, expected, bound, k=k)
    return [(values, block(right), y, 1.0, 0.0)]


def sample_of(pattern: Pattern, numbers_a_row: int) -> Pattern:
    """Some of its rows, the longest among them, with their columns folded into a small square."""
    size = max(
        2, min(_MAX_SAMPLED_ROWS, _SAMPLED_NUMBERS // numbers_a_row // 8, max(pattern.rows, pattern.columns))
    )
    longest = int(pattern.lengths.argmax())
    rows = np.append(longest, np.arange(size - 1) * pattern.rows // size)
    # A row may then have a column twice, which is all the same to the kernels.
    most = max(1, min(_MAX_SAMPLED_ENTRIES, 2 * _SAMPLED_NUMBERS // numbers_a_row))
    lengths = np.minimum(pattern.lengths[rows], most // 2 + 1)
    lengths[np.cumsum(lengths) > most] = 0
    runs = zip(pattern.indptr[rows], lengths, strict=True)
    pieces = [np.sort(pattern.indices[first : first + count] % size) for first, count in runs]
    return Pattern(size, size, np.append(0, np.cumsum(lengths)).astype(np.int32), np.concatenate(pieces))


def random_checks(pattern: Pattern, problem: Problem, variant: Variant, sources: Array | None) -> list[Check]:
    """With every number drawn at random, and so for a small pattern."""
    rng, batch, k = np.random.default_rng(0), variant.batch, problem.k
    left, right = (_random(rng, problem.dtype, batch, size, k) for size in (pattern.rows, pattern.columns))

    def laid_out(blocks: Array) -> Array:
        return np.ascontiguousarray(blocks.swapaxes(0, 1)) if variant.is_interleaved else blocks

    if problem.operation == "sddmm":
        terms = left.astype(float).repeat(pattern.lengths, 1) * right[:, pattern.indices].astype(float)
        bound = _bound(problem, variant.value_dtype, k, abs(terms).sum(2), terms.sum(2))
        return [
            (laid_out(left), laid_out(right), Output(variant.value_dtype.numpy, np.nan, terms.sum(2), bound))
        ]
    values = _random(rng, variant.value_dtype, batch if variant.has_own_values else 1, pattern.nnz)
    own = np.broadcast_to(values if sources is None else values[:, sources], (batch, pattern.nnz)).astype(
        float
    )
    sums, sizes = (
        np.array(
            [
                pattern.with_values(each) @ x
                for each, x in zip(take(own), take(right.astype(float)), strict=True)
            ]
        )
        for take in (np.positive, np.abs)
    )
    checks: list[Check] = []
    for alpha, beta in (1.0, 0.0), (0.375, -2.0):
        expected = alpha * sums + beta * left.astype(float)
        bound = _bound(problem, problem.dtype, pattern.lengths[:, None], sizes + abs(beta), expected)
        y = Output(left.dtype, laid_out(left) if beta else np.nan, laid_out(expected), laid_out(bound))
        checks.append((values, laid_out(right), y, alpha, beta))
    return checks
