"""New values for a matrix's entries, in the order that the user knows them by."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from tilewright.errors import InputError
from tilewright.runtime.kernel import Array
from tilewright.sparse.intake import as_matrix, is_sparse, on_host
from tilewright.sparse.matrix import Matrix


@dataclass(frozen=True)
class Order:
    """How the tuned matrix listed its entries. With no format, as the operator does: in sorted CSR."""

    format: str = ""
    structure: tuple[Array, ...] = field(default=(), compare=False)
    source: Callable[[], Any] = field(default=lambda: None, compare=False)
    """The user's matrix while it lives. SciPy sorts a matrix in place at the slightest cause."""

    @property
    def holds(self) -> bool:
        return (source := self.source()) is None or _equal(_structure(source), self.structure)


def _structure(source: Any) -> tuple[Array, ...]:
    return tuple(source.coords) if source.format == "coo" else (source.indices, source.indptr)


def _equal(a: tuple[Array, ...], b: tuple[Array, ...]) -> bool:
    return all(map(np.array_equal, a, b))


def order_of(source: Any, matrix: Matrix, converted: bool) -> Order | None:
    """None where `data` is not one list of the entries, or where a change to that list could not be seen."""
    if source.format not in ("csr", "csc", "coo"):
        return None
    if source.format == "csr" and _equal(_structure(source), (matrix.indices, matrix.indptr)):
        return Order()
    if converted:
        return None
    return Order(source.format, tuple(each.copy() for each in _structure(source)), weakref.ref(source))


def with_values(matrix: Matrix, order: Order | None, data: Any) -> Matrix:
    """The result shares no values with `data`."""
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
            "this operator cannot tell in which order an array would list its entries; "
            "pass the sparse matrix itself to update_values"
        )
    if not order.holds:
        raise InputError(
            "the tuned matrix has since had its entries reordered, so an array could be in either order; "
            "pass the sparse matrix itself to update_values"
        )
    structure = order.structure or (matrix.indices, matrix.indptr)
    try:
        values = on_host(data)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the new values are not an array: {error}") from error
    if values.dtype.kind not in "biufc" or isinstance(data, np.ma.MaskedArray):
        raise InputError(f"the new values must be plain numbers, not {type(data).__name__} of {values.dtype}")
    if values.shape != structure[0].shape:
        raise InputError(
            f"the new values have shape {values.shape}, and the tuned matrix's data had {structure[0].shape}"
        )
    # SciPy has no half precision, and takes only its machine's byte order.
    values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
    parts = (values, structure) if order.format == "coo" else (values, *structure)
    return getattr(sp, f"{order.format or 'csr'}_array")(parts, shape=(matrix.rows, matrix.columns))
