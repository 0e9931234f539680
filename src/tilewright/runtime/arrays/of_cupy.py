"""CuPy's arrays."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.arrays.library import Library, Shape, alike, if_contiguous
from tilewright.runtime.device import DeviceInfo, Stream


class CupyArrays(Library):
    def __init__(self, device: DeviceInfo, dtype: np.dtype[Any]) -> None:
        super().__init__(device, dtype)
        self.cupy = sys.modules["cupy"]
        self.kind, self.current_index = self.cupy.ndarray, self.cupy.cuda.runtime.getDevice
        self.on_cuda = device.kind == "cuda"

    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> int | None:
        memory = array.data
        if not self.on_cuda or memory.device_id != self.index:
            raise self.elsewhere(name, f"cuda:{memory.device_id}")
        if array.shape != shape or array.dtype != self.dtype:
            raise self.refuse(array, name, shape)
        return memory.ptr if array.flags.c_contiguous and not memory.ptr % array.itemsize else None

    def facts(self, arrays: Sequence[Any]) -> object:
        each = [(array.shape, array.strides, array.dtype, array.data.device_id) for array in arrays]
        return each, self.stream(None, None)

    def handles(self, arrays: Sequence[Any], outputs: Sequence[int]) -> Sequence[Any]:
        return [array.data.ptr for array in arrays]

    def survey(self, arrays: Sequence[Any], turned: bool, written: bool) -> Array | None:
        if not alike(arrays, "dtype", "data.device_id", "ndim"):
            return None
        return if_contiguous(
            [(each.data.ptr, *each.shape, *each.strides) for each in arrays], turned, self.dtype.itemsize
        )

    def dense(self, array: Any) -> Any:
        with array.device:
            return array.copy()

    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        if self.current_index() != self.index:
            with like.device:
                return self.empty(like, shape)
        array = self.kind(shape, self.dtype)
        return array, array.data.ptr

    def span(self, array: Any) -> tuple[int, Shape]:
        return array.data.ptr, array.strides

    def stream(self, source: Any, target: Any) -> Stream:
        return self.cupy.cuda.get_current_stream(self.index).ptr

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source
