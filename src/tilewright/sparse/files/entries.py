"""From the entries that a file lists to a checked CSR matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.host import require_memory
from tilewright.sparse.files.limits import check_size
from tilewright.sparse.intake import canonical_csr, check_integer_sums, check_shape

_BYTES_AN_ENTRY = 56


class Contents(NamedTuple):
    matrix: "sp.csr_array[Any]"
    left_out: Sequence[str] = ()
    """The file's other members or variables that could be matrices."""


def check_header(shape: tuple[int, int], entries: int, symmetry: str = "general", pointers: int = 0) -> None:
    """Refuses, before any entry is read, a matrix that cannot exist or cannot fit."""
    rows, columns = shape
    if symmetry != "general" and rows != columns:
        raise InputError(f"a {symmetry} matrix is square, and this is {rows:,} x {columns:,}")
    check_shape(shape, entries)
    stored = entries * (1 if symmetry == "general" else 2)
    check_size(rows, columns, stored, has_pointers=pointers > 0)
    require_memory(
        _BYTES_AN_ENTRY * stored + 8 * rows + 24 * pointers,
        f"the header promises {rows:,} rows, {columns:,} columns and {entries:,} entries, and reading them",
    )


def assemble(
    row: Array, column: Array, values: Array, shape: tuple[int, int], symmetry: str
) -> "sp.csr_array[Any]":
    """Takes indices from 0 that are in range, and one triangle if there is a symmetry."""
    if symmetry != "general":
        row, column, values = _mirrored(row, column, values, shape[0], symmetry)
    listed = sp.coo_array((values, (row, column)), shape=shape)
    matrix = listed.tocsr()
    check_integer_sums(listed, matrix)
    return matrix


def checked_csr(matrix: Any) -> "sp.csr_array[Any]":
    """Takes a SciPy matrix whose indices came from a file unchecked."""
    check_shape(matrix.shape, matrix.nnz)
    check_size(matrix.shape[0], matrix.shape[1], matrix.data.size)
    require_memory(8 * matrix.shape[0], f"a matrix of {matrix.shape[0]:,} rows")
    # Duplicates must not wrap round in a narrow integer type.
    wide = np.result_type(matrix.dtype, np.int64) if matrix.dtype.kind in "biu" else matrix.dtype
    result: sp.csr_array[Any] = canonical_csr(matrix, wide, keep=matrix.dtype)
    check_integer_sums(matrix, result)
    return result


def _mirrored(
    row: Array, column: Array, values: Array, rows: int, symmetry: str
) -> tuple[Array, Array, Array]:
    lower, upper = row > column, row < column
    if lower.any() and upper.any():
        places = np.maximum(row, column).astype(np.int64) * rows + np.minimum(row, column)
        if (twice := np.intersect1d(places[lower], places[upper])).size:
            i, j = (index + 1 for index in divmod(int(twice[0]), rows))
            raise InputError(
                f"it is {symmetry} but lists both ({i}, {j}) and ({j}, {i}), which would count twice; "
                "keep one triangle, or declare no symmetry"
            )
    off = lower | upper
    mirror = values[off]
    if symmetry == "skew-symmetric":
        if values[~off].any():
            raise InputError("it is skew-symmetric but has a nonzero on its diagonal")
        if values.dtype.kind == "u" or (
            values.dtype.kind == "i" and np.any(mirror == np.iinfo(np.int64).min)
        ):
            raise InputError("it is skew-symmetric, but its integers cannot be negated")
        mirror = -mirror
    elif symmetry == "hermitian":
        mirror = mirror.conj()
    return np.r_[row, column[off]], np.r_[column, row[off]], np.r_[values, mirror]
