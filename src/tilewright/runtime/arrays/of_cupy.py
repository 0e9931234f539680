"""CuPy's arrays."""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from tilewright.core.dtypes import DType, dtype_of
from tilewright.core.program import Array
from tilewright.core.signature import Shape
from tilewright.runtime.arrays.library import Library, Reader, View, swapped
from tilewright.runtime.device import Device, Stream


class CupyArrays(Library):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def view(self, array: Any, name: str) -> View:
        memory = array.data
        place = f"cuda:{memory.device_id}"
        return View(dtype_of(array.dtype), array.shape, array.strides, memory.ptr, memory.ptr, place)

    def to_host(self, array: Any) -> Array:
        copy: Array = array.get(order="A")
        return copy

    def allocator(self, like: Any, shape: Shape, dtype: DType, transposed: bool) -> Callable[[Any], Any]:
        ndarray, current, index = self._cupy.ndarray, self._cupy.cuda.runtime.getDevice, like.data.device_id
        stored, kind = swapped(shape) if transposed else shape, dtype.numpy
        if not transposed and self._cupy.cuda.runtime.getDeviceCount() == 1:
            return lambda like: ndarray(stored, kind)

        def allocate(like: Any) -> Any:
            if current() == index:
                array = ndarray(stored, kind)
            else:
                with like.device:
                    array = ndarray(stored, kind)
            return array.swapaxes(-2, -1) if transposed else array

        return allocate

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source

    def cast(self, array: Any, dtype: DType) -> Any:
        with array.device:
            return array.astype(dtype.numpy)

    def streams(self, arrays: Sequence[Any], device: Device) -> Sequence[Stream]:
        return [self._cupy.cuda.get_current_stream(device.index).ptr]

    def reader(self, kind: type, device: Device, is_complex: bool) -> Reader | None:
        current_stream, index = self._cupy.cuda.get_current_stream, device.index
        probe = attrgetter("data.ptr", "dtype", "data.device_id", "shape", "strides")
        return Reader(probe, lambda: current_stream(index).ptr)
