"""Random inputs with a plan's geometry, so that tuning never touches the caller's arrays.

The numbers are eighths, which every type holds. Their sums are exact, so a lost product shows at any length.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.core.integers import round_up
from tilewright.core.program import Array
from tilewright.ragged.engines.engine import KERNELS
from tilewright.ragged.engines.tables import term_records
from tilewright.ragged.items import LINE_BYTES, LOAD_BYTES, MAX_STRIDE, Items, firsts, unrolled
from tilewright.ragged.problem import Problem
from tilewright.ragged.space.classes import Class
from tilewright.runtime import host
from tilewright.runtime.cpu import load_library
from tilewright.runtime.sources import read_source
from tilewright.tuning.verify import Check, Output

_UNIT, _MAX_UNITS = 1 / 8, 24
# The numbers in A, X and Y repeat with these periods. They are prime, so that no two arrays repeat in step.
_PERIODS = 65521, 32749, 16381
_SAMPLED_OUTPUTS, _SAMPLED_COST = 16, 1 << 22
_MAX_SPREAD = 4
_CHECK_BYTES_AN_OUTPUT = 160


def compacted(problem: Problem) -> Problem:
    """The problem with its items moved close together. Their order, alignment and sharing are kept."""
    a, x, y = map(_compacted, (problem.a, problem.x, problem.y))
    return replace(problem, a=a, x=x, y=y, y_in=None if problem.y_in is None else _compacted(problem.y_in))


def _compacted(items: Items) -> Items:
    starts, ends, homes = items.stretches(LINE_BYTES)
    if (ends - starts).sum() > _MAX_SPREAD * (items.sizes.sum() + LINE_BYTES * len(items)):
        return _with_short_strides(items)
    starts -= starts % LINE_BYTES
    return items.shifted((firsts(round_up(ends - starts, LINE_BYTES)) - starts)[homes])


def _with_short_strides(items: Items) -> Items:
    """Replaces long strides by short ones that a kernel treats alike, such as 2 for a column of a table."""
    table = np.column_stack([items.starts, items.shapes, items.steps])
    _, chosen, homes = np.unique(table, axis=0, return_index=True, return_inverse=True)
    distinct = items[chosen]
    steps = abs(distinct.steps)
    inner = np.argmin(np.where(steps > 0, steps, MAX_STRIDE + 1), axis=1)[:, None] == [0, 1]
    line = (np.minimum(steps, 2) * distinct.shapes)[inner][:, None]
    shorter = np.where(inner, np.minimum(steps, 2), np.minimum(steps, line + (steps - line) % LOAD_BYTES))
    distinct = replace(distinct, strides=shorter * np.sign(distinct.steps))
    low, high = distinct.extents
    low = low - low % LOAD_BYTES
    return distinct.shifted(firsts(round_up(high - low, LOAD_BYTES)) - low)[homes]


def length_of(items: Items) -> int:
    """The length of a buffer for the items. Like a ragged array's, it has room for a last vector load."""
    return int(items.extents[1].max(initial=0)) + LINE_BYTES


def sampled(problem: Problem, classes: Sequence[Class]) -> tuple[Problem, list[Class]]:
    """A few outputs of each class: from its ends and its middle, where neighbours may share a matrix."""
    chosen = []
    for each in classes:
        count = len(each.members)
        places = np.add.outer([0, count // 2, count - _SAMPLED_OUTPUTS], np.arange(_SAMPLED_OUTPUTS))
        members = each.members[np.unique(places.clip(0, count - 1))[::-1]]
        costs = problem.y.heights[members] * (problem.lengths[members] + 16)
        chosen.append(members[firsts(costs) < _SAMPLED_COST][::-1])
    ends = np.cumsum([len(members) for members in chosen])
    parts = zip(classes, chosen, ends, strict=True)
    sample = [Class(each.geometry, np.arange(end - len(members), end)) for each, members, end in parts]
    return compacted(problem.restricted(np.concatenate(chosen))), sample


def check_of(problem: Problem, seed: int) -> Check:
    """A, X, Y and any Y_in for a compact problem. Y is poisoned if it is not read, and its gaps must stay."""
    rng = np.random.default_rng(seed)
    a_dtype, x_dtype, y_dtype = problem.dtypes
    sources = problem.y if problem.y_in is None else problem.y_in
    host.require_memory(
        length_of(problem.a) * (1 + a_dtype.itemsize) + _CHECK_BYTES_AN_OUTPUT * length_of(sources),
        "checking the plan",
    )
    a_codes, a = _numbers(rng, length_of(problem.a), _PERIODS[0], a_dtype)
    x_codes, x = _numbers(rng, length_of(problem.x), _PERIODS[1], x_dtype)
    y_in = _numbers(rng, length_of(sources), _PERIODS[2], y_dtype)[1]

    owners, rows = unrolled(problem.y.heights)
    written, read = (each.starts[owners] + rows * each.steps[owners, 0] for each in (problem.y, sources))
    alpha, beta, gamma = problem.factor_table()[owners].T
    sums, magnitudes = _exact_sums(problem, a_codes, x_codes).T
    with np.errstate(over="ignore", invalid="ignore"):
        parts = np.stack([alpha * (sums * _UNIT**2), beta * y_in[read].astype(np.float64), gamma])
        results, scale = parts.sum(0), abs(parts).sum(0)
        real, stored = np.finfo(problem.real), ml_dtypes.finfo(y_dtype)  # type: ignore[no-untyped-call]
        errors = 4 * float(real.eps) * scale + float(stored.eps) * abs(results) + 4 * float(stored.tiny)
        # Only a very long sum rounds: at random, or with a bias if a stride of 0 repeats its products.
        lengths = problem.lengths[owners].astype(np.float64)
        drift = (magnitudes > 1 << real.nmant) * (magnitudes * np.sqrt(lengths) + abs(sums) * lengths / 2)
        errors += abs(alpha) * float(real.eps) * _UNIT**2 * drift
    errors[~(scale < float(stored.max) / 2)] = np.inf

    # Outputs may share an item of Y_in.
    needed = y_in[read[beta != 0]]
    y_in[read], y_in[read[beta != 0]] = np.nan, needed
    initial = y_in if problem.y_in is None else np.full(length_of(problem.y), np.nan, y_dtype)
    expected, bound = initial.astype(np.float64), np.zeros(len(initial))
    expected[written], bound[written] = results, errors
    check = a, x, Output(y_dtype, initial, expected, bound)
    return check if problem.y_in is None else (*check, y_in)


def arguments_of(problem: Problem) -> Check:
    """Arguments with no expected results, for timing a kernel that has been verified."""
    rng = np.random.default_rng(0)
    held = [each for each in (problem.a, problem.x, problem.y, problem.y_in) if each is not None]
    kinds = zip(held, (*_PERIODS, _PERIODS[-1]), (*problem.dtypes, problem.dtypes[-1]), strict=False)
    return tuple(_numbers(rng, length_of(items), period, dtype)[1] for items, period, dtype in kinds)


def _numbers(rng: np.random.Generator, length: int, period: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Random whole numbers that are never 0, as int8; and the same numbers divided by 8, in `dtype`."""
    pool = rng.integers(1, _MAX_UNITS + 1, min(period, length)) * rng.choice([-1, 1], min(period, length))
    filled = []
    for values in (pool.astype(np.int8), (pool * _UNIT).astype(dtype)):
        flat = host.aligned_bytes(round_up(length, len(pool)) * values.itemsize).view(values.dtype)
        flat.reshape(-1, len(pool))[:] = values
        filled.append(flat[:length])
    return filled[0], filled[1]


@cache
def _reference() -> Any:
    function = load_library(read_source(KERNELS / "reference.c"), []).reference
    function.argtypes, function.restype = [ctypes.c_longlong, *[ctypes.c_void_p] * 6], None
    return function


def _exact_sums(problem: Problem, a: Array, x: Array) -> Array:
    heights = np.ascontiguousarray(problem.y.heights)
    results = np.zeros((heights.sum(), 2), np.int64)
    arrays = heights, np.cumsum(problem.counts), term_records(problem.a, problem.x), a, x, results
    _reference()(len(heights), *(array.ctypes.data for array in arrays))
    return results
