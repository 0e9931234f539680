"""Intel MKL's SpMV and SpMM at their best: on plain CSR, and in whatever form its inspector chooses."""

import ctypes
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_double, c_float, c_int, c_void_p
from functools import cache, partial
from importlib import metadata
from typing import Any

from tilewright.core.errors import DeviceError
from tilewright.core.program import Array
from tilewright.sparse.problem import Matrix

# From mkl_spblas.h.
_BASE_ZERO, _NON_TRANSPOSE = 0, 10
_GENERAL, _FILL_FULL, _NON_UNIT = 20, 42, 50
_ROW_MAJOR = 101
_EXPECTED_CALLS = 1_000_000


class _Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diag", c_int))


class _Complex8(ctypes.Structure):
    _fields_ = (("real", c_float), ("imag", c_float))


class _Complex16(ctypes.Structure):
    _fields_ = (("real", c_double), ("imag", c_double))


_TYPES: dict[str, tuple[str, Callable[[float], Any]]] = {
    "f": ("s", c_float),
    "d": ("d", c_double),
    "F": ("c", _Complex8),
    "D": ("z", _Complex16),
}


@cache
def library() -> ctypes.CDLL | None:
    try:
        files = metadata.files("mkl") or []
    except metadata.PackageNotFoundError:
        return None
    paths = [file.locate() for file in files if re.fullmatch(r"(lib)?mkl_rt\.(so[.\d]*|\d+\.dll)", file.name)]
    return ctypes.CDLL(str(paths[0])) if paths else None


def _function(name: str) -> Any:
    return getattr(library(), name)


def _call(name: str, *arguments: Any) -> None:
    if status := _function(f"mkl_sparse_{name}")(*arguments):
        raise DeviceError(f"mkl_sparse_{name} returned status {status}")


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Make products and call them under one count: the inspector divides the work by it."""
    dynamic, before = _function("MKL_Get_Dynamic")(), _function("MKL_Set_Num_Threads_Local")(count)
    # Otherwise MKL takes the count as a limit, and may use fewer threads than we do.
    _function("MKL_Set_Dynamic")(0)
    try:
        yield
    finally:
        _function("MKL_Set_Dynamic")(dynamic)
        _function("MKL_Set_Num_Threads_Local")(before)


def version() -> str:
    return metadata.version("mkl")


def products(matrix: Matrix, x: Array, y: Array) -> Iterator[tuple[str, Callable[[], int]]]:
    """Each way that MKL has to compute y = A x, by name. x and y are of the matrix's dtype, by rows."""
    yield "CSR", _product(matrix, x, y, optimised=False)
    yield "optimised", _product(matrix, x, y, optimised=True)


def _product(matrix: Matrix, x: Array, y: Array, optimised: bool) -> Callable[[], int]:
    letter, scalar = _TYPES[matrix.dtype.char]
    # MKL borrows the arrays, and these pointers keep them alive.
    arrays = matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.values, x, y
    *csr, source, target = (array.ctypes.data_as(c_void_p) for array in arrays)
    handle, general = c_void_p(), _Description(_GENERAL, _FILL_FULL, _NON_UNIT)
    _call(f"{letter}_create_csr", byref(handle), _BASE_ZERO, matrix.rows, matrix.columns, *csr)
    # Converted once and bound in C, so that no Python code of ours counts in MKL's time.
    routine, hint = "mv", list[int]()
    ends: list[Any] = [source, scalar(0), target]
    if x.ndim == 2:
        routine, hint, k = "mm", [_ROW_MAJOR, x.shape[1]], c_int(x.shape[1])
        ends = [c_int(_ROW_MAJOR), source, k, k, scalar(0), target, k]
    job = c_int(_NON_TRANSPOSE), scalar(1), handle, general, *ends
    product = partial(_function(f"mkl_sparse_{letter}_{routine}"), *job)
    weakref.finalize(product, _destroy, handle, csr).atexit = False
    if optimised:
        _call(f"set_{routine}_hint", handle, _NON_TRANSPOSE, general, *hint, _EXPECTED_CALLS)
        _call("optimize", handle)
    # Later calls leave their status unread.
    _call(f"{letter}_{routine}", *job)
    return product


def _destroy(handle: c_void_p, borrowed: object) -> None:
    """Takes what the handle points into, so that it outlives the handle."""
    _call("destroy", handle)
