"""Index arrays, made as small as they can be: a formula where one fits exactly, else the narrowest type."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tilewright.core.integers import ceil_pow2, round_up
from tilewright.core.program import Array
from tilewright.runtime.host import aligned_bytes

# A shorter table stays as it is, so that small matrices share their kernels.
WORTH_SHRINKING = 48
MAX_PIECES = 4
_PREFIX = 256
# Each stored type, with a bias. All are unsigned: to sign-extend, a GPU would wait for the load at once.
_TYPES = (("u1", 0), ("u2", 0), ("u2", -(1 << 15)))
_C_TYPES = {1: "uchar", 2: "ushort", 4: "int"}


@dataclass(frozen=True)
class Line:
    """`start + slope * i`, for i below `end`."""

    end: int
    start: int
    slope: int


@dataclass(frozen=True)
class Formula:
    """A piecewise linear function of i. With a period, it is of `i % period`, and rises `jump` a period."""

    lines: tuple[Line, ...]
    period: int = 0
    jump: int = 0


@dataclass(frozen=True)
class Stored:
    """A member of each record, to which `start + slope * i` is added."""

    c_type: str
    offset: int
    start: int
    slope: int


@dataclass(frozen=True, eq=False)
class Table:
    fields: dict[str, Formula | Stored]
    record_bytes: int
    records: Array


def table(columns: Mapping[str, Array | int], slope: int = 1, shrink: bool = True) -> Table:
    """Interleaves columns into records. A column is stored minus `slope * i` if that makes it narrower."""
    fields: dict[str, Formula | Stored] = {}
    narrowed = {}
    for name, column in columns.items():
        if isinstance(column, int):
            fields[name] = Formula((Line(0, column, 0),))
        elif not shrink or len(column) < WORTH_SHRINKING:
            narrowed[name] = column.astype(np.int32), (0, 0)
        elif formula := fit(column):
            fields[name] = formula
        else:
            narrowed[name] = _narrowest(column, slope)
    used = sum(values.itemsize for values, _ in narrowed.values())
    # One aligned load reads a record.
    size = used and (ceil_pow2(used) if used <= 16 else round_up(used, 16))
    count = max((len(values) for values, _ in narrowed.values()), default=0)
    records, offset = aligned_bytes(count * size, np.zeros), 0
    for name, (values, added) in sorted(narrowed.items(), key=lambda item: -item[1][0].itemsize):
        records.view(values.dtype)[offset // values.itemsize :: size // values.itemsize] = values
        fields[name] = Stored(_C_TYPES[values.itemsize], offset, *added)
        offset += values.itemsize
    return Table(dict(sorted(fields.items())), size, records)


def _narrowest(column: Array, slope: int) -> tuple[Array, tuple[int, int]]:
    choices = [(column, 0)]
    if slope * len(column) <= int(column.max()) + (1 << 15):
        choices.append((column - np.arange(0, slope * len(column), slope), slope))
    ranges = [(int(values.min()), int(values.max())) for values, _ in choices]
    for code, start in _TYPES:
        for (values, added), (low, high) in zip(choices, ranges, strict=True):
            if start <= low and high <= start + np.iinfo(code).max:
                return (values - start).astype(code), (start, added)
    return column.astype(np.int32), (0, 0)


def fit(column: Array) -> Formula | None:
    """Constant, linear, a few linear pieces, or those repeated with a period."""
    # Most columns show in their first entries that nothing will fit.
    if len(column) > _PREFIX and fit(column[:_PREFIX]) is None:
        return None
    steps = np.diff(column)
    if lines := _lines(column, steps):
        return Formula(lines)
    bends = np.flatnonzero(steps[1:] != steps[:-1])[: 2 * MAX_PIECES + 1]
    for period in map(int, bends[1:] - bends[0]):
        lines = _lines(column[:period], steps[: period - 1])
        if lines and np.array_equal(steps[period:], steps[:-period]):
            return Formula(lines, period, int(column[period]) - int(column[0]))
    return None


def _lines(column: Array, steps: Array) -> tuple[Line, ...] | None:
    starts = [0]
    while starts[-1] < len(column):
        if len(starts) > MAX_PIECES:
            return None
        rest = steps[starts[-1] :]
        bent = rest != rest[:1]
        starts.append(starts[-1] + 1 + (int(bent.argmax()) if bent.any() else len(rest)))
    slopes = [int(steps[start]) if end - start > 1 else 0 for start, end in pairwise(starts)]
    return tuple(
        Line(end, int(column[start]) - slope * start, slope)
        for (start, end), slope in zip(pairwise(starts), slopes, strict=True)
    )
