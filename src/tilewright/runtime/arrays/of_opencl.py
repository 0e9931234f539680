"""PyOpenCL's arrays, over buffers or shared virtual memory."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType, dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.core.signature import Shape
from tilewright.runtime import forks
from tilewright.runtime.arrays.library import Library, View, dense_strides
from tilewright.runtime.device import Device, Stream
from tilewright.runtime.sources import PRELUDES, read_source

# As in strided_copy.cl.
_MAX_AXES = 8
_CONTEXTS_KEPT = 8


class OpenclArrays(Library):
    def __init__(self) -> None:
        self._cl = sys.modules["pyopencl"]
        self._lock = forks.lock()

    def view(self, array: Any, name: str) -> View:
        forks.require_driver("OpenCL")
        buffer = self.buffer_of(array)
        address = self.start_of(array.base_data or buffer) + array.offset
        handle = None if array.offset and array.size else buffer
        writable = not buffer.flags & self._cl.mem_flags.READ_ONLY
        return View(dtype_of(array.dtype), array.shape, array.strides, address, handle, "opencl", writable)

    def outline(self, array: Any) -> tuple[Hashable, Any] | None:
        cl, memory = self._cl, array.base_data
        if memory is None or isinstance(memory, cl.SVMPointer) or array.offset:
            return None
        if memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) is not None:
            return None
        flags = memory.get_info(cl.mem_info.FLAGS)
        return (array.dtype, array.shape, array.strides, array.queue, flags), memory

    def buffer_of(self, array: Any) -> Any:
        """A buffer over shared virtual memory is that very memory. OpenCL has no empty buffers."""
        cl, memory = self._cl, array.base_data
        if memory is None:
            return cl.Buffer(array.context, cl.mem_flags.READ_WRITE, 1)
        return memory.as_buffer(array.context) if isinstance(memory, cl.SVMPointer) else memory

    def start_of(self, memory: Any) -> int:
        """Buffers have no addresses, so each allocation gets 2^64 made-up ones."""
        if isinstance(memory, self._cl.SVMPointer):
            return int(memory.svm_ptr)
        info = self._cl.mem_info
        whole = memory.get_info(info.ASSOCIATED_MEMOBJECT) or memory
        return (int(whole.int_ptr) << 64) + int(memory.get_info(info.OFFSET))

    def to_host(self, array: Any) -> Array:
        if not array.flags.forc:
            dense = self.allocator(array, array.shape, dtype_of(array.dtype), False)(array)
            self.assign(dense, array)
            array = dense
        copy: Array = array.get()
        return copy

    def allocator(self, like: Any, shape: Shape, dtype: DType, transposed: bool) -> Callable[[Any], Any]:
        """Over a buffer, which unlike shared virtual memory is sure to outlive the kernels that use it."""
        cl, strides = self._cl, [each * dtype.itemsize for each in dense_strides(shape, transposed)]

        def allocate(like: Any) -> Any:
            allocator = None if isinstance(like.base_data, cl.SVMPointer) else like.allocator
            return cl.array.Array(_queue_of(like), shape, dtype.numpy, strides=strides, allocator=allocator)

        return allocate

    def assign(self, target: Any, source: Any) -> None:
        if not target.size:
            return
        if target.ndim > _MAX_AXES:
            raise InputError(f"a PyOpenCL array of over {_MAX_AXES} axes must be contiguous, from offset 0")
        cl, queue, pending = self._cl, _queue_of(target), source.events + target.events
        if _queue_of(source) != queue:
            pending = [*pending, cl.enqueue_marker(source.queue)]
            source.queue.flush()

        def long8(numbers: Sequence[int], rest: int = 0) -> Array:
            return np.array([*numbers, *[rest] * (_MAX_AXES - len(numbers))], np.int64)

        arguments: list[Any] = []
        for each in target, source:
            arguments += self.buffer_of(each), np.int64(each.offset), long8(each.strides)
        arguments += long8(target.shape, 1), np.int64(target.dtype.itemsize)
        with self._lock:
            kernel = _strided_copy(queue.context)
            kernel.set_args(*arguments)
            event = cl.enqueue_nd_range_kernel(queue, kernel, (target.size,), None, wait_for=pending)
        target.add_event(event)
        source.add_event(event)

    def streams(self, arrays: Sequence[Any], device: Device) -> Sequence[Stream]:
        return [_queue_of(each) for each in arrays]

    def before(self, arrays: Sequence[Any], stream: Stream) -> None:
        # The queue itself orders its own events.
        if pending := [event for each in arrays for event in each.events if event.command_queue != stream]:
            self._cl.enqueue_barrier(stream, wait_for=pending)

    def after(self, arrays: Sequence[Any], written: Sequence[Any], stream: Stream) -> None:
        """`finish`, `get` and PyOpenCL's own kernels wait for an array's events, on whichever queue."""
        event = self._cl.enqueue_marker(stream)
        for each in arrays:
            # The new event comes after all the others. `add_event` would wait for old ones.
            each.events[:] = [event, *(old for old in each.events if isinstance(old, self._cl.NannyEvent))]


def _queue_of(array: Any) -> Any:
    if array.queue is None:
        raise InputError("a PyOpenCL array has no queue; pass array.with_queue(queue)")
    return array.queue


@lru_cache(_CONTEXTS_KEPT)
def _strided_copy(context: Any) -> Any:
    cl = sys.modules["pyopencl"]
    program = cl.Program(context, read_source(PRELUDES / "strided_copy.cl")).build(["-w"], cache_dir=False)
    return cl.Kernel(program, "strided_copy")
