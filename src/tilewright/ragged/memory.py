"""The flat buffer under ragged arrays: our own, or a caller's with no copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib import import_module
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer
from tilewright.ragged.foreign import FLOATS, device_name, dtype_named
from tilewright.ragged.items import LINE_BYTES
from tilewright.runtime import host
from tilewright.runtime.arrays import Library, View, adopt, is_array, is_of, library_of, require_untracked
from tilewright.runtime.arrays.of_opencl import OpenclArrays
from tilewright.runtime.device import Device, Stream
from tilewright.runtime.registry import backend, open_device, parse_name


class _Memories(Library):
    """Lets a plan take its buffers as an operator takes any array."""

    def view(self, array: "Memory", name: str) -> View:
        array.require_unmoved()
        if array.tensor is not None and array.library:
            array.library.view(array.buffer.owner, name)
        layout = (array.size,), (array.dtype.itemsize,)
        return View(
            dtype_of(array.dtype), *layout, 0, array.buffer.handle, array.device.info.name, array.writable
        )

    def to_host(self, array: "Memory") -> Array:
        return array.read(-array.origin, array.size - array.origin)

    def extent(self, array: "Memory") -> tuple[int, int]:
        space, start = array.address
        first = (space << 64) + start + array.origin * array.dtype.itemsize
        return first, first + array.length * array.dtype.itemsize

    def owner_of(self, array: "Memory") -> tuple[Library, Any] | None:
        if array.device.info.kind == "opencl" or (
            array.library is None and not array.device.reads_host_memory
        ):
            return self, array
        return array.library.owner_of(array.buffer.owner) if array.library else None

    def streams(self, arrays: Sequence["Memory"], device: Device) -> Sequence[Stream]:
        return [each.current_stream() for each in dict.fromkeys(memory.device for memory in arrays)]

    def needs_ordering(self, arrays: Sequence["Memory"], device: Device) -> bool:
        """On CUDA, the caller's current stream may change."""
        return device.has_addresses or any(
            not each.is_private or each.device.stream != device.stream for each in arrays
        )

    def before(self, arrays: Sequence["Memory"], stream: Stream) -> None:
        if shared := _in_pyopencl(arrays):
            _library_of(shared[0]).before(shared, stream)

    def after(self, arrays: Sequence["Memory"], written: Sequence["Memory"], stream: Stream) -> None:
        if shared := _in_pyopencl(arrays):
            _library_of(shared[0]).after(shared, (), stream)


def _in_pyopencl(memories: Sequence["Memory"]) -> list[Any]:
    """The arrays over them that the caller has."""
    return [each.exported for each in memories if not (each.is_private or each.device.has_addresses)]


def _library_of(array: Any) -> Any:
    return library_of(array)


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
    tensor: Any = None
    """The caller's own, where the buffer's owner is a detached view of it."""
    plans: WeakSet[Any] = field(default_factory=WeakSet)
    """Those over it, which must learn when it stops being private."""
    _tilewright_library: ClassVar[Library] = _Memories()

    @property
    def size(self) -> int:
        """The elements of the buffer that a kernel may read."""
        return self.buffer.nbytes // self.dtype.itemsize

    @property
    def address(self) -> tuple[int, int]:
        """The buffer's space, and its first byte there. OpenCL has a space for each allocation."""
        if self.device.has_addresses:
            return 0, self.buffer.handle
        import_module("pyopencl.array")
        owner = self.buffer.owner.base_data if self.library else None
        return divmod(OpenclArrays().start_of(owner or self.buffer.handle), 1 << 64)

    @property
    def is_private(self) -> bool:
        """Whether no array of the caller's can reach it."""
        return self.library is None and "exported" not in self.__dict__

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the caller's array, if a copy of that lies alike, so that the two stay linked."""
        owner = self.buffer.owner
        if self.tensor is not None:
            return _unpickle, (self.tensor if self.tensor.data_ptr() == self.pointer else owner, None)
        if (
            self.library
            and self.device.has_addresses
            and (owner.flags.c_contiguous or owner.flags.f_contiguous)
        ):
            return _unpickle, (owner, None)
        if self.device.reads_host_memory and not self.library and not self.is_private:
            return _unpickle, (self.exported, None)
        return self._by_value()

    def _by_value(self) -> tuple[Any, ...]:
        return _unpickle, (self.read(0, self.length), self.device.info.name)

    def is_same(self, other: "Memory") -> bool:
        facts = [(each.address, each.origin, each.length, each.dtype) for each in (self, other)]
        return facts[0] == facts[1]

    def meets(self, other: "Memory") -> bool:
        (space, first), (other_space, other_first) = self.address, other.address
        return space == other_space and -self.buffer.nbytes < first - other_first < other.buffer.nbytes

    @cached_property
    def exported(self) -> Any:
        if self.library:
            return self.buffer.owner
        for plan in list(self.plans):
            plan._forget_calls()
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
        if self.tensor is not None and self.library:
            self.library.after((), [self.buffer.owner], None)


# PyTorch would move a tensor that is sent to another process into shared memory, from under its plans.
ForkingPickler.register(
    Memory, lambda memory: memory.__reduce__() if memory.tensor is None else memory._by_value()
)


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
    return kind == device.info.kind and index in (None, device.index)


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


def copied_to(device: Device, values: Array) -> Memory:
    """The spare line lets a kernel's last vector pass the last item."""
    flat = host.aligned_bytes(values.nbytes + LINE_BYTES, np.zeros).view(values.dtype)
    flat[: len(values)] = values
    return uploaded(device, flat, len(values))


def _unpickle(array: Any, device: str | None) -> Memory:
    """Users' pickles name this function, so it must keep its name, its module and its parameters."""
    return borrowed(array, None)[0] if device is None else copied_to(open_device(device), array)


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
        array = adopt(array, "the buffer", written=True)
    dtype, on_opencl = dtype_named(array.dtype), is_of(array, "pyopencl.array", "Array")
    device = _opencl_device(array, queue) if on_opencl else chosen_device(device_name(array), queue)
    library, tensor = _library_of(array), None
    require_untracked(array, "buffer", "ragged array")
    view = library.view(array, "the buffer")
    if is_of(array, "torch", "Tensor"):
        if array.is_neg():
            raise InputError("the buffer is a negated view; pass buffer.resolve_neg()")
        # This keeps the storage if the caller gives the tensor another, as `module.to` does.
        tensor, array = array, array.detach()
    address, shape, strides = array.offset if on_opencl else view.address, view.shape, view.strides
    if any(size % dtype.itemsize for size in (address, *strides)):
        raise InputError(f"the buffer is not aligned to its elements of {dtype.itemsize} bytes; copy it")
    steps = tuple(stride // dtype.itemsize for stride in strides)
    reaches = [step * (size - 1) for step, size in zip(steps, shape, strict=True)] if all(shape) else []
    start = -sum(min(reach, 0) for reach in reaches)
    length = sum(map(abs, reaches)) + all(shape)
    lowest = address - start * dtype.itemsize
    if on_opencl:
        handle, lead = library.buffer_of(array), lowest
    else:
        handle, lead = lowest - lowest % LINE_BYTES, lowest % LINE_BYTES
    buffer = Buffer(handle, lead + length * dtype.itemsize, array)
    pointer = None if tensor is None else view.address
    memory = Memory(
        device, buffer, dtype, length, lead // dtype.itemsize, library, view.writable, pointer, tensor
    )
    return memory, start, shape, steps


def _opencl_device(array: Any, queue: Any) -> Device:
    if queue is None and array.queue is None:
        raise InputError("the buffer has no queue; pass queue=")
    device = chosen_device(None, array.queue if queue is None else queue)
    if device.stream.context != array.context:
        raise InputError("the buffer and the queue are of different OpenCL contexts")
    array.finish()
    return device
