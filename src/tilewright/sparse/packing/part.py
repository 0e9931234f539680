"""A part of a matrix as a list of row segments, and the operators that make parts from parts.

A segment is a row, or a run of consecutive entries of one. Sorting, bands and panels only rearrange the list,
and move no entries.
"""

import struct
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from tilewright.core.integers import ceil_div
from tilewright.core.program import Array
from tilewright.runtime.host import require_memory
from tilewright.sparse.graph.operators import Blocks, Panels, Sort, Split
from tilewright.sparse.packing import native
from tilewright.sparse.problem import MAX_SIZE, Matrix
from tilewright.tuning.task import Pruned

_SAMPLES = 1 << 20
_WORTH_THREADS = 200_000
_FREE_ENTRIES = 1 << 13
"""Padding that is always allowed: a few slices of a tiny matrix are nearly all padding."""


class Mode(IntEnum):
    """How a part's sums reach y, as in `format.h`."""

    SET = 0
    ADD = 1
    ATOMIC = 2


@dataclass(frozen=True, eq=False)
class Part:
    """Segment p is the `lengths[p]` entries from `starts[p]`, whose sum goes to the row `targets[p]`."""

    starts: Array
    lengths: Array
    targets: Array
    indices: Array
    values: Array
    columns: int
    threads: int
    """For the compiled passes over it."""
    breaks: Array
    """The segments at which a new slice must start, including 0 and the end."""
    panel_starts: Array
    """Each panel's first segment, and the end."""
    panel_bounds: Array
    """Each panel's first column, and the end."""
    mode: Mode = Mode.SET
    height: int = 1
    breadth: int = 1
    """An entry is a dense block of height x breadth numbers."""
    gaps: bool = False
    """Whether those blocks have padding inside."""
    hot: Array | None = None
    """If given, the indices are positions in this list of columns."""

    @property
    def segments(self) -> int:
        return len(self.starts)

    @cached_property
    def entries(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def run(self, name: str, *arguments: Array | bytes | int | None) -> int:
        """Calls a function of `host.c`. Each takes the part as a struct, and then pointers and ints."""
        threads = self.threads if len(self.indices) + self.segments >= _WORTH_THREADS else 1
        arrays = self.starts, self.lengths, self.targets, self.indices, self.values
        reals = 2 if self.values.dtype.kind == "c" else 1
        sizes = self.segments, self.columns, self.height * self.breadth, reals, threads
        described = struct.pack("5P5i0P", *(array.ctypes.data for array in arrays), *sizes)
        return native.call(name, self.values.dtype.char.lower(), described, *arguments)

    def select(self, chosen: Array) -> "Part":
        """The part with only the segments that a boolean mask chooses."""
        kept = np.flatnonzero(chosen)
        if len(kept) == self.segments:
            return self
        breaks, panel_starts = (np.searchsorted(kept, each) for each in (self.breaks, self.panel_starts))
        return replace(self._at(kept), breaks=breaks.astype(np.int32), panel_starts=panel_starts)

    def _at(self, segments: Array) -> "Part":
        starts, lengths, targets = (each.take(segments) for each in (self.starts, self.lengths, self.targets))
        return replace(self, starts=starts, lengths=lengths, targets=targets)

    def with_breaks(self, segments: Array) -> "Part":
        return replace(self, breaks=np.union1d(self.breaks, segments).astype(np.int32))

    def sample(self, limit: int = _SAMPLES) -> tuple[Array, Array]:
        """The segments and columns of up to `limit` entries, spread evenly."""
        step = max(1, ceil_div(self.entries, limit))
        at = np.arange(self.entries // step) * step
        # Jittered, so that rows of one length do not all show the same diagonal.
        at += np.random.default_rng(0).integers(0, step, len(at))
        ends = np.cumsum(self.lengths, dtype=np.int64)
        segments = np.searchsorted(ends, at, "right")
        return segments, self.indices[self.starts[segments] + (at - ends[segments] + self.lengths[segments])]


def hot_columns(part: Part, limit: int, samples: int = _SAMPLES, least: int = 1) -> Array:
    """Up to `limit` of the fullest columns, ascending. Each occurs at least `least` times in a sample."""
    seen, counts = np.unique(part.sample(samples)[1], return_counts=True)
    fullest = np.argsort(-counts, kind="stable")[:limit]
    return np.sort(seen[fullest[counts[fullest] >= least]])


def whole(matrix: Matrix, threads: int) -> Part:
    ends = native.ints(0, matrix.rows)
    rows = np.arange(matrix.rows, dtype=np.int32)
    arrays = matrix.indptr[:-1], np.diff(matrix.indptr), rows, matrix.indices, matrix.values
    return Part(*arrays, matrix.columns, threads, ends, ends, native.ints(0, matrix.columns))


def check_padding(stored: float, entries: int, bound: float, what: str = "padding") -> None:
    if stored > bound * max(entries, 1) + _FREE_ENTRIES:
        raise Pruned(f"{what} stores {stored / max(entries, 1):.2f}x the entries, over {bound:.3g}x")


def sort(part: Part, how: Sort) -> Part:
    if how.window:
        part = part.with_breaks(np.arange(0, part.segments, how.window))
    keys = part.lengths
    if how.bins:
        # Empty rows have a bin to themselves, and the others' bounds grow by a fixed factor.
        edges = np.geomspace(1, part.longest + 1, how.bins)[:-1]
        keys = np.searchsorted(edges, keys, "right").astype(np.int32)
    order = np.empty(part.segments, np.int32)
    if part.run("sort_segments", keys, part.breaks, len(part.breaks) - 1, order):
        raise MemoryError("no memory to sort the rows")
    return part._at(order)


def count_blocks(part: Part, shape: Blocks, stride: int = 1) -> Array:
    """How many blocks every `stride`-th row of blocks needs."""
    counts = np.empty(ceil_div(part.segments, shape.rows * stride), np.int32)
    part.run("merge_blocks", shape.rows, shape.columns, stride, counts, None, None, None)
    return counts


def blocks(part: Part, shape: Blocks, max_padding: float) -> Part:
    if shape.columns > part.columns:
        raise Pruned(f"the matrix has fewer columns than {shape}")
    counts = count_blocks(part, shape)
    total, size = int(counts.sum()), shape.rows * shape.columns
    check_padding(total * size, part.entries, max_padding, str(shape))
    require_memory(total * (4 + size * part.values.itemsize), f"the matrix as {shape}")
    starts = np.cumsum(counts, dtype=np.int32) - counts
    indices, values = np.empty(total, np.int32), np.empty(total * size, part.values.dtype)
    part.run("merge_blocks", shape.rows, shape.columns, 1, counts, starts, indices, values)
    targets, ends = part.targets[:: shape.rows].copy(), native.ints(0, len(counts))
    arrays = starts, counts, targets, indices, values
    shaped = Part(*arrays, part.columns, part.threads, ends, ends, part.panel_bounds)
    return replace(shaped, height=shape.rows, breadth=shape.columns, gaps=total * size > part.entries)


def panels(part: Part, how: Panels, max_padding: float) -> Part:
    """Cuts every segment once for each column panel. The pieces keep the targets of their rows."""
    count = how.count or max(1, ceil_div(part.columns, how.width))
    check_padding((count - 1) * part.segments, part.entries, max_padding, f"a row of each of {how}")
    if count * part.segments > MAX_SIZE:
        raise Pruned(f"{how} would make more than {MAX_SIZE:,} stretches of rows")
    if how.width:
        firsts = np.arange(count) * how.width
    else:
        columns = np.sort(np.append(part.sample(4096 * count)[1], 0))
        firsts = columns[np.arange(count) * len(columns) // count]
    bounds = native.ints(*firsts, part.columns)
    starts, lengths = np.empty((2, count * part.segments), np.int32)
    part.run("cut_panels", bounds, count, starts, lengths)
    panel_starts = np.arange(count + 1) * part.segments
    breaks = np.append(panel_starts[:-1, None] + part.breaks[:-1], panel_starts[-1]).astype(np.int32)
    stacked = replace(part, starts=starts, lengths=lengths, targets=np.tile(part.targets, count))
    return replace(stacked, breaks=breaks, panel_starts=panel_starts, panel_bounds=bounds)


def split(part: Part, how: Split, rows: int) -> tuple[Part, Part]:
    """Two parts: each segment's entries that `how` chooses, and the remaining entries."""
    first = part
    if how.width:
        taken = np.minimum(part.lengths, how.width)
    else:
        if how.hot:
            hot = hot_columns(part, how.hot)
            ranks, lowest = np.full(part.columns, -1, np.int32), 0
            ranks[hot] = np.arange(len(hot))
            first = replace(part, hot=hot, columns=len(hot), panel_bounds=native.ints(0, len(hot)))
        else:
            segments, columns = part.sample()
            seen, counts = np.unique(columns.astype(np.int64) - part.targets[segments], return_counts=True)
            full = counts * (part.entries / max(len(columns), 1)) >= how.diagonals / 100 * part.segments
            ranks, lowest = np.full(rows + part.columns, -1, np.int32), rows
            ranks[seen[full] + rows] = 0
        indices, values = np.empty_like(part.indices), np.empty_like(part.values)
        taken = np.empty_like(part.lengths)
        part.run("split_entries", ranks, lowest, indices, values, taken)
        part, first = (replace(each, indices=indices, values=values) for each in (part, first))
    rest = replace(part, starts=part.starts + taken, lengths=part.lengths - taken, mode=Mode.ADD)
    return replace(first, lengths=taken), rest.select(rest.lengths > 0)


def chunks(part: Part, limit: int, granule: int = 1) -> tuple[Part, Array | None]:
    """Cuts each segment evenly into chunks of up to `limit` entries, in whole `granule`s where possible.

    Also returns the index of each segment's first chunk, and the end; or None if nothing was cut.
    """
    if part.longest <= limit:
        return part, None
    counts = np.maximum(ceil_div(part.lengths, limit), 1)
    firsts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    if firsts[-1] > MAX_SIZE:
        raise Pruned(f"it would cut the rows into more than {MAX_SIZE:,} chunks")
    sizes = np.minimum(-(-part.lengths // (counts.astype(np.int64) * granule)) * granule, limit)
    sizes, lengths, starts = (np.repeat(each, counts) for each in (sizes, part.lengths, part.starts))
    skipped = np.minimum((np.arange(firsts[-1]) - np.repeat(firsts[:-1], counts)) * sizes, lengths)
    cut = replace(
        part,
        starts=(starts + skipped).astype(np.int32),
        lengths=np.minimum(sizes, lengths - skipped).astype(np.int32),
        targets=np.repeat(part.targets, counts),
        breaks=firsts[part.breaks].astype(np.int32),
        panel_starts=firsts[part.panel_starts],
    )
    return cut, firsts
