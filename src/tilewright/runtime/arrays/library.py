"""What an operator needs from any library of arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.core.signature import Shape
from tilewright.runtime.device import Device, Stream


class View(NamedTuple):
    """Where an array's elements are."""

    dtype: DType
    shape: Shape
    strides: Shape
    """In bytes."""
    address: int
    """Of the first element. On OpenCL it is made up, so that no two allocations meet."""
    handle: Any
    """What a kernel takes. None if it needs a copy however the elements lie."""
    place: str
    """The name of its device, or of the device's kind."""
    writable: bool = True

    def is_contiguous(self, transposed: bool = False) -> bool:
        """By rows, or with its last two axes changing places."""
        if len(self.shape) == 1:
            return self.strides[0] == self.dtype.itemsize or self.shape[0] < 2
        axes = list(zip(self.shape, self.strides, strict=True))
        if transposed:
            axes[-2:] = axes[-1], axes[-2]
        dense = self.dtype.itemsize
        for extent, stride in reversed(axes):
            if extent != 1 and stride != dense:
                return 0 in self.shape
            dense *= extent
        return True

    def extent(self) -> tuple[int, int]:
        """Its lowest byte, and the one after its highest."""
        low = high = self.address
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not size:
                return self.address, self.address
            if stride < 0:
                low += stride * (size - 1)
            else:
                high += stride * (size - 1)
        return low, high + self.dtype.itemsize

    def shares_elements(self, other: "View") -> bool:
        """For two whose extents meet. Interleaved arrays, such as two columns, share none."""

        def outline(view: View) -> Array:
            """For the arithmetic of addresses alone: its memory is never read."""
            start = view.address - min(self.extent()[0], other.extent()[0]) + 1
            layout = {"shape": view.shape, "strides": view.strides, "typestr": f"|V{view.dtype.itemsize}"}
            return np.asarray(
                SimpleNamespace(__array_interface__={"data": (start, True), "version": 3, **layout})
            )

        return bool(np.shares_memory(outline(self), outline(other)))


class TensorReader(NamedTuple):
    """What `fast_path.c` asks of PyTorch. The functions are builtins: Python ones would double the cost."""

    exchange: int
    """The address of `dltensor_from_py_object_no_sync`, of DLPack's C exchange API, if there is no probe."""
    offset: Callable[[Any], int]
    """A tensor's offset in its storage, in elements."""
    storage_of: Callable[[Any], object]
    storage_bytes: Callable[[Any], int]
    gradient_flag: str
    """The attribute which says that autograd follows a tensor, while `gradients_on()`."""
    gradients_on: Callable[[], bool]
    lazy_tests: tuple[Callable[[Any], bool], ...]
    """Each is true of tensors whose values are not those in their memory."""
    mode_tests: tuple[tuple[Callable[[], object], object], ...]
    """Functions, each with the very object that it returns while nothing is tracing the caller."""


class Reader(NamedTuple):
    """How `fast_path.c` learns about one type of array. It reads NumPy's own by itself."""

    probe: Callable[[Any], object] | None = None
    """Gives `(address, dtype, device, shape, strides)`, or None. Dtypes are compared by identity."""
    stream: Callable[[], int] | None = None
    """Gives the handle of the library's current stream."""
    tensors: TensorReader | None = None


class Library(ABC):
    """One library's arrays. It holds no state."""

    is_staged = False
    """Whether its arrays are copied to a device that cannot read them."""
    can_move = False
    """Whether an array can be given other memory, or come to need a gradient."""

    @abstractmethod
    def view(self, array: Any, name: str) -> View:
        """Raises if the array has no plain memory, or if autograd is following it."""

    @abstractmethod
    def to_host(self, array: Any) -> Array:
        """Its numbers in NumPy, copied only if they are elsewhere."""

    def allocator(self, like: Any, shape: Shape, dtype: DType, transposed: bool) -> Callable[[Any], Any]:
        """A function from an array such as `like` to a new one on its device, which is contiguous."""
        raise InputError(f"a {type(like).__name__} cannot be used here; pass an array of NumPy or PyTorch")

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(dtype.numpy)

    def extent(self, array: Any) -> tuple[int, int]:
        """Its lowest byte, and the one after its highest."""
        return self.view(array, "an array").extent()

    def owner_of(self, array: Any) -> "tuple[Library, Any] | None":
        """The library and the array that work on its memory must keep in order with, if there are any."""
        return None if self.is_staged else (self, array)

    def streams(self, arrays: Sequence[Any], device: Device) -> Sequence[Stream]:
        """Where the caller's work on the arrays is queued."""
        return ()

    def needs_ordering(self, arrays: Sequence[Any], device: Device) -> bool:
        """False while no work but that on the device's own stream can reach the arrays."""
        return True

    def before(self, arrays: Sequence[Any], stream: Stream) -> None:  # noqa: B027
        """Gets the stream ready for a kernel that uses the arrays."""

    def after(self, arrays: Sequence[Any], written: Sequence[Any], stream: Stream) -> None:  # noqa: B027
        """Tells the library that such a kernel has been queued."""

    def reader(self, kind: type, device: Device, is_complex: bool) -> Reader | None:
        """None if calls on such arrays always go through Python."""
        return None

    def outline(self, array: Any) -> tuple[Hashable, Any] | None:
        """Where memory has no addresses: all that a call's checks go by, and what a kernel takes.

        None unless the array has an allocation to itself, and so overlaps only those with an equal handle.
        """
        return None

    def marker(self) -> Callable[[Sequence[Any]], object] | None:
        """What `after` does with the written arrays, for a library that has a reader."""
        return None


def dense_strides(shape: Shape, transposed: bool = False) -> Shape:
    """In elements."""
    order = list(range(len(shape)))
    if transposed:
        order[-2:] = order[-1], order[-2]
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def swapped(shape: Shape) -> Shape:
    return *shape[:-2], shape[-1], shape[-2]
