"""Whether items share memory with a plan's outputs. Interleaved ones, such as two columns, do not."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.ragged.items import Items, unrolled
from tilewright.ragged.memory import Memory

_RUNS_AT_ONCE = 1 << 20


def _runs(items: Items) -> Iterator[tuple[Array, Array, Array]]:
    """The contiguous runs that make up the items, a batch at a time: their items, first places and ends."""
    steps = abs(items.steps)
    shapes = np.where(steps > 0, items.shapes, 1)
    # The second axis is the one of shorter steps.
    swapped = (((steps[:, 0] < steps[:, 1]) & (steps[:, 0] > 0)) | (steps[:, 1] == 0))[:, None]
    (lines, length), (pitch, step) = (np.where(swapped, t[:, ::-1], t).T for t in (shapes, steps))
    whole_lines = step <= 1
    dense = whole_lines & (pitch <= length)
    across = np.where(whole_lines, 1, length)
    counts = np.where(dense, 1, lines * across) * (items.sizes > 0)
    low, high = items.extents
    sizes = np.where(dense, high - low, np.where(whole_lines, length, 1))
    batches = np.cumsum(counts) // _RUNS_AT_ONCE
    for batch in np.split(np.arange(len(items)), np.flatnonzero(np.diff(batches)) + 1):
        owners, numbers = unrolled(counts[batch])
        owners = batch[owners]
        line, along = np.divmod(numbers, across[owners])
        starts = low[owners] + line * pitch[owners] + along * step[owners]
        yield owners, starts, starts + sizes[owners]


def _sorted_runs(items: Items) -> tuple[Array, Array, Array]:
    owners, starts, ends = map(np.concatenate, zip(*_runs(items), strict=True))
    order = np.argsort(starts, kind="stable")
    return owners[order], starts[order], ends[order]


def _unwoven(vectors: Items) -> Items:
    """Vectors of one stride lie in a table's columns. In its transpose each is a run, and meets the same."""
    steps = np.unique(abs(vectors.steps[vectors.heights > 1, 0]))
    if len(steps) != 1:
        return vectors
    low, high = vectors.extents
    row, column = np.divmod(low, steps[0])
    return replace(
        vectors, starts=column * (high.max() // steps[0] + 1) + row, strides=np.ones_like(vectors.strides)
    )


class Footprint:
    """The bytes of a plan's outputs. Places are from the start of their buffer."""

    def __init__(self, outputs: Items, memory: Memory) -> None:
        if (repeating := np.flatnonzero((outputs.heights > 1) & (outputs.steps[:, 0] == 0))).size:
            raise InputError(f"output {repeating[0]} overlaps itself, since its stride is 0")
        self._outputs, self._memory = outputs, memory
        owners, starts, ends = _sorted_runs(_unwoven(outputs))
        if (clashes := np.flatnonzero(ends[:-1] > starts[1:])).size:
            first, second = sorted(owners[clashes[0] : clashes[0] + 2])
            raise InputError(
                f"outputs {first} and {second} overlap; give one output the terms of both, or use two plans"
            )

    @cached_property
    def _bytes(self) -> tuple[Array, Array, Array]:
        owners, starts, ends = _sorted_runs(self._outputs)
        address, size = self._memory.address[1], self._memory.dtype.itemsize
        return owners, address + starts * size, address + ends * size

    def _met(self, starts: Array, ends: Array, memory: Memory) -> Array:
        """For each run, an output that it meets, or -1."""
        owners, own_starts, own_ends = self._bytes
        starts, ends = (memory.address[1] + each * memory.dtype.itemsize for each in (starts, ends))
        found = np.minimum(np.searchsorted(own_ends, starts, "right"), len(owners) - 1)
        meets = (own_starts[found] < ends) & (own_ends[found] > starts) & (starts < ends)
        return np.where(meets, owners[found], -1)

    def outputs_under(self, items: Items, memory: Memory) -> Array:
        """For each item, an output that it overlaps, or -1."""
        found = np.full(len(items), -1)
        if memory.meets(self._memory) and self._outputs.sizes.any():
            suspects = np.flatnonzero(self._met(*items.extents, memory) >= 0)
            for owners, starts, ends in _runs(items[suspects]):
                met = self._met(starts, ends, memory)
                found[suspects[owners[met >= 0]]] = met[met >= 0]
        return found
