"""TVM's devices and arrays, for programs that have no array library on the GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from tilewright.core.dtypes import DTYPES, DType
from tilewright.core.errors import DeviceMissingError, InputError
from tilewright.core.program import Array
from tilewright.core.signature import Shape
from tilewright.runtime import device as runtime
from tilewright.runtime.arrays.library import Library, Reader, View, dense_strides
from tilewright.runtime.registry import open_device
from tilewright.te.status import wait_for_checks
from tilewright.te.tensor.expr import dtype_name

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4}


@dataclass(frozen=True)
class Device:
    """A device by name. It need not exist until an array is put on it."""

    kind: str
    device_id: int = 0

    def open(self) -> runtime.Device:
        if self.kind not in DEVICE_TYPES:
            raise DeviceMissingError(f"{self.kind} is not supported by Tilewright; use cpu, cuda or opencl")
        return open_device(str(self))

    @property
    def device_type(self) -> int:
        return DEVICE_TYPES[self.kind]

    @property
    def exist(self) -> bool:
        try:
            self.open()
        except DeviceMissingError:
            return False
        return True

    @property
    def device_name(self) -> str:
        return self.open().info.model

    @property
    def max_threads_per_block(self) -> int:
        return self.open().info.block_threads

    @property
    def max_shared_memory_per_block(self) -> int:
        return self.open().info.shared_bytes

    @property
    def multi_processor_count(self) -> int:
        return self.open().info.units

    @property
    def warp_size(self) -> int:
        return 32 if self.kind == "cuda" else 1

    def sync(self) -> None:
        self.open().synchronize()
        wait_for_checks(self.open())

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.device_id}"

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


class _NDArrays(Library):
    def view(self, array: Any, name: str) -> View:
        view: View = array._view
        return view

    def to_host(self, array: Any) -> Array:
        copy: Array = array.numpy()
        return copy

    def allocator(self, like: Any, shape: Shape, dtype: DType, transposed: bool) -> Callable[[Any], Any]:
        if transposed:
            return super().allocator(like, shape, dtype, transposed)
        return lambda like: NDArray(shape, dtype.name, like.device)

    def assign(self, target: Any, source: Any) -> None:
        target._home.copy(target._home.stream, target.memory, source.memory)

    def cast(self, array: Any, dtype: DType) -> Any:
        return NDArray(array.shape, dtype.name, array.device).copyfrom(array)

    def streams(self, arrays: Sequence[Any], device: runtime.Device) -> Sequence[runtime.Stream]:
        return [arrays[0]._home.stream]

    def reader(self, kind: type, device: runtime.Device, is_complex: bool) -> Reader | None:
        return Reader(probe=attrgetter("_facts"))


class NDArray:
    """Contiguous memory on a device, not yet set."""

    _tilewright_library = _NDArrays()

    def __init__(self, shape: Any, dtype: Any, device: Device) -> None:
        if not isinstance(device, Device):
            raise InputError(f"expected a device such as tvm.cpu(), not {device!r}")
        self.shape = tuple(map(int, shape if isinstance(shape, list | tuple) else [shape]))
        if any(extent < 0 for extent in self.shape):
            raise InputError(f"an array cannot have the shape {self.shape}")
        self.dtype, self.device = dtype_name(dtype), device
        self.ctx = self.context = device
        self._home = device.open()
        self.memory = self._home.allocate(math.prod(self.shape) * np.dtype(self.dtype).itemsize)
        handle, element = self.memory.handle, DTYPES[self.dtype]
        address = handle if self._home.has_addresses else handle.int_ptr << 64
        strides = tuple(stride * element.itemsize for stride in dense_strides(self.shape))
        self._view = View(element, self.shape, strides, address, handle, str(device))
        place = DEVICE_TYPES[device.kind] << 32 | device.device_id
        self._facts = address, element, place, self.shape, strides

    def numpy(self) -> Array:
        """A copy."""
        array = np.empty(self.shape, self.dtype)
        self._home.read(self.memory, array)
        wait_for_checks(self._home)
        return array

    asnumpy = numpy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an NDArray is read through a copy")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has memory of its own."""
        return array, (self.numpy(), self.device)

    def copyfrom(self, source_array: Any) -> "NDArray":
        source = np.asarray(source_array, self.dtype, order="C")
        if source.shape != self.shape:
            raise InputError(f"cannot copy an array of shape {source.shape} into one of shape {self.shape}")
        self._home.write(self.memory, source)
        return self

    def copyto(self, target: "NDArray | Device") -> "NDArray":
        copy = target if isinstance(target, NDArray) else NDArray(self.shape, self.dtype, target)
        return copy.copyfrom(self)

    def __setitem__(self, where: Any, value: Any) -> None:
        if not isinstance(where, slice) or where != slice(None):
            raise InputError("an NDArray can only be set whole, as in a[:] = values")
        self.copyfrom(value)

    def __repr__(self) -> str:
        return f"<NDArray shape={self.shape}, {self.device!r}>\n{self.numpy()!r}"

    def __str__(self) -> str:
        return str(self.numpy())


def array(source: Any, device: Device) -> NDArray:
    values = np.asarray(source)
    return NDArray(values.shape, values.dtype.name, device).copyfrom(values)
