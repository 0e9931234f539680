"""From a user's sparse matrix to a checked `Matrix`, leaving the original as it is."""

import sys
from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.arrays import GradientNeeded, require_untracked, to_host
from tilewright.runtime.host import require_memory
from tilewright.sparse.problem import MAX_SIZE, Matrix

DTYPES = np.float32, np.float64, np.complex64, np.complex128
# Vectors that verification holds, in bytes a row or column, and the copies of an entry.
_BYTES_A_ROW, _BYTES_A_COLUMN, _BYTES_AN_ENTRY = 56, 24, 36


def as_matrix(source: Any, dtype: Any = None) -> Matrix:
    """It shares the source's arrays where they already have the right form."""
    source = as_scipy(source)
    target = _working_dtype(source.dtype, dtype)
    check_shape(source.shape, source.nnz)
    rows, columns = source.shape
    require_memory(
        (_BYTES_A_ROW * rows + _BYTES_A_COLUMN * columns + _BYTES_AN_ENTRY * source.nnz)
        * (2 if target.kind == "c" else 1),
        f"a {rows:,} x {columns:,} matrix with {source.nnz:,} entries",
    )
    csr = canonical_csr(source, np.result_type(target, np.float64), keep=target)
    check_shape(csr.shape, csr.nnz)
    indptr, indices = (np.require(array, np.int32, ["C", "A", "E"]) for array in (csr.indptr, csr.indices))
    return Matrix(rows, columns, indptr, indices, _cast(csr.data, target))


def from_arrays(shape: tuple[int, int], indptr: Array, indices: Array, values: Array) -> Matrix:
    if indptr.dtype.kind != "i" or indices.dtype.kind != "i" or indptr[-1] != len(values):
        raise InputError("the matrix's index arrays do not match its values")
    return as_matrix(sp.csr_array((values, indices, indptr), shape=shape))


def transposed(matrix: Matrix) -> Matrix:
    arrays = matrix.values, matrix.indices, matrix.indptr
    return as_matrix(sp.csc_array(arrays, shape=(matrix.columns, matrix.rows)))


def check_shape(shape: tuple[int, ...], entries: int) -> None:
    if len(shape) != 2:
        raise InputError(f"a matrix has 2 dimensions, and this has shape {shape}; reshape it")
    for count, noun in ((shape[0], "rows"), (shape[1], "columns"), (entries, "entries")):
        if count > MAX_SIZE:
            raise InputError(f"the matrix has {count:,} {noun}, and the limit is {MAX_SIZE:,}")


def canonical_csr(source: Any, wide: np.dtype[Any], keep: np.dtype[Any]) -> Any:
    """CSR with sorted rows and duplicates summed in `wide`. Values that need no sum may stay `keep`."""
    if source.format not in ("csr", "csc", "bsr", "coo"):
        try:
            source = _diagonal_entries(source) if source.format == "dia" else source.tocoo()
        except (OverflowError, ValueError) as error:
            raise InputError(f"the matrix is not valid: {error}") from error
    # SciPy's conversions trust the indices, and write out of bounds on bad ones.
    if source.format == "coo":
        row, column = source.coords
        if not len(row) == len(column) == len(source.data):
            raise InputError("the matrix's row, column and value arrays differ in length")
        _check_range(row, source.shape[0], "row")
        _check_range(column, source.shape[1], "column")
        return sp.coo_array((_cast(source.data, wide), (row, column)), shape=source.shape).tocsr()
    data, indices, indptr = _checked_compressed(source)
    # A new object, because the source's own flags may be stale and SciPy's methods work in place.
    kind = getattr(sp, f"{source.format}_array")
    csr = kind(
        (data if data.dtype == keep else _cast(data, wide), indices, indptr), shape=source.shape
    ).tocsr()
    csr = sp.csr_array((csr.data, csr.indices, csr.indptr), shape=csr.shape)
    if not csr.has_canonical_format:
        csr = sp.csr_array((csr.data.astype(wide), csr.indices.copy(), csr.indptr.copy()), shape=csr.shape)
        csr.sum_duplicates()
    return csr


def _diagonal_entries(source: Any) -> Any:
    """All that a DIA matrix stores inside its shape, as COO. SciPy's own conversions drop the zeros."""
    if source.data.ndim != 2 or source.offsets.shape != source.data.shape[:1]:
        raise ValueError("it must have one offset for each row of its data")
    offsets, (rows, columns) = source.offsets.astype(np.int64), source.shape
    # data[d, j] is the entry in column j and row j - offsets[d].
    firsts, ends = np.maximum(offsets, 0), np.minimum(rows + offsets, min(columns, source.data.shape[1]))
    lengths = np.maximum(ends - firsts, 0)
    diagonal = np.repeat(np.arange(len(offsets), dtype=np.int32), lengths)
    column = np.arange(len(diagonal)) + np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
    return sp.coo_array((source.data[diagonal, column], (column - offsets[diagonal], column)), source.shape)


def check_integer_sums(source: Any, summed: Any) -> None:
    """Refuses a matrix whose duplicates wrapped round as they were added."""
    if summed.dtype.kind in "iu" and summed.nnz < source.nnz:
        double = np.dtype(np.float64)
        if np.any(np.abs(canonical_csr(source, double, double).data - summed.data) > 2.0**62):
            raise InputError("duplicate entries add up to more than a 64-bit integer holds")


def _checked_compressed(source: Any) -> tuple[Array, Array, Array]:
    height, width = source.blocksize if source.format == "bsr" else (1, 1)
    lines, places, noun = source.shape[0] // height, source.shape[1] // width, "column"
    if source.format == "csc":
        lines, places, noun = places, lines, "row"
    indptr = source.indptr
    if indptr.shape != (lines + 1,) or indptr[0] != 0 or np.any(indptr[1:] < indptr[:-1]):
        raise InputError(f"the matrix's indptr must be {lines + 1:,} numbers that start at 0 and never fall")
    count = int(indptr[-1])
    if count > min(len(source.indices), len(source.data)):
        raise InputError(f"the matrix's indptr ends at {count:,}, past the end of its indices or values")
    _check_range(source.indices[:count], places, noun)
    return source.data[:count], source.indices[:count], indptr


def _check_range(indices: Array, size: int, noun: str) -> None:
    if len(indices) and not 0 <= indices.min() <= indices.max() < size:
        bad = indices[(indices < 0) | ~(indices < size)][0]
        raise InputError(f"the matrix has the {noun} index {bad}, out of the range 0 to {size - 1}")


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return np.require(values, dtype, ["C", "A", "E"])
    except FloatingPointError:
        way_out = f"use {np.result_type(dtype, np.float64)}" if dtype.char in "fF" else "scale it"
        raise InputError(f"the matrix has a value too large for {dtype}; {way_out}") from None


def _working_dtype(own: np.dtype[Any], asked: Any) -> np.dtype[Any]:
    if own.kind not in "biufc":
        raise InputError(f"a matrix of {own} is unsupported; its values must be numbers")
    if asked is None and own.kind == "c":
        return np.dtype(np.complex64 if own.itemsize <= 8 else np.complex128)
    if asked is None:
        return np.dtype(np.float32 if own.kind == "f" and own.itemsize <= 4 else np.float64)
    try:
        dtype = np.dtype(str(asked).removeprefix("torch.") if "torch." in str(asked) else asked)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype not in DTYPES:
        raise InputError(f"dtype must be float32 or float64, or complex64 or complex128, not {asked!r}")
    if own.kind == "c" and dtype.kind != "c":
        raise InputError(
            f"the matrix is complex, and {dtype} would drop its imaginary parts; use a complex dtype"
        )
    return dtype


def is_sparse(source: Any) -> bool:
    torch, cupy_sparse = sys.modules.get("torch"), sys.modules.get("cupyx.scipy.sparse")
    if torch and isinstance(source, torch.Tensor):
        return bool(source.layout != torch.strided)
    return sp.issparse(source) or bool(cupy_sparse and cupy_sparse.issparse(source))


def on_host(array: Any) -> Array:
    """A dense array of NumPy, PyTorch or CuPy, or a list."""
    values = to_host(array, "it")
    # SciPy has no half precision.
    return values.astype(np.float32) if values.dtype.name in ("float16", "bfloat16") else values


def require_no_gradient(values: Any, name: str) -> None:
    """The operator keeps a copy of a matrix's values, so no gradient could reach them."""
    try:
        require_untracked(values, name)
    except GradientNeeded:
        raise InputError(
            f"{name} requires grad, and no gradient could reach it through a copy; pass {name}.detach(), "
            "call this under torch.no_grad(), or give the values with each call: op(x, values=w)"
        ) from None


def as_scipy(source: Any) -> Any:
    if sp.issparse(source):
        return source
    require_no_gradient(source, "A")
    try:
        if is_sparse(source):
            return (
                source.get() if hasattr(source, "get") else _from_torch(sys.modules["torch"], source.detach())
            )
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the matrix is not valid: {error}") from error
    raise InputError(
        f"expected a SciPy, PyTorch or CuPy sparse matrix, not {type(source).__name__}; "
        "read a file with tilewright.sparse.read, or convert a dense array with scipy.sparse.csr_array"
    )


def _from_torch(torch: Any, tensor: Any) -> Any:
    if tensor.dim() != 2 or tensor.dense_dim():
        raise ValueError(
            f"it has shape {tuple(tensor.shape)}, and must have 2 sparse dimensions and no other"
        )
    rows, columns = shape = tuple(tensor.shape)
    if tensor.layout == torch.sparse_coo:
        # Not coalesce(), which would add duplicates in the tensor's own precision.
        return sp.coo_array((on_host(tensor._values()), tuple(on_host(tensor._indices()))), shape=shape)
    values = on_host(tensor.values())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = values, on_host(tensor.col_indices()), on_host(tensor.crow_indices())
        return sp.csr_array(parts, shape=shape) if values.ndim == 1 else sp.bsr_array(parts, shape=shape)
    indices = on_host(tensor.row_indices()), on_host(tensor.ccol_indices())
    if values.ndim == 1:
        return sp.csc_array((values, *indices), shape=shape)
    transposed = sp.bsr_array((values.transpose(0, 2, 1), *indices), shape=(columns, rows))
    _checked_compressed(transposed)
    return transposed.T
