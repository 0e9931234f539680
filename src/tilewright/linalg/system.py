"""From a user's A, b and M to what a solve runs: one device, one dtype, and our kernels if possible."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.linalg.preconditioner import Preconditioner
from tilewright.runtime.arrays import as_array, library_of
from tilewright.runtime.device import Device
from tilewright.runtime.registry import open_device
from tilewright.sparse.intake import DTYPES, is_sparse
from tilewright.sparse.operator import SparseOperator
from tilewright.sparse.tuning import tune


@dataclass(frozen=True, eq=False)
class System:
    """`matrix` and `preconditioner` are our operators, of that dtype and device, or anything with `@`."""

    matrix: Any
    preconditioner: Any
    size: int
    dtype: np.dtype[Any]
    device: Device
    is_kept: bool
    """Whether the caller has `matrix`, which was not made for this solve alone."""

    def vector(self, given: Any, name: str) -> Any:
        """As an array of a library that we know, of one axis and of the system's dtype."""
        array = as_array(given, name)
        library = library_of(array)
        assert library is not None
        view = library.view(array, name)
        if view.shape not in ((self.size,), (self.size, 1)):
            raise InputError(f"{name} has shape {view.shape}, and the matrix needs ({self.size},)")
        if _dtype_of(array, name).kind == "c" and self.dtype.kind != "c":
            raise InputError(f"{name} is complex, and the system is {self.dtype}; make b complex")
        # NumPy's `matrix` would keep its two axes.
        array = np.asarray(array) if isinstance(array, np.ndarray) else array
        array = array if len(view.shape) == 1 else array.reshape(self.size)
        return array if view.dtype == dtype_of(self.dtype) else library.cast(array, dtype_of(self.dtype))

    def reached_by(self, array: Any) -> Device:
        """The device, in the context of the array's queue."""
        library = library_of(array)
        streams = library.streams([array], self.device) if library and self._is_here(array) else ()
        return self.device.reaching(streams[0]) if streams else self.device

    def _is_here(self, array: Any) -> bool:
        return _place(array).partition(":")[0] == self.device.info.kind


def square_size(matrix: Any, name: str) -> int:
    shape = getattr(matrix, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != shape[1]:
        found = f"a {type(matrix).__name__}" if shape is None else f"of shape {tuple(shape)}"
        raise InputError(f"{name} must be a square matrix or operator, and is {found}")
    return int(shape[0])


def system_of(matrix: Any, b: Any, preconditioner: Any) -> System:
    """The dtype is the one that SciPy would compute in. A plain matrix goes where b is."""
    size, b = square_size(matrix, "A"), as_array(b, "b")
    dtypes = [_dtype_of(b, "b"), _dtype_of(matrix, "A")]
    if preconditioner is not None:
        if square_size(preconditioner, "M") != size:
            raise InputError(f"M has shape {tuple(preconditioner.shape)}, and A has {(size, size)}")
        dtypes.append(np.dtype(np.complex64 if _dtype_of(preconditioner, "M").kind == "c" else np.float32))
    dtype = np.result_type(*dtypes[:2])
    dtype = np.result_type(np.float64 if dtype.kind in "biu" else dtype, np.float32, *dtypes[2:])
    if dtype not in DTYPES:
        raise InputError(
            f"A and b would need {dtype}; convert them to float32, float64 or their complex types"
        )
    device = matrix._device if isinstance(matrix, SparseOperator) else open_device(_place(b))
    operators = _on(matrix, dtype, device), _on(preconditioner, dtype, device)
    return System(*operators, size, dtype, device, isinstance(matrix, SparseOperator))


def _on(operator: Any, dtype: np.dtype[Any], device: Device) -> Any:
    if operator is None:
        return None
    if isinstance(operator, Preconditioner):
        return operator._variant(dtype, device)
    if isinstance(operator, SparseOperator):
        wider = operator._widened(dtype_of(dtype)) if operator.device == device.info.name else None
        return wider if wider is not None and wider.dtype == dtype else operator
    if isinstance(operator, np.ndarray):
        return np.asarray(operator)
    if is_sparse(operator):
        return tune(operator, device.info.name, budget=0, dtype=dtype, threads=device.info.threads)
    return operator if hasattr(operator, "__matmul__") else aslinearoperator(operator)


def _place(array: Any) -> str:
    library = library_of(array)
    assert library is not None
    return library.view(array, "b").place


def _dtype_of(given: Any, name: str) -> np.dtype[Any]:
    own = getattr(given, "dtype", None)
    dtype = np.dtype(np.float32) if own is None else dtype_of(own).numpy
    if dtype is not None and dtype.name == "bfloat16":
        return np.dtype(np.float32)
    if dtype is None or dtype.kind not in "biufc":
        raise InputError(f"{name} must hold numbers, and holds {own}")
    return dtype
