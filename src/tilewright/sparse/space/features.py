"""Facts about a matrix's structure, from its row lengths and a sample of its entries."""

from dataclasses import dataclass

import numpy as np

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
    local = np.mean([_window(matrix, first) for first in firsts], axis=0)
    shares = 1 - np.count_nonzero(lengths) / matrix.segments, *local, *_shares(matrix)
    facts = [*sizes, mean, deviation, matrix.longest, *shares, *_best_blocks(matrix)]
    return Features(*(round(np.asarray(fact).item(), 4) for fact in facts))


def _window(matrix: Part, first: int) -> tuple[float, float, float]:
    """The `scatter`, `diagonal_fill` and `small_gaps` of the run of entries that starts at `first`."""
    columns = matrix.indices[first : first + _WINDOW].astype(np.int64)
    rows = np.searchsorted(matrix.starts, np.arange(first, first + len(columns), dtype=np.int32), "right")
    sectors = len(np.unique(columns * matrix.values.itemsize // _SECTOR_BYTES))
    # Count the diagonals of each 32 rows, as slices store them. A run of under 8 rows is penalised.
    slices, height = (rows - rows[0]) // 32, int(rows[-1] - rows[0]) + 1
    diagonals = np.unique(slices << 33 | (columns - rows + (1 << 31))) >> 33
    slots = np.minimum(height - 32 * diagonals, 32).sum() * max(1, 8 / height)
    gaps = np.diff(columns)[rows[1:] == rows[:-1]]
    return sectors / len(columns), len(columns) / slots, float(gaps.max(initial=0) < 256)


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
