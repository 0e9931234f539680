"""The flat buffer under ragged arrays: our own, or a caller's with no copy."""

import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer
from tilewright.ragged.foreign import FLOATS, device_name, dtype_named
from tilewright.ragged.items import LINE_BYTES
from tilewright.runtime.arrays import (
    Library,
    OpenclArrays,
    TorchArrays,
    adopt,
    is_array,
    is_of,
    library_of,
    require_untracked,
)
from tilewright.runtime.device import Device
from tilewright.runtime.registry import backend, open_device, parse_name


@dataclass(frozen=True, eq=False)
class Memory:
    """`length` elements from place `origin` of the buffer, which starts on a cache line."""

    device: Device
    buffer: Buffer
    dtype: np.dtype[Any]
    length: int
    origin: int = 0
    library: Library | None = None
    """That of the buffer's owner, if that is a caller's array."""
    writable: bool = True
    pointer: int | None = None
    """Where a tensor was. PyTorch can move its storage, and frees the old."""

    @property
    def size(self) -> int:
        """The elements of the buffer that a kernel may read."""
        return self.buffer.nbytes // self.dtype.itemsize

    @property
    def address(self) -> tuple[int, int]:
        """The buffer's space, and its first byte there. OpenCL has a space for each allocation."""
        if self.device.info.kind != "opencl":
            return 0, self.buffer.handle
        import_module("pyopencl.array")
        return divmod(OpenclArrays(self.device.info, self.dtype).address(self.buffer.handle), 1 << 64)

    def meets(self, other: "Memory") -> bool:
        (space, first), (other_space, other_first) = self.address, other.address
        return space == other_space and -self.buffer.nbytes < first - other_first < other.buffer.nbytes

    @cached_property
    def exported(self) -> Any:
        if self.library:
            return self.buffer.owner
        match self.device.info.kind:
            case "cpu":
                return self.buffer.owner[: self.length]
            case "opencl":
                arrays = import_module("pyopencl.array")
                return arrays.Array(self.device.stream, self.length, self.dtype, data=self.buffer.handle)
        return CudaBuffer(self.device, self.buffer, self.dtype, self.length)

    def require_unmoved(self) -> None:
        if self.pointer is not None and self.buffer.owner.data_ptr() != self.pointer:
            raise InputError(
                "the tensor under a ragged array has moved, as `share_memory_` and `resize_` make it; "
                "make the ragged array and its plans again"
            )

    def read(self, first: int, end: int) -> Array:
        self.require_unmoved()
        flat = np.empty(end - first, self.dtype)
        self.device.synchronize()
        self.device.read(self.buffer, _as_bytes(flat), (self.origin + first) * self.dtype.itemsize)
        return flat

    def write(self, first: int, flat: Array) -> None:
        self.require_unmoved()
        self.device.synchronize()
        self.device.write(self.buffer, _as_bytes(flat), (self.origin + first) * self.dtype.itemsize)
        self.mark_changed()

    def mark_changed(self) -> None:
        """Autograd may have saved it."""
        if isinstance(self.library, TorchArrays):
            self.library.mark_changed(self.buffer.owner)


@dataclass(frozen=True, eq=False)
class CudaBuffer:
    """Our own memory on a GPU, which `torch.as_tensor` and `cupy.asarray` take with no copy."""

    _device: Device
    _buffer: Buffer
    dtype: np.dtype[Any]
    size: int

    def __repr__(self) -> str:
        return f"<{self.size:,} {self.dtype} on {self._device.info.name}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The protocol has no name for a bfloat16.
        code = "<i2" if self.dtype == FLOATS["bf16"] else self.dtype.str
        return {"shape": (self.size,), "typestr": code, "data": (self._buffer.handle, False), "version": 2}


def _as_bytes(flat: Array) -> Array:
    """PyOpenCL needs the buffer protocol, which has no bfloat16."""
    return flat.view(np.uint8)


@lru_cache(16)
def _on_queue(queue: Any) -> Device:
    device: Device = backend("opencl").OpenclDevice.on_queue(queue)
    return device


def is_named(name: Any, device: Device) -> bool:
    """A kind with no number stands for any device of that kind."""
    kind, index = parse_name(name)
    return kind == device.info.kind and (":" not in str(name) or f"{kind}:{index}" == device.info.name)


def chosen_device(name: Any, queue: Any) -> Device:
    if queue is None:
        return open_device(name)
    if not is_of(queue, "pyopencl", "CommandQueue"):
        raise InputError(f"queue must be a pyopencl.CommandQueue, and is a {type(queue).__name__}")
    device = _on_queue(queue)
    if name is not None and not is_named(name, device):
        raise InputError(f"the queue is on {device.info.name}, and the device is {name}; leave one out")
    return device


def uploaded(device: Device, flat: Array, length: int) -> Memory:
    """`flat` starts on a cache line, and may go on past `length`."""
    buffer = device.upload(flat if device.info.kind == "cpu" else _as_bytes(flat))
    return Memory(device, buffer, flat.dtype, length)


def borrowed(array: Any, queue: Any) -> tuple[Memory, int, tuple[int, ...], tuple[int, ...]]:
    """All from an array's lowest element to its highest; and its start, shape and strides in that."""
    if isinstance(array, CudaBuffer):
        return Memory(array._device, array._buffer, array.dtype, array.size), 0, (array.size,), (1,)
    if (
        isinstance(array, list | tuple)
        or hasattr(array, "to_host")
        or is_of(array, "pyopencl", "MemoryObject")
    ):
        raise InputError(
            f"a {type(array).__name__} is no buffer; pass an array of NumPy, PyTorch, CuPy or PyOpenCL, "
            "or a ragged array's `buffer`"
        )
    if not is_array(array):
        array = adopt(array, "the buffer", written=True)[0]
    dtype, on_opencl = dtype_named(array.dtype), is_of(array, "pyopencl.array", "Array")
    device = _opencl_device(array, queue) if on_opencl else chosen_device(device_name(array), queue)
    library = library_of(array, device.info, dtype)
    assert library is not None
    if is_of(array, "torch", "Tensor"):
        require_untracked(array, "buffer", "ragged array")
        if array.is_neg():
            raise InputError("the buffer is a negated view; pass buffer.resolve_neg()")
        library.locate(array, "the buffer", array.shape)
        # This keeps the storage if the caller gives the tensor another, as `module.to` does.
        array = array.detach()
    address, strides = (array.offset, array.strides) if on_opencl else library.span(array)
    shape = tuple(array.shape)
    if any(size % dtype.itemsize for size in (address, *strides)):
        raise InputError(f"the buffer is not aligned to its elements of {dtype.itemsize} bytes; copy it")
    steps = tuple(stride // dtype.itemsize for stride in strides)
    reaches = [step * (size - 1) for step, size in zip(steps, shape, strict=True)] if all(shape) else []
    start = -sum(min(reach, 0) for reach in reaches)
    length = sum(map(abs, reaches)) + all(shape)
    lowest = address - start * dtype.itemsize
    if on_opencl:
        handle, lead = array.base_data or device.allocate(0).handle, lowest
    else:
        handle, lead = lowest - lowest % LINE_BYTES, lowest % LINE_BYTES
    buffer = Buffer(handle, lead + length * dtype.itemsize, array)
    pointer = array.data_ptr() if isinstance(library, TorchArrays) else None
    memory = Memory(
        device, buffer, dtype, length, lead // dtype.itemsize, library, _is_writable(array), pointer
    )
    return memory, start, shape, steps


def _opencl_device(array: Any, queue: Any) -> Device:
    if queue is None and array.queue is None:
        raise InputError("the buffer has no queue; pass queue=")
    device = chosen_device(None, array.queue if queue is None else queue)
    if device.stream.context != array.context:
        raise InputError("the buffer and the queue are of different OpenCL contexts")
    if is_of(array.base_data, "pyopencl", "SVMPointer"):
        raise InputError("the buffer is shared virtual memory; use an array over a pyopencl.Buffer")
    array.finish()
    return device


def _is_writable(array: Any) -> bool:
    if is_of(array, "pyopencl.array", "Array") and array.base_data:
        return not array.base_data.flags & sys.modules["pyopencl"].mem_flags.READ_ONLY
    return not isinstance(array, np.ndarray) or array.flags.writeable
