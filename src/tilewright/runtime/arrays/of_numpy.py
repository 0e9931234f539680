"""NumPy's arrays."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.arrays.library import Library, Shape, alike
from tilewright.runtime.builtin import builtin
from tilewright.runtime.sources import PRELUDES

# As in builtin.h.
_WRITABLE, _C_CONTIGUOUS, _F_CONTIGUOUS = 0x1, 0x38, 0x58


@cache
def _survey_buffers() -> Callable[..., bool]:
    return builtin(PRELUDES / "survey.c", b"")


class NumpyArrays(Library):
    kind = np.ndarray

    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> int | None:
        if array.shape != shape or array.dtype != self.dtype:
            raise self.refuse(array, name, shape)
        flags = array.flags
        if written and not flags.writeable:
            raise InputError(f"{name} is read-only; pass an array that can be written")
        return array.ctypes.data if flags.c_contiguous and flags.aligned else None

    def survey(self, arrays: Sequence[Any], turned: bool, written: bool) -> Array | None:
        table = np.empty((len(arrays), 3), np.int64)
        flags = (_F_CONTIGUOUS if turned else _C_CONTIGUOUS) | written * _WRITABLE
        return table if alike(arrays, "dtype") and _survey_buffers()(table, flags, *arrays) else None

    def dense(self, array: Any) -> Any:
        return np.array(array, order="C")

    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        array = np.empty(shape, self.dtype)
        return array, array.ctypes.data

    def span(self, array: Any) -> tuple[int, Shape]:
        return array.ctypes.data, array.strides
