"""Arrays of the user's library, made over the verifier's guarded memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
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
from tilewright.runtime.arrays import is_of
from tilewright.runtime.device import Device, Stream
from tilewright.tuning.verify import WrongResult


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


def results_in(
    returned: Any, keys: dict[tuple[Any, ...], list[Any]], path: tuple[Any, ...] = ()
) -> list[Any]:
    """The arrays and numbers that a callable has returned, at any depth.

    `keys` has those of the first dict that was seen in each place. Later ones are read in that order.
    """
    if library_name(returned) or isinstance(returned, int | float | complex | np.generic):
        return [returned]
    if isinstance(returned, Mapping):
        if set(order := keys.setdefault(path, list(returned))) != set(returned):
            raise WrongResult(
                f"it returns the keys {list(returned)!r:.200}, and others return {order!r:.200}"
            )
        parts = [returned[key] for key in order]
    elif is_of(returned, "scipy.sparse", "sparray") or is_of(returned, "scipy.sparse", "spmatrix"):
        (csr := returned.tocsr(copy=True)).sum_duplicates()
        parts = [csr.data, csr.indices.astype(np.int64), csr.indptr.astype(np.int64)]
    elif isinstance(returned, SimpleNamespace):
        parts = [vars(returned)]
    elif is_dataclass(returned) and not isinstance(returned, type):
        parts = [getattr(returned, each.name) for each in fields(returned)]
    else:
        parts = list(returned) if isinstance(returned, list | tuple) else []
    return [each for place, part in enumerate(parts) for each in results_in(part, keys, (*path, place))]


def spoilt(returned: Any) -> Any:
    """The same structure, with other values in every array and number."""
    if library_name(returned):
        poison([copy := copy_of(returned)], finite=True)
        return copy
    if isinstance(returned, int | float | complex | np.generic):
        return returned + 1000 * (abs(returned) + 1)  # type: ignore[operator,arg-type]
    if type(returned) is dict:
        return {key: spoilt(each) for key, each in returned.items()}
    if type(returned) in (list, tuple):
        return type(returned)(map(spoilt, returned))
    return None


def poison(results: Sequence[Any], finite: bool = False) -> None:
    """Overwrites returned arrays, whose memory an allocator may hand to the next call as it is."""

    def value_for(kind: str) -> float:
        return 101 if kind not in "fc" else 54321 if finite else np.nan

    for array in results:
        library = library_name(array)
        if library == "numba":
            array.copy_to_device(np.full_like(host_copy(array, "a result"), value_for(array.dtype.kind)))
        elif library == "torch":
            array.detach().fill_(value_for("f" if array.is_floating_point() else "i"))
        elif library == "cupy" or (library == "numpy" and array.flags.writeable):
            array.fill(value_for(array.dtype.kind))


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
