"""Sorts a plan's outputs into a few classes of geometry, each of which gets its own design.

Any design is right for any output, so a poor class costs only time.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.core.program import Array
from tilewright.ragged.items import LOAD_BYTES
from tilewright.ragged.problem import Problem

MAX_CLASSES = 8
# The overhead of a row, in multiplications.
_ROW_COST = 4
# Outputs of unlike layouts are as far apart as ones whose sizes differ by 2 to this power.
_LAYOUT_DISTANCE = 3
_HEIGHTS_SAMPLED = 64
_LIGHT_SHARE = 0.05
_SHORT_SUM = 1024


@dataclass(frozen=True)
class Size:
    least: int
    most: int
    mean: float

    @classmethod
    def of(cls, sizes: Array) -> "Size":
        return cls(int(sizes.min()), int(sizes.max()), float(sizes.mean())) if sizes.size else cls(0, 0, 0.0)

    @property
    def only(self) -> int:
        """The size if all are equal, and otherwise 0."""
        return self.most if self.least == self.most else 0

    def __str__(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}-{self.most}"


@dataclass(frozen=True)
class Geometry:
    """The statistics of a class from which its design is chosen."""

    outputs: int
    height: Size
    width: Size
    terms: Size
    heights: tuple[int, ...]
    """A sample of the heights."""
    cost: int
    by_column: bool
    aligned: bool
    """Whether most of its matrices and vectors take wide loads."""
    sharing: float
    """The mean number of outputs that share a first matrix."""

    def __str__(self) -> str:
        terms = "" if self.terms.only == 1 else f", {self.terms} terms"
        return f"{self.height} x {self.width}{terms}{', by columns' if self.by_column else ''}"


@dataclass(frozen=True, eq=False)
class Class:
    geometry: Geometry
    members: Array
    """Its outputs: long sums first, so that a launch ends on short ones; else in the order of their matrices,
    which suits the memory and puts those that share one side by side."""


def classified(problem: Problem) -> list[Class]:
    """The classes, in launch order. Empty outputs are in none."""
    live = np.flatnonzero(problem.y.heights > 0)
    by_column, aligned = _layouts(problem)
    heights, counts, lengths = problem.y.heights, problem.counts, problem.lengths
    costs = heights * (lengths + _ROW_COST)
    sizes = np.stack([heights, lengths // np.maximum(counts, 1), counts], 1)[live]
    flags = np.stack([by_column, aligned], 1)[live]
    labels = _labels(np.column_stack([sizes, flags]))
    if labels.max(initial=0) >= MAX_CLASSES:
        # Heights over 32, a warp, all get the same design.
        scales = np.log2(np.clip(sizes, 1, [32, 1 << 62, 1 << 62]))
        labels = _labels(np.column_stack([np.ceil(scales / 2).astype(int), flags]))
        labels = _merged(labels, np.column_stack([scales, _LAYOUT_DISTANCE * flags]), costs[live])
    length_bins = np.ceil(2 * np.log2(np.maximum(lengths, _SHORT_SUM)))
    order = np.lexsort([each[live] for each in (counts, heights, problem.first_matrices, -length_bins)])
    classes = []
    for label in np.unique(labels):
        members = live[order[labels[order] == label]]
        chosen = np.zeros(len(counts), bool)
        chosen[members] = True
        weights = costs[members] / costs[members].sum()
        geometry = Geometry(
            outputs=len(members),
            height=Size.of(heights[members]),
            width=Size.of(problem.a.widths[np.repeat(chosen, counts)]),
            terms=Size.of(counts[members]),
            heights=tuple(np.sort(heights[members])[:: 1 + len(members) // _HEIGHTS_SAMPLED].tolist()),
            cost=int(costs[members].sum()),
            by_column=bool(weights @ by_column[members] > 0.5),
            aligned=bool(weights @ aligned[members] > 0.5),
            sharing=round(len(members) / int(opens_run(problem, members).sum()), 1),
        )
        classes.append(Class(geometry, members))
    return sorted(classes, key=lambda each: _launch_order(each.geometry, int(costs.sum())))


def _launch_order(geometry: Geometry, cost: int) -> tuple[bool, float]:
    """Light classes are latency-bound, so they go first and overlap the bandwidth-bound ones."""
    return geometry.cost > _LIGHT_SHARE * cost, -geometry.width.mean * geometry.terms.mean


def opens_run(problem: Problem, members: Array) -> Array:
    """Which of a class's outputs cannot share a matrix with the one before."""
    keys = np.stack([each[members] for each in (problem.first_matrices, problem.y.heights, problem.counts)])
    opens: Array = np.diff(keys, prepend=-2).any(0) | (keys[0] < 0)
    return opens


def _layouts(problem: Problem) -> tuple[Array, Array]:
    """For each output, whether most of its terms' columns are stored by columns, and allow wide loads."""
    a, x = problem.a, problem.x
    piece = LOAD_BYTES // problem.dtypes[0].itemsize
    x_piece = min(piece, LOAD_BYTES // problem.dtypes[1].itemsize)
    down, across = a.steps.T
    by_column = (down == 1) & (across != 1) & (a.widths > 1)
    wide_rows = (across == 1) & (x.steps[:, 0] == 1) & (x.starts % x_piece == 0) & (a.widths >= piece)
    aligned = (by_column | wide_rows) & ((a.starts | np.where(by_column, across, down)) % piece == 0)
    mostly_by_column, mostly_aligned = (
        2 * problem.by_output(a.widths * flag) > problem.lengths for flag in (by_column, aligned)
    )
    return mostly_by_column, mostly_aligned


def _labels(table: Array) -> Array:
    """A number from 0 for each distinct row."""
    order = np.lexsort(table.T)
    labels = np.empty(len(table), np.int64)
    labels[order] = np.cumsum(np.diff(table[order], axis=0, prepend=-1).any(1)) - 1
    return labels


def _merged(labels: Array, points: Array, costs: Array) -> Array:
    """Merges light classes into similar ones, assuming that sizes off by a factor n cost n times the time."""
    weights = np.bincount(labels, costs)
    centres = np.stack([np.bincount(labels, costs * axis) for axis in points.T], 1) / weights[:, None]
    slowdowns = np.exp2(sum(abs(axis[:, None] - axis) for axis in centres.T))
    np.fill_diagonal(slowdowns, np.inf)
    merged_into = np.arange(len(weights))
    for _ in range(len(weights) - MAX_CLASSES):
        light, heavy = divmod(int(np.argmin(slowdowns * weights[:, None])), len(weights))
        weights[heavy] += weights[light]
        slowdowns[light] = slowdowns[:, light] = np.inf
        merged_into[merged_into == light] = heavy
    merged: Array = merged_into[labels]
    return merged
