"""Values for the parameters of a tunable schedule: the ways to split an axis, and to order some."""

import itertools
import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from tilewright.core.errors import InputError
from tilewright.te.schedule.stage import Stage

MAX_AXES = 8
MAX_EXTENT = 1 << 40
MAX_SPLITS = 1 << 20


class Split(tuple[int, ...]):
    """The extents of nested loops, the outermost first."""

    def apply(self, stage: Stage, axis: Any) -> list[Any]:
        """Splits the axis, and returns its parts in the same order."""
        parts = []
        for index in range(1, len(self)):
            outer, axis = stage.split(axis, factor=math.prod(self[index:]))
            parts.append(outer)
        return [*parts, axis]


class Order(tuple[int, ...]):
    """Indices into a list of axes, the outermost first."""

    def apply(self, stage: Stage, axes: Sequence[Any]) -> list[Any]:
        """Reorders the axes, and returns them in their new order."""
        if len(axes) != len(self):
            raise InputError(f"the order {self} is of {len(self)} axes, and was given {len(axes)}")
        stage.reorder(*(ordered := [axes[index] for index in self]))
        return ordered


def splits(extent: int, parts: int = 2, *, most: int | None = None) -> list[Split]:
    """Lists the ways to split a loop evenly, as the values of a parameter for `tilewright.tune`.

    Args:
        extent: The loop's number of iterations.
        parts: How many nested loops to make of it.
        most: The most iterations of each loop but the outermost.

    Returns:
        Tuples of extents, the outermost first. Each has `apply(stage, axis)`, which makes that split and
        returns the new axes.

    Example:
        space = {"rows": te.splits(256, most=32)}
    """
    extent, parts = _whole(extent, "extent", MAX_EXTENT), _whole(parts, "parts", MAX_AXES)
    low = [size for size in range(1, math.isqrt(extent) + 1) if extent % size == 0]
    limit = extent if most is None else _whole(most, "most", MAX_EXTENT)
    sizes = sorted(size for size in {*low, *(extent // size for size in low)} if size <= limit)

    def ways(left: int, count: int) -> Iterator[tuple[int, ...]]:
        if count == 1:
            yield (left,)
        for size in (size for size in sizes if count > 1 and left % size == 0):
            yield from ((*outer, size) for outer in ways(left // size, count - 1))

    found = list(map(Split, itertools.islice(ways(extent, parts), MAX_SPLITS + 1)))
    if len(found) > MAX_SPLITS:
        raise InputError(f"{extent} has over {MAX_SPLITS:,} splits into {parts} parts; give a lower most")
    return found


def orders(count: int) -> list[Order]:
    """Lists the orders of some loops, as the values of a parameter for `tilewright.tune`.

    Args:
        count: The number of loops, up to 8.

    Returns:
        Every permutation, the unchanged order first. Each has `apply(stage, axes)`, which reorders the axes
        and returns them in their new order.

    Example:
        space = {"order": te.orders(3)}
    """
    return list(map(Order, itertools.permutations(range(_whole(count, "count", MAX_AXES)))))


def _whole(value: object, name: str, most: int) -> int:
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    return int(value)
