"""Arrays of the user's library, made over the verifier's guarded memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from sys import modules
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.core.signature import Shape
from tilewright.custom.host_copies import LibraryName, host_copy, library_name
from tilewright.runtime.device import Device, Stream


@dataclass(frozen=True)
class ArrayKind:
    """All that is needed to make an array such as the user's, but for its contents."""

    library: LibraryName
    dtype: np.dtype[Any]
    shape: Shape
    axes: Shape
    """In the order of memory, the outermost first."""
    device: str
    writable: bool

    @classmethod
    def of(cls, array: Any, library: LibraryName, contents: Array, name: str) -> "ArrayKind":
        shape, itemsize = contents.shape, contents.itemsize
        strides = [each * itemsize for each in array.stride()] if library == "torch" else array.strides
        axes, dense = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis])), itemsize
        for axis in reversed(axes):
            if shape[axis] > 1 and strides[axis] != dense and contents.size:
                raise InputError(
                    f"{name} has gaps or repeats in memory; pass a contiguous or transposed array"
                )
            dense *= shape[axis]
        writable = library != "numpy" or array.flags.writeable
        return cls(library, contents.dtype, shape, axes, _device_of(array, library, name), writable)

    def at(self, address: int, device: Device) -> Any:
        """An array over that memory, which it does not own. Its GPU becomes its library's current one."""
        stored = tuple(self.shape[axis] for axis in self.axes)
        order = tuple(map(int, np.argsort(self.axes)))
        # NumPy works out the strides without touching the memory.
        nbytes = int(np.prod(stored)) * self.dtype.itemsize
        raw = {"data": (address, not self.writable), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        flat = np.asarray(SimpleNamespace(__array_interface__=raw))
        outline = flat.view(self.dtype).reshape(stored).transpose(order)
        if self.library == "numpy":
            return outline
        library = import_module("numba.cuda" if self.library == "numba" else self.library)
        if self.library == "numba":
            library.select_device(device.index)
            return library.from_cuda_array_interface(outline.__array_interface__, sync=False)
        on_gpu = SimpleNamespace(__cuda_array_interface__=raw)
        if self.library == "cupy":
            library.cuda.Device(device.index).use()
            return library.asarray(on_gpu).view(self.dtype).reshape(stored).transpose(order)
        dtype, place = getattr(library, self.dtype.name), device.info.name
        if place != "cpu":
            library.cuda.set_device(place)
        if not nbytes:
            return library.empty(self.shape, dtype=dtype, device=place)
        tensor = library.from_numpy(flat) if place == "cpu" else library.as_tensor(on_gpu, device=place)
        return tensor.view(dtype).reshape(stored).permute(order)


def _device_of(array: Any, library: LibraryName, name: str) -> str:
    match library:
        case "numpy":
            return "cpu"
        case "cupy":
            return f"cuda:{array.device.id}"
        case "numba":
            return f"cuda:{modules['numba.cuda'].get_current_device().id}"
    if array.device.type not in ("cpu", "cuda"):
        raise InputError(f"{name} is on {array.device}; pass an array on the CPU or on CUDA")
    return str(array.device)


def copy_of(value: Any) -> Any:
    """An array's, in its own library and on its own device. Anything else is returned as it is."""
    match library_name(value):
        case "torch":
            return value.detach().clone()
        case "numba":
            return modules["numba.cuda"].to_device(value.copy_to_host())
        case "numpy" | "cupy":
            return value.copy("K")
    return value


def results_in(returned: Any) -> list[Any]:
    """The arrays and numbers that a callable has returned, alone or in a tuple, a list or a dict."""
    if isinstance(returned, dict):
        returned = list(returned.values())
    values = returned if isinstance(returned, list | tuple) else [returned]
    return [
        each for each in values if library_name(each) or isinstance(each, int | float | complex | np.generic)
    ]


def poison(results: Sequence[Any]) -> None:
    """Overwrites returned arrays, whose memory an allocator may hand to the next call as it is."""
    for array in results:
        library = library_name(array)
        if library == "numba":
            array.copy_to_device(np.full_like(host_copy(array, "a result"), _poison_for(array.dtype.kind)))
        elif library == "torch":
            array.detach().fill_(_poison_for("f" if array.is_floating_point() else "i"))
        elif library == "cupy" or (library == "numpy" and array.flags.writeable):
            array.fill(_poison_for(array.dtype.kind))


def _poison_for(kind: str) -> float:
    return np.nan if kind in "fc" else 101


@contextmanager
def made_current(device: Device, stream: Stream) -> Iterator[None]:
    """Has PyTorch and CuPy, and so Triton, queue their work on that stream of that GPU."""
    with ExitStack() as stack:
        if stream is not None:
            if (torch := modules.get("torch")) and torch.cuda.is_available():
                stack.enter_context(torch.cuda.device(device.index))
                stack.enter_context(torch.cuda.stream(_torch_stream(stream, device.index)))
            if cupy := modules.get("cupy"):
                stack.enter_context(cupy.cuda.Device(device.index))
                stack.enter_context(_cupy_stream(stream, device.index))
        yield


@cache
def _torch_stream(handle: int, index: int) -> Any:
    return modules["torch"].cuda.ExternalStream(handle, index)


@cache
def _cupy_stream(handle: int, index: int) -> Any:
    cuda = modules["cupy"].cuda
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cuda.ExternalStream(handle, index)
