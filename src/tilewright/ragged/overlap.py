"""Whether items share memory with a plan's outputs. Interleaved ones, such as two columns, do not."""

from collections.abc import Iterator

import numpy as np

from tilewright.errors import InputError
from tilewright.ragged.items import Items, unrolled
from tilewright.ragged.memory import Memory
from tilewright.runtime.kernel import Array

_RUNS_AT_ONCE = 1 << 20


def _runs(items: Items) -> Iterator[tuple[Array, Array, Array]]:
    """The contiguous runs that make up the items, a batch at a time: their items, first places and ends."""
    steps = abs(items.steps)
    shapes = np.where(steps > 0, items.shapes, 1)
    # The second axis is the one of shorter steps.
    turned = (((steps[:, 0] < steps[:, 1]) & (steps[:, 0] > 0)) | (steps[:, 1] == 0))[:, None]
    (lines, length), (pitch, step) = (np.where(turned, t[:, ::-1], t).T for t in (shapes, steps))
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


class Footprint:
    """The bytes of a plan's outputs. Places are from the start of their buffer."""

    def __init__(self, outputs: Items, memory: Memory) -> None:
        if (repeating := np.flatnonzero((outputs.heights > 1) & (outputs.steps[:, 0] == 0))).size:
            raise InputError(f"output {repeating[0]} overlaps itself, since its stride is 0")
        self._space, address = memory.address
        owners, starts, ends = map(np.concatenate, zip(*_runs(outputs), strict=True))
        order = np.argsort(starts, kind="stable")
        self._owners = owners[order]
        self._starts, self._ends = (address + each[order] * memory.dtype.itemsize for each in (starts, ends))
        if (clashes := np.flatnonzero(self._ends[:-1] > self._starts[1:])).size:
            first, second = sorted(self._owners[clashes[0] : clashes[0] + 2])
            raise InputError(
                f"outputs {first} and {second} overlap; give one output the terms of both, or use two plans"
            )

    def _met(self, starts: Array, ends: Array, memory: Memory) -> Array:
        """For each run, an output that it meets, or -1."""
        address, size = memory.address[1], memory.dtype.itemsize
        found = np.minimum(np.searchsorted(self._ends, address + starts * size, "right"), len(self._ends) - 1)
        meets = (self._starts[found] < address + ends * size) & (self._ends[found] > address + starts * size)
        return np.where(meets & (starts < ends), self._owners[found], -1)

    def outputs_under(self, items: Items, memory: Memory) -> Array:
        """For each item, an output that it overlaps, or -1."""
        found = np.full(len(items), -1)
        if memory.address[0] == self._space and len(self._owners):
            suspects = np.flatnonzero(self._met(*items.extents, memory) >= 0)
            for owners, starts, ends in _runs(items[suspects]):
                met = self._met(starts, ends, memory)
                found[suspects[owners[met >= 0]]] = met[met >= 0]
        return found
