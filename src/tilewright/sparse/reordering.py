"""A square matrix with its rows and columns renumbered alike, so that a product reads x more locally."""

from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.host import CACHE_LINE
from tilewright.sparse.clusters import distinct_columns, grow_parts
from tilewright.sparse.problem import Matrix

# A smaller x stays in a core's own caches in any order.
_MIN_VECTOR_BYTES = 256 << 10
# Cache lines of x are counted as if they stayed for so many entries.
_RUN_ENTRIES = 4096
# A new order must cut the lines that are fetched by this factor, from at least this many for each entry.
_MIN_GAIN, _MIN_LINES = 2, 0.15


@dataclass(frozen=True, eq=False)
class Reordering:
    order: Array
    """The old number of each row and column."""
    numbered: Matrix
    """The new matrix, with the old index of each entry as its value."""

    def applied(self, matrix: Matrix) -> Matrix:
        return replace(self.numbered, values=matrix.values[self.numbered.values])


def reordering_of(matrix: Matrix) -> Reordering | None:
    """Breadth first, or None if that gains little. It goes by the pattern alone, and not by timing."""
    per_line = CACHE_LINE // matrix.dtype.itemsize

    def lines(indices: Array) -> int:
        return distinct_columns(indices // per_line, matrix.columns // per_line + 1, _RUN_ENTRIES)

    if matrix.columns * matrix.dtype.itemsize < _MIN_VECTOR_BYTES:
        return None
    if (before := lines(matrix.indices)) <= _MIN_LINES * matrix.nnz:
        return None
    order = grow_parts(matrix.indptr, matrix.indices, 1, 1)[0]
    numbers = np.empty_like(order)
    numbers[order] = np.arange(matrix.rows, dtype=np.int32)
    entries = np.arange(matrix.nnz, dtype=np.int32)
    csr = replace(matrix, indices=numbers[matrix.indices], values=entries).as_scipy()[order]
    if _MIN_GAIN * lines(csr.indices.astype(np.int32, copy=False)) > before:
        return None
    csr.sort_indices()
    indptr, indices = (each.astype(np.int32, copy=False) for each in (csr.indptr, csr.indices))
    return Reordering(order, replace(matrix, indptr=indptr, indices=indices, values=csr.data))
