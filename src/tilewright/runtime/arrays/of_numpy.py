"""NumPy's arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType, dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.core.signature import Shape
from tilewright.runtime.arrays.library import Library, Reader, View, swapped
from tilewright.runtime.device import Device


class NumpyArrays(Library):
    is_staged = True

    def view(self, array: Any, name: str) -> View:
        _require_unmasked(array, name)
        address = array.ctypes.data
        return View(
            dtype_of(array.dtype), array.shape, array.strides, address, address, "cpu", array.flags.writeable
        )

    def to_host(self, array: Any) -> Array:
        _require_unmasked(array, "it")
        return np.asarray(array)

    def allocator(self, like: Any, shape: Shape, dtype: DType, transposed: bool) -> Callable[[Any], Any]:
        empty, kind = np.empty, dtype.numpy
        if transposed:
            stored = swapped(shape)
            return lambda like: empty(stored, kind).mT
        return lambda like: empty(shape, kind)

    def reader(self, kind: type, device: Device, is_complex: bool) -> Reader | None:
        return Reader()


def _require_unmasked(array: Any, name: str) -> None:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise InputError(f"{name} is a masked array, whose mask would be ignored; pass array.filled(0)")
