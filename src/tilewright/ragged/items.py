"""Where vectors and matrices lie in a flat buffer."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.integers import round_up
from tilewright.core.program import Array
from tilewright.ragged.foreign import on_host
from tilewright.runtime.arrays import is_array

MAX_SIZE = 1 << 30
MAX_STRIDE = (1 << 31) - 1
LOAD_BYTES, LINE_BYTES = 16, 128
# A line this long loses little to padding, as does an item this large.
_PADDED_LINE_BYTES, _PADDED_ITEM_BYTES = 32, 1024


def firsts(counts: Array) -> Array:
    """Where each run starts, if runs of these lengths lie end to end."""
    starts: Array = np.cumsum(counts) - counts
    return starts


def unrolled(counts: Array) -> tuple[Array, Array]:
    """For each element of such runs, the index of its run and its index within that run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - firsts(counts)[runs]


@dataclass(frozen=True, eq=False)
class Items:
    """Positions and strides are in elements. A vector is a matrix of one column, with a rank of 1."""

    starts: Array
    shapes: Array
    strides: Array
    ranks: Array

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: Array | slice) -> "Items":
        return Items(self.starts[chosen], self.shapes[chosen], self.strides[chosen], self.ranks[chosen])

    def shifted(self, distance: Array | int) -> "Items":
        return replace(self, starts=self.starts + distance)

    @property
    def heights(self) -> Array:
        return self.shapes[:, 0]

    @property
    def widths(self) -> Array:
        return self.shapes[:, 1]

    @cached_property
    def sizes(self) -> Array:
        sizes: Array = self.heights * self.widths
        return sizes

    @cached_property
    def steps(self) -> Array:
        """The strides, with 0 for any that is never taken."""
        return np.where((self.shapes > 1) & (self.sizes > 0)[:, None], self.strides, 0)

    @cached_property
    def extents(self) -> tuple[Array, Array]:
        """The offset of each item's lowest element, and the offset after its highest."""
        down, across = (self.steps * (self.shapes - 1)).T
        low = self.starts + np.minimum(down, 0) + np.minimum(across, 0)
        return low, low + abs(down) + abs(across) + (self.sizes > 0)

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(self.shapes[index, : self.ranks[index]].tolist())

    def stretches(self, gap: int) -> tuple[Array, Array, Array]:
        """Merges items into ranges over `gap` apart: the starts, the ends, and each item's range."""
        low, high = self.extents
        order = np.argsort(low, kind="stable")
        reach = np.maximum.accumulate(high[order])
        opens = np.ones(len(order), bool)
        opens[1:] = low[order[1:]] > reach[:-1] + gap
        homes = np.empty(len(order), np.int64)
        homes[order] = np.cumsum(opens) - 1
        return low[order[opens]], reach[np.roll(opens, -1)], homes


def _dense_strides(shapes: Array, by_column: Array | bool, pitch: Array) -> Array:
    strides = np.stack([pitch, np.ones_like(pitch)], 1)
    return np.where((by_column | (shapes[:, 1] == 1))[:, None], strides[:, ::-1], strides)


def packed(shapes: Array, ranks: Array, by_column: Array, itemsize: int) -> tuple[Items, int]:
    """A layout that suits wide loads, and its length."""
    _require_sizes(shapes)
    by_column = by_column | (shapes[:, 1] == 1)
    lines, length = np.where(by_column, shapes.T[::-1], shapes.T)
    padded = (lines > 1) & (length * itemsize >= _PADDED_LINE_BYTES)
    pitch = np.where(padded, round_up(length, LOAD_BYTES // itemsize), length)
    sizes = lines * pitch
    large = sizes.sum() * itemsize >= _PADDED_ITEM_BYTES * len(sizes)
    sizes = round_up(sizes, (LINE_BYTES if large else LOAD_BYTES) // itemsize)
    return Items(firsts(sizes), shapes, _dense_strides(shapes, by_column, pitch), ranks), int(sizes.sum())


def described(starts: Any, shapes: Any, strides: Any, by_column: bool) -> Items:
    """From a caller's lists. With no starts the items lie end to end, and with no strides each is dense."""
    sizes, ranks = pairs(shapes, "shapes")
    _require_sizes(sizes)
    if strides is None:
        steps = _dense_strides(sizes, by_column, sizes[:, 0 if by_column else 1])
    else:
        steps, stride_ranks = pairs(strides, "strides")
        _require_one_each(steps, "strides", len(sizes))
        if (unlike := np.flatnonzero(stride_ranks != ranks)).size:
            raise InputError(f"item {unlike[0]} needs a stride for each axis of its shape")
    if starts is None:
        if strides is not None:
            raise InputError("strides need starts too")
        return Items(firsts(sizes[:, 0] * sizes[:, 1]), sizes, steps, ranks)
    places = _whole_numbers(starts, "starts")
    _require_one_each(places, "starts", len(sizes))
    if places.ndim != 1:
        raise InputError(f"starts must be one number an item, and has shape {places.shape}")
    return Items(places, sizes, steps, ranks)


def require_within(items: Items, length: int) -> None:
    too_far = (items.steps > MAX_STRIDE) | (items.steps < -MAX_STRIDE)
    if (far := np.flatnonzero(too_far.any(1))).size:
        raise InputError(f"item {far[0]} has a stride of more than {MAX_STRIDE:,} elements")
    low, high = items.extents
    is_outside = (low < 0) | (items.starts < 0) | (items.starts > length) | (high > length)
    if (outside := np.flatnonzero(is_outside)).size:
        i = outside[0]
        raise InputError(
            f"item {i}, of shape {items.shape(i)} from {items.starts[i]}, passes an end of the buffer of "
            f"{length:,} elements; starts and strides count elements, not bytes"
        )


def pairs(rows: Any, name: str) -> tuple[Array, Array]:
    """Numbers, or tuples of one or two, as a table of two columns padded with 1; and their lengths."""
    if is_array(rows) and rows.ndim:
        rows = on_host(rows, name)
        table = rows[:, None] if rows.ndim == 1 else rows
        ranks = np.full(len(table), table.shape[1])
        flat: Any = table.ravel()
    else:
        try:
            tuples = [row if hasattr(row, "__len__") else (row,) for row in rows]
            ranks = np.array([len(row) for row in tuples], np.int64)
        except TypeError as error:
            raise InputError(f"{name} must be a list with an entry for each item") from error
        flat = [number for row in tuples for number in row]
    if (odd := np.flatnonzero((ranks < 1) | (ranks > 2))).size:
        raise InputError(f"item {odd[0]} has {ranks[odd[0]]} axes; an item is a vector or a matrix")
    numbers = _whole_numbers(flat, name)
    if numbers.shape != (ranks.sum(),):
        raise InputError(f"{name} must hold a number or a pair of numbers for each item")
    table = np.ones((len(ranks), 2), np.int64)
    table[unrolled(ranks)] = numbers
    return table, ranks


def _whole_numbers(values: Any, name: str) -> Array:
    try:
        numbers = np.array(on_host(values, name) if is_array(values) else values, ndmin=1)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be whole numbers: {error}") from error
    if numbers.size and numbers.dtype.kind not in "iu":
        raise InputError(f"{name} must be whole numbers of 64 bits at most, not {numbers.dtype}")
    return numbers.astype(np.int64)


def _require_one_each(values: Array, name: str, count: int) -> None:
    if len(values) != count:
        raise InputError(f"there are {len(values)} {name} for {count} shapes")


def _require_sizes(shapes: Array) -> None:
    if (odd := np.flatnonzero(((shapes < 0) | (shapes > MAX_SIZE)).any(1))).size:
        rows, columns = shapes[odd[0]]
        raise InputError(f"item {odd[0]} is {rows} x {columns}; a size must be from 0 to {MAX_SIZE:,}")
