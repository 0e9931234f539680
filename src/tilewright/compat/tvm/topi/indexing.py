"""Arithmetic on lists of indices and extents."""

from collections.abc import Iterable, Sequence
from typing import Any


def replaced(values: Sequence[Any], axes: Iterable[int], new: Iterable[Any]) -> list[Any]:
    changes = dict(zip(axes, new, strict=True))
    return [changes.get(axis, value) for axis, value in enumerate(values)]


def without(values: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    return [value for axis, value in enumerate(values) if axis not in axes]


def inserted(values: Sequence[Any], axes: Sequence[int], new: Iterable[Any]) -> list[Any]:
    """The reverse of `without`: `axes` are the positions of the new values in the result."""
    result = list(values)
    for axis, value in sorted(zip(axes, new, strict=True), key=lambda pair: pair[0]):
        result.insert(axis, value)
    return result


def raveled(indices: Sequence[Any], shape: Sequence[Any]) -> Any:
    """The position in row-major order."""
    position = indices[0] if len(indices) else 0
    for index, extent in zip(indices[1:], shape[1:], strict=True):
        position = position * extent + index
    return position


def unraveled(position: Any, shape: Sequence[Any]) -> list[Any]:
    """The first index does not wrap, so that a position past the end fails its bounds check."""
    indices: list[Any] = []
    for extent in reversed(shape[1:]):
        position, indices = position // extent, [position % extent, *indices]
    return [position, *indices] if len(shape) else []
