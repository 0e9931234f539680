"""Divides a pattern into the segments and units of `kernels/plan.h`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.integers import ceil_div
from tilewright.core.program import Array
from tilewright.sparse.graph.operators import WARP
from tilewright.sparse.spmm.problem import Pattern

MAX_PREFETCH = 16
# Starting and ending a segment takes as long as so many entries.
_SEGMENT_WEIGHT = 2


class Plan(NamedTuple):
    """Each is an array of int32, or its buffer on a device."""

    units: Any
    segments: Any
    columns: Any
    split_rows: Any
    """For each row with partial sums: the first, how many, and the row."""
    partials: int = 0


def _records(*fields: Any) -> Array:
    """Of four ints each; those that are not given are zeros."""
    records = np.zeros((len(fields[0]), 4), np.int32)
    for at, field in enumerate(fields):
        records[:, at] = field
    return records


def _runs(keys: Array) -> tuple[Array, Array]:
    """The start and length of each run of equal keys, which are not negative."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return starts, np.diff(starts, append=len(keys))


def _ranges(firsts: Array, lengths: Array) -> Array:
    """All the indices from each first on, end to end."""
    indices: Array = np.repeat((firsts - (np.cumsum(lengths) - lengths)).astype(np.int32), lengths)
    indices += np.arange(len(indices), dtype=np.int32)
    return indices


def _shares(lengths: Array, weight: int) -> Array:
    """For each segment, the number of its unit, so that units have about that weight."""
    weights = lengths.astype(np.int64) + _SEGMENT_WEIGHT
    return (np.cumsum(weights) - weights) // weight


@dataclass(frozen=True)
class CpuPlanner:
    clustered: bool
    units: int
    panel: int
    """A unit goes over so many columns of all its rows before the next ones; 0 for whole rows."""

    def plan(self, pattern: Pattern) -> Plan:
        rows = pattern.order(self.clustered)
        firsts, lengths = pattern.indptr[rows], pattern.lengths[rows]
        weight = ceil_div(pattern.nnz + _SEGMENT_WEIGHT * pattern.rows + 1, self.units)
        segments, units = _records(firsts, lengths, rows), _shares(lengths, weight)
        if self.panel:
            segments, units = self._by_panels(pattern, segments, units)
        starts, counts = _runs(units)
        lengths, is_in_order = segments[:, 1], not (self.clustered or self.panel)
        columns = pattern.indices if is_in_order else pattern.indices[_ranges(segments[:, 0], lengths)]
        first_columns = (np.cumsum(lengths, dtype=np.int64) - lengths)[starts]
        return Plan(
            _records(starts, counts, 0, first_columns),
            segments,
            np.pad(columns, (0, MAX_PREFETCH)),
            _records([]),
        )

    def _by_panels(self, pattern: Pattern, whole: Array, units: Array) -> tuple[Array, Array]:
        panels, filled = pattern.indices // self.panel, np.flatnonzero(pattern.lengths)
        is_first = np.diff(panels, prepend=np.int32(-1)) != 0
        is_first[pattern.indptr[filled]] = True
        firsts = np.flatnonzero(is_first)
        rows = np.searchsorted(pattern.indptr, firsts, "right") - 1
        cut = _records(firsts, np.diff(firsts, append=pattern.nnz), rows, firsts != pattern.indptr[rows])
        empty = whole[whole[:, 1] == 0]
        segments, panels = np.vstack([cut, empty]), np.pad(panels[firsts], (0, len(empty)))
        unit_of_row = np.empty(pattern.rows, np.int64)
        unit_of_row[whole[:, 2]] = units
        units = unit_of_row[segments[:, 2]]
        order = np.argsort(units * (pattern.columns // self.panel + 1) + panels, kind="stable")
        return segments[order], units[order]


@dataclass(frozen=True)
class GpuPlanner:
    clustered: bool
    teams: int
    """Of a block."""
    warp_teams: int
    """The most that can add their sums by shuffles."""
    depth: int
    """About so many entries has each team of a block."""
    longest: int
    """A row gets more ways until each has at most so many entries."""
    has_partials: bool
    """Whether the pieces of a row that takes several blocks are to be added up."""

    def plan(self, pattern: Pattern) -> Plan:
        rows = pattern.order(self.clustered)
        lengths, whole_bits = pattern.lengths[rows], self.teams.bit_length() - 1
        bits = np.searchsorted(self.longest << np.arange(self.warp_teams.bit_length()), lengths)
        is_long = bits >= min(self.warp_teams.bit_length(), whole_bits)
        segments, split_rows = self._long_rows(pattern, rows[is_long])
        # The longest start first.
        listed, units = [segments], [_records(np.arange(len(segments)), 1, whole_bits)]
        for way_bits in range(min(self.warp_teams.bit_length(), whole_bits))[::-1]:
            own = rows[bits == way_bits]
            shares = self._units_of(pattern.lengths[own], self.teams >> way_bits)
            own = own[np.argsort(shares * (1 << 32) - pattern.lengths[own], kind="stable")]
            starts, counts = _runs(shares)
            units.append(_records(starts + sum(map(len, listed)), counts, way_bits))
            listed.append(_records(pattern.indptr[own], pattern.lengths[own], own))
        partials = int(split_rows[:, 1].sum())
        return Plan(np.vstack(units), np.vstack(listed), pattern.indices, split_rows, partials)

    def _units_of(self, lengths: Array, at_once: int) -> Array:
        """Each has whole rounds of so many segments."""
        rounds = (
            np.add.reduceat(lengths.astype(np.int64), np.arange(0, len(lengths), at_once))
            if len(lengths)
            else lengths
        )
        return _shares(rounds + _SEGMENT_WEIGHT * at_once, self.teams * self.depth).repeat(at_once)[
            : len(lengths)
        ]

    def _long_rows(self, pattern: Pattern, rows: Array) -> tuple[Array, Array]:
        rows = rows[np.argsort(-pattern.lengths[rows], kind="stable")]
        lengths, piece = pattern.lengths[rows].astype(np.int64), 2 * self.teams * max(self.longest, WARP)
        counts = ceil_div(lengths, piece)
        done = _ranges(np.zeros_like(counts), counts).astype(np.int64) * piece
        segments = _records(
            pattern.indptr[rows].repeat(counts) + done,
            np.minimum(lengths.repeat(counts) - done, piece),
            rows.repeat(counts),
        )
        # The rows of several pieces come first.
        split = counts[(counts > 1) & self.has_partials]
        segments[: split.sum(), 2] = ~np.arange(split.sum())
        return segments, _records(np.cumsum(split) - split, split, rows[: len(split)])
