"""PyOpenCL's arrays."""

import sys
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.runtime import forks
from tilewright.runtime.arrays.library import Library, Shape
from tilewright.runtime.device import DeviceInfo, Stream


class OpenclArrays(Library):
    def __init__(self, device: DeviceInfo, dtype: np.dtype[Any]) -> None:
        super().__init__(device, dtype)
        self.cl = sys.modules["pyopencl"]
        self.kind = self.cl.array.Array

    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> Any:
        forks.require_driver("OpenCL")
        if self.device.kind != "opencl":
            raise self.elsewhere(name, "an OpenCL device")
        if array.shape != shape or array.dtype != self.dtype:
            raise self.refuse(array, name, shape)
        if array.queue is None or not array.flags.c_contiguous:
            raise InputError(
                f"{name} must be a contiguous PyOpenCL array that has a queue, in the {self.owner}'s layout"
            )
        if not array.size:
            return self.cl.Buffer(array.context, self.cl.mem_flags.READ_WRITE, 1)
        return None if array.offset else array.base_data

    def dense(self, array: Any) -> Any:
        return array.copy()

    def empty(self, like: Any, shape: Shape) -> tuple[Any, Any]:
        array = self.kind(like.queue, shape, self.dtype, allocator=like.allocator)
        return array, self.locate(array, "out", shape)

    def span(self, array: Any) -> tuple[int, Shape]:
        # Buffers have no addresses, so `overlap` has settled which buffer; this is the place within it.
        inside = array.base_data.get_info(self.cl.mem_info.OFFSET) if array.size else 0
        return 64 + inside + array.offset, array.strides

    def _root(self, buffer: Any) -> int:
        return int((buffer.get_info(self.cl.mem_info.ASSOCIATED_MEMOBJECT) or buffer).int_ptr)

    def address(self, handle: Any) -> int:
        return (self._root(handle) << 64) + int(handle.get_info(self.cl.mem_info.OFFSET))

    def overlap(self, a: Any, b: Any) -> bool:
        same_memory = a.size and b.size and self._root(a.base_data) == self._root(b.base_data)
        return bool(same_memory) and super().overlap(a, b)

    def stream(self, source: Any, target: Any) -> Stream:
        queue = source.queue
        if (
            target.queue != queue
            or queue.properties & self.cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        ):
            raise InputError("PyOpenCL arguments must share one in-order queue")
        if pending := source.events + target.events:
            self.cl.enqueue_barrier(queue, wait_for=pending)
        return queue

    def assign(self, target: Any, source: Any) -> None:
        """Both are contiguous. PyOpenCL's own assignment takes neither matrices nor 16-bit floats."""
        if target.size:
            where = {"byte_count": target.nbytes, "src_offset": source.offset, "dst_offset": target.offset}
            queue = self.stream(source, target)
            target.add_event(self.cl.enqueue_copy(queue, target.base_data, source.base_data, **where))
