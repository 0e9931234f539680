"""Slices: neighbouring rows stored side by side, padded to one depth."""

from dataclasses import dataclass

import numpy as np

from tilewright.runtime.kernel import Array
from tilewright.sparse.design import ALL_ROWS, Design, FittedLanes, Sliced, Sorted
from tilewright.sparse.matrix import Matrix
from tilewright.sparse.packing import native

SLICE = np.dtype(
    [("offset", "u4"), ("base", "i4"), ("first", "i4"), ("depth", "u2"), ("rows", "u1"), ("log_lanes", "u1")]
)


@dataclass(frozen=True)
class Slices:
    table: Array
    moves: Array | None
    """The row at each place, less the place. None for rows in their own order."""


def move_dtype(matrix: Matrix, design: Design) -> type[np.int16] | type[np.int32] | None:
    if not isinstance(design.arrangement, Sorted):
        return None
    return np.int16 if min(design.arrangement.window, matrix.rows) <= 1 << 15 else np.int32


def cut_slices(matrix: Matrix, design: Design, threads: int) -> Slices:
    assert isinstance(design.storage, Sliced)
    assert isinstance(design.split, FittedLanes)
    moves, window, longest = None, ALL_ROWS, design.reduction.longest
    if isinstance(design.arrangement, Sorted):
        moves, window = np.empty(matrix.rows, np.int32), design.arrangement.window
        if native.call("sort_rows", matrix, threads, window, longest, moves):
            raise MemoryError("no memory to sort the rows")
    # A slice holds at least one row. Pages that are never written cost nothing.
    table = np.empty(matrix.rows, SLICE)
    shape = design.storage.width, design.storage.stack, design.split.depth
    count = native.call("cut_slices", matrix, 1, moves, window, longest, *shape, table)
    return Slices(table[:count].copy(), moves)
