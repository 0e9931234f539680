"""Array exchange: how to reach the memory of NumPy, PyTorch, CuPy and PyOpenCL arrays without a copy.

None of those libraries is imported here; one that made an array has been imported already.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.builtin import builtin
from tilewright.runtime.device import DeviceInfo, Stream
from tilewright.runtime.kernel import PRELUDES, Array

Shape = tuple[int, ...]

_DLPACK_CUDA = 2
# As in builtin.h.
_WRITABLE, _C_CONTIGUOUS, _F_CONTIGUOUS = 0x1, 0x38, 0x58


class GradientNeeded(InputError):
    """Autograd is following an argument. An operator that has a gradient for it catches this."""

    @classmethod
    def of(cls, name: str, owner: str = "operator") -> "GradientNeeded":
        return cls(
            f"{name} requires grad, and the {owner} has no gradient for it in this call; pass {name}.detach()"
        )


class Library(ABC):
    """One library's arrays, of one dtype, on one device. Its methods are on the path of every call."""

    kind: Any
    owner, remedy = "operator", "tune"
    """What the messages call the thing that takes the arrays, and the way to get another."""

    def __init__(self, device: DeviceInfo, dtype: np.dtype[Any]) -> None:
        self.device = device
        self.dtype: Any = dtype
        self.index = int(device.name.partition(":")[2] or -1)

    @abstractmethod
    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> Any:
        """Checks an argument. Returns its address or buffer, or None if it must go through `dense`."""

    @abstractmethod
    def dense(self, array: Any) -> Any:
        """A contiguous copy."""

    @abstractmethod
    def empty(self, like: Any, shape: Shape) -> tuple[Any, Any]:
        """A new array, and its address or buffer."""

    @abstractmethod
    def span(self, array: Any) -> tuple[int, Shape]:
        """An array's first address, and its strides in bytes."""

    def stream(self, source: Any, target: Any) -> Stream:
        """Where the caller expects the work to be queued."""
        return None

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def facts(self, arrays: Sequence[Any]) -> object:
        """All that `locate` and `stream` go by: arrays with equal facts need no second check."""
        return None

    def handles(self, arrays: Sequence[Any], outputs: Sequence[int]) -> Sequence[Any]:
        """The addresses of arrays that need no check, or the arrays themselves if C can read those."""
        return arrays

    def survey(self, arrays: Sequence[Any], turned: bool, written: bool) -> Array | None:
        """The address, rows and columns of many matrices, of which the first has passed `locate`.

        None unless all would, and are contiguous: by rows, or if `turned` by columns.
        """
        return None

    def address(self, handle: Any) -> int:
        """Where what `locate` returned starts, in a space in which no two allocations meet."""
        return int(handle)

    def overlap(self, a: Any, b: Any) -> bool:
        """Whether two arrays share an element. Interleaved ones, such as two columns, do not."""

        def outline(array: Any) -> Any:
            """A view for the arithmetic of addresses alone: its memory is never read."""
            start, strides = self.span(array)
            layout = {
                "shape": tuple(array.shape),
                "strides": strides,
                "typestr": f"|V{array.dtype.itemsize}",
            }
            return np.asarray(
                SimpleNamespace(__array_interface__={"data": (start, True), "version": 3, **layout})
            )

        return bool(np.shares_memory(outline(a), outline(b)))

    def refuse(self, array: Any, name: str, shape: Shape) -> InputError:
        if array.dtype != self.dtype:
            return InputError(
                f"{name} is {array.dtype}, and the {self.owner} is {self.dtype}; "
                f"convert it, or {self.remedy} with the dtype you need"
            )
        return InputError(f"{name} has shape {tuple(array.shape)}, and the {self.owner} needs {shape}")

    def refuse_broadcast(self, array: Any, name: str) -> None:
        if any(size > 1 and not step for size, step in zip(array.shape, self.span(array)[1], strict=True)):
            raise InputError(f"{name} repeats one element, as a broadcast array does; use a real array")

    def elsewhere(self, name: str, place: object) -> InputError:
        return InputError(
            f"{name} is on {place}, and the {self.owner} is on {self.device.name}; "
            f"move it, or {self.remedy} there"
        )


def _alike(arrays: Sequence[Any], *attributes: str) -> bool:
    return len(set(map(attrgetter(*attributes), arrays))) == 1


def _if_contiguous(outlines: list[tuple[int, ...]], turned: bool, unit: int) -> Array | None:
    """From each matrix's address, shape and strides, where one element's stride is `unit`."""
    table = np.array(outlines, np.int64)
    address, lines, length, pitch, step = table.T[[0, 2, 1, 4, 3]] if turned else table.T
    fit = ((step == unit) | (length == 1)) & ((pitch == length * unit) | (lines == 1)) & (address != 0)
    return table[:, :3] if (fit | (lines * length == 0)).all() else None


@cache
def _survey_buffers() -> Callable[..., bool]:
    return builtin(PRELUDES / "survey.c", b"")


class NumpyArrays(Library):
    kind = np.ndarray

    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> int | None:
        if array.shape != shape or array.dtype != self.dtype:
            raise self.refuse(array, name, shape)
        flags = array.flags
        if written and not flags.writeable:
            raise InputError(f"{name} is read-only; pass an array that can be written")
        return array.ctypes.data if flags.c_contiguous and flags.aligned else None

    def survey(self, arrays: Sequence[Any], turned: bool, written: bool) -> Array | None:
        table = np.empty((len(arrays), 3), np.int64)
        flags = (_F_CONTIGUOUS if turned else _C_CONTIGUOUS) | written * _WRITABLE
        return table if _alike(arrays, "dtype") and _survey_buffers()(table, flags, *arrays) else None

    def dense(self, array: Any) -> Any:
        return np.array(array, order="C")

    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        array = np.empty(shape, self.dtype)
        return array, array.ctypes.data

    def span(self, array: Any) -> tuple[int, Shape]:
        return array.ctypes.data, array.strides


class TorchArrays(Library):
    def __init__(self, device: DeviceInfo, dtype: np.dtype[Any]) -> None:
        super().__init__(device, dtype)
        torch = sys.modules["torch"]
        self.kind, self.dtype = torch.Tensor, getattr(torch, dtype.name)
        self.complex, self.on_host = dtype.kind == "c", device.kind == "cpu"
        self.strided, self.grad_enabled = torch.strided, torch.is_grad_enabled
        self.forward_ad, self.mark_changed = torch.autograd.forward_ad, torch.autograd.graph.increment_version
        self.jit_tracing, self.modes = torch._C._is_tracing, torch._C._get_dispatch_mode
        self.proxy_mode = torch._C._TorchDispatchModeKey.PROXY
        # The public current_stream() builds an object and takes longer than the launch.
        self.raw_stream = (
            torch._C._cuda_getCurrentRawStream if device.kind == "cuda" and torch.version.cuda else None
        )

    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> int | None:
        if not (
            array.is_cuda and array.get_device() == self.index
            if self.raw_stream
            else array.is_cpu and self.on_host
        ):
            raise self.elsewhere(name, array.device)
        if array.shape != shape or array.dtype is not self.dtype:
            raise self.refuse(array, name, shape)
        if (array.requires_grad and self.grad_enabled()) or self.forward_ad._current_level >= 0:
            require_untracked(array, name, self.owner)
        if array.layout is not self.strided:
            raise InputError(f"{name} must be a dense tensor, and is {array.layout}")
        try:
            address: int = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise InputError(
                f"{name} is not a plain array with memory of its own, as under torch.vmap or torch.export"
            )
        if written:
            # Autograd may have saved this tensor, and must learn that it changes.
            self.mark_changed(array)
        plain = array.is_contiguous() and not array.is_neg() and not (self.complex and array.is_conj())
        return address if plain else None

    def facts(self, arrays: Sequence[Any]) -> object:
        if self.forward_ad._current_level >= 0 or self.jit_tracing() or self.modes(self.proxy_mode):
            # Any of them may have a tangent or be traced, and this equals no other facts.
            return object()
        if not self.raw_stream:
            each = [
                (a.shape, a.dtype, a.is_cpu, a.requires_grad, a.is_contiguous(), a.is_neg()) for a in arrays
            ]
            return each, self.grad_enabled()
        each = [(a.shape, a.dtype, a.device, a.requires_grad, a.is_contiguous(), a.is_neg()) for a in arrays]
        return each, self.grad_enabled(), self.raw_stream(self.index)

    def handles(self, arrays: Sequence[Any], outputs: Sequence[int]) -> Sequence[Any]:
        for place in outputs:
            self.mark_changed(arrays[place])
        return [array.data_ptr() for array in arrays]

    def survey(self, arrays: Sequence[Any], turned: bool, written: bool) -> Array | None:
        alike = _alike(arrays, "dtype", "device", "layout", "requires_grad", "ndim")
        if not alike or self.forward_ad._current_level >= 0 or any(map(self.kind.is_neg, arrays)):
            return None
        try:
            outlines = [(array.data_ptr(), *array.shape, *array.stride()) for array in arrays]
        except RuntimeError:
            return None
        for array in arrays if written else ():
            self.mark_changed(array)
        return _if_contiguous(outlines, turned, 1)

    def dense(self, array: Any) -> Any:
        return array.new_empty(array.shape).copy_(array)

    def empty(self, like: Any, shape: Shape) -> tuple[Any, int]:
        array = like.new_empty(*shape, dtype=self.dtype)
        return array, array.data_ptr()

    def span(self, array: Any) -> tuple[int, Shape]:
        return array.data_ptr(), tuple(stride * array.element_size() for stride in array.stride())

    def stream(self, source: Any, target: Any) -> Stream:
        if self.jit_tracing() or self.modes(self.proxy_mode):
            raise InputError(
                f"jit.trace and make_fx would leave the {self.owner} out of their graphs; use torch.compile"
            )
        return self.raw_stream(self.index) if self.raw_stream else None


def require_untracked(value: Any, name: str, owner: str = "operator") -> None:
    """Refuses a tensor that autograd is following, in either mode."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return
    if torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        raise InputError(f"{name} has a tangent, and the {owner} has no forward mode; pass {name}.detach()")
    if value.requires_grad and torch.is_grad_enabled():
        raise GradientNeeded.of(name, owner)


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
        if not _alike(arrays, "dtype", "data.device_id", "ndim"):
            return None
        return _if_contiguous(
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


class OpenclArrays(Library):
    def __init__(self, device: DeviceInfo, dtype: np.dtype[Any]) -> None:
        super().__init__(device, dtype)
        self.cl = sys.modules["pyopencl"]
        self.kind = self.cl.array.Array

    def locate(self, array: Any, name: str, shape: Shape, written: bool = False) -> Any:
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


_LIBRARIES = [
    ("numpy", "ndarray", NumpyArrays),
    ("torch", "Tensor", TorchArrays),
    ("cupy", "ndarray", CupyArrays),
    ("pyopencl.array", "Array", OpenclArrays),
]


def library_of(array: Any, device: DeviceInfo, dtype: np.dtype[Any]) -> Library | None:
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise InputError(
            "a masked array is unsupported, since its mask would be ignored; pass array.filled(0)"
        )
    for module, name, library in _LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return library(device, dtype)
    return None


def is_array(array: Any) -> bool:
    """Whether it is of one of these libraries."""
    return any(
        isinstance(array, getattr(sys.modules.get(module), name, ())) for module, name, _ in _LIBRARIES
    )


def kind_of(array: Any) -> str:
    return f"{type(array).__module__}.{type(array).__name__}"


def adopt(array: Any, name: str, written: bool = False) -> tuple[Any, Callable[[Any], Any]]:
    """Any other array as a view in a library we know, and the way from a result back to its kind."""
    try:
        if hasattr(array, "__dlpack_device__"):
            home = "numpy"
            if array.__dlpack_device__()[0] == _DLPACK_CUDA:
                home = "cupy" if find_spec("cupy") else "torch"
            space = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
            return import_module(home).from_dlpack(array), space.from_dlpack if space else lambda y: y
        return np.asarray(array, copy=False if written else None), lambda y: y
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} is a {type(array).__name__} whose memory cannot be used: {error}"
        ) from error
