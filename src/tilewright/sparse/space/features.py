"""Facts about a matrix's structure, from its row lengths and a sample of its entries."""

from dataclasses import dataclass

import numpy as np

from tilewright.core.program import Array
from tilewright.sparse.graph.operators import Blocks
from tilewright.sparse.packing.part import Part, count_blocks

_WINDOWS, _WINDOW = 48, 2048
_SAMPLES = 100_000
_SECTOR_BYTES = 32
_SHAPES = [
    Blocks(*shape) for shape in ((2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4), (6, 1), (6, 3))
]


@dataclass(frozen=True)
class Features:
    """`docs/designs.md` defines each. They are stored with the trials, as inputs for a cost model."""

    rows: int
    columns: int
    nnz: int
    value_bytes: int
    row_mean: float = 0.0
    row_deviation: float = 0.0
    row_longest: int = 0
    empty_rows: float = 0.0
    scatter: float = 0.0
    diagonal_fill: float = 0.0
    small_gaps: float = 0.0
    diagonal_share: float = 0.0
    hot_share: float = 0.0
    block_rows: int = 1
    block_columns: int = 1
    block_fill: float = 1.0


def features(matrix: Part) -> Features:
    lengths = matrix.lengths
    sizes = matrix.segments, matrix.columns, matrix.entries, matrix.values.itemsize
    if not matrix.entries:
        return Features(*sizes)
    mean = matrix.entries / matrix.segments
    deviation = np.sqrt(max(np.einsum("i,i", lengths, lengths, dtype=float) / matrix.segments - mean**2, 0))
    firsts = np.unique(np.linspace(0, max(matrix.entries - _WINDOW, 0), _WINDOWS).astype(int))
    local = np.mean(_windows(matrix, firsts), axis=1)
    shares = 1 - np.count_nonzero(lengths) / matrix.segments, *local, *_shares(matrix)
    facts = [*sizes, mean, deviation, matrix.longest, *shares, *_best_blocks(matrix)]
    return Features(*(round(np.asarray(fact).item(), 4) for fact in facts))


def _windows(matrix: Part, firsts: Array) -> tuple[Array, Array, Array]:
    """The `scatter`, `diagonal_fill` and `small_gaps` of the runs of entries that start at `firsts`."""
    size = min(_WINDOW, matrix.entries)
    entries = np.add.outer(firsts, np.arange(size)).astype(np.int32)
    columns, rows = matrix.indices[entries].astype(np.int64), np.searchsorted(matrix.starts, entries, "right")
    sectors = _is_new(np.sort(columns * matrix.values.itemsize // _SECTOR_BYTES)).sum(axis=1)
    # Count the diagonals of each 32 rows, as slices store them. A run of under 8 rows is penalised.
    slices, heights = (rows - rows[:, :1]) // 32, rows[:, -1:] - rows[:, :1] + 1
    diagonals = np.sort(slices << 33 | (columns - rows + (1 << 31)))
    slots = (_is_new(diagonals) * np.minimum(heights - 32 * (diagonals >> 33), 32)).sum(axis=1)
    gaps = np.diff(columns) * (np.diff(rows) == 0)
    return (
        sectors / size,
        size / (slots * np.maximum(1, 8 / heights[:, 0])),
        gaps.max(axis=1, initial=0) < 256,
    )


def _is_new(ordered: Array) -> Array:
    """Whether each number is the first of its value in its row. None is negative."""
    is_new: Array = np.diff(ordered, prepend=-1) != 0
    return is_new


def _shares(matrix: Part) -> tuple[float, float]:
    """The fractions of entries on nearly full diagonals, and in columns far fuller than the mean."""
    rows, columns = matrix.sample(_SAMPLES)
    step = matrix.entries / len(columns)
    counts = np.unique(columns - rows, return_counts=True)[1]
    on_diagonals = counts[counts >= max(0.6 * matrix.segments / step, 32)].sum()
    counts = np.unique(columns, return_counts=True)[1]
    hot = counts[counts > max(2, 4 * len(columns) / matrix.columns)].sum()
    return on_diagonals / len(columns), hot / len(columns)


def _best_blocks(matrix: Part) -> tuple[int, int, float]:
    """The block shape that moves the fewest bytes, counting a gather from x as four, and its fill."""
    stride, size = max(1, matrix.entries // _SAMPLES) | 1, matrix.values.itemsize
    best, least = (1, 1, 1.0), size + 6.0
    for shape in _SHAPES:
        if shape.columns <= matrix.columns:
            entries = sum(int(matrix.lengths[row :: shape.rows * stride].sum()) for row in range(shape.rows))
            blocks, numbers = int(count_blocks(matrix, shape, stride).sum()), shape.rows * shape.columns
            if entries and (cost := blocks * (numbers * size + 2 + 4 * shape.columns) / entries) < least:
                best, least = (shape.rows, shape.columns, entries / (blocks * numbers)), cost
    return best
