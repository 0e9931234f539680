"""New values for a matrix's entries, in the order that the user knows them by."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.arrays import library_of
from tilewright.runtime.device import Device
from tilewright.sparse.intake import as_matrix, is_sparse, on_host, require_no_gradient
from tilewright.sparse.problem import Matrix

_CSR: Any = sp.csr_array, sp.csr_matrix


@dataclass(frozen=True)
class Order:
    """How the tuned matrix listed its entries: sorted by rows, as the operator does, or by columns."""

    format: str = "csr"
    structure: tuple[Array, ...] = field(default=(), compare=False)
    """For CSC, the indices and indptr."""


def order_of(source: Any, matrix: Matrix) -> Order | None:
    """None unless the source's `data` is sure to stay in its present order.

    Many of SciPy's and CuPy's methods sort a matrix in place and add up its duplicates, even those that only
    seem to read it. So the order is certain only where that would change nothing.
    """
    if source.format not in ("csr", "csc", "coo") or len(source.data) != matrix.nnz:
        return None
    if source.format == "csc":
        # A new object, because the source's own flag may be stale.
        fresh = sp.csc_array((source.data, source.indices, source.indptr), shape=source.shape)
        return Order("csc", (fresh.indices.copy(), fresh.indptr.copy())) if fresh.has_sorted_indices else None
    if source.format == "coo":
        rows, columns = source.coords
        by_rows = bool(np.all(rows[:-1] <= rows[1:]))
        return Order() if by_rows and np.array_equal(columns, matrix.indices) else None
    same = np.array_equal(source.indices, matrix.indices) and np.array_equal(source.indptr, matrix.indptr)
    return Order() if same else None


def ready_values(matrix: Matrix, order: Order | None, data: Any, device: Device) -> tuple[Any, Order] | None:
    """The new values and their order, if the device can take them with no check or conversion on the host."""
    if isinstance(data, _CSR):
        if data.shape != (matrix.rows, matrix.columns):
            return None
        is_alike = np.array_equal(data.indptr, matrix.indptr) and np.array_equal(data.indices, matrix.indices)
        return ready_values(matrix, Order(), data.data, device) if is_alike else None
    if order is None or is_sparse(data) or np.ma.isMaskedArray(data) or not (library := library_of(data)):
        return None
    require_no_gradient(data, "data")
    view = library.view(data, "data")
    is_there = library.is_staged or (device.has_addresses and view.place == device.info.name)
    return (data, order) if is_there and view[:2] == (dtype_of(matrix.dtype), (matrix.nnz,)) else None


def with_values(matrix: Matrix, order: Order | None, data: Any) -> Matrix:
    """The result shares no values with `data`."""
    require_no_gradient(data, "data")
    changed = as_matrix(data if is_sparse(data) else _as_listed(matrix, order, data), matrix.dtype)
    if not changed.same_structure(matrix):
        raise InputError(
            f"the new matrix ({changed}) has its entries in other places than the operator's ({matrix}); "
            "keep entries that became zero as explicit zeros, or tune it afresh"
        )
    return replace(matrix, values=changed.values.copy())


def _as_listed(matrix: Matrix, order: Order | None, data: Any) -> Any:
    if order is None:
        raise InputError(
            "this operator cannot tell in which order an array would list its entries; pass the sparse "
            "matrix itself to update_values, or tune a CSR or CSC matrix after calling its sum_duplicates()"
        )
    try:
        values = on_host(data)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the new values are not an array: {error}") from error
    if values.dtype.kind not in "biufc" or isinstance(data, np.ma.MaskedArray):
        raise InputError(f"the new values must be plain numbers, not {type(data).__name__} of {values.dtype}")
    if values.shape != (matrix.nnz,):
        raise InputError(
            f"the new values have shape {values.shape}, and the tuned matrix's data had {(matrix.nnz,)}"
        )
    # SciPy has no half precision, and takes only its machine's byte order.
    values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
    structure = order.structure or (matrix.indices, matrix.indptr)
    return getattr(sp, f"{order.format}_array")((values, *structure), shape=(matrix.rows, matrix.columns))
