"""PyTorch's tensors, and those among them that autograd or a tracer is following."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.core.dtypes import DType, dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.core.signature import Shape
from tilewright.runtime.arrays.library import Library, Reader, TensorReader, View, dense_strides
from tilewright.runtime.device import Device, Stream


class GradientNeeded(InputError):
    """Autograd is following an argument. An operator that has a gradient for it catches this."""

    @classmethod
    def of(cls, name: str, owner: str = "operator") -> "GradientNeeded":
        return cls(
            f"{name} requires grad, and the {owner} has no gradient for it in this call; pass {name}.detach()"
        )


class TorchArrays(Library):
    can_move = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def view(self, array: Any, name: str) -> View:
        torch = self._torch
        require_untracked(array, name)
        if torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            raise InputError(
                "jit.trace and make_fx would leave the call out of their graphs; use torch.compile"
            )
        if array.layout is not torch.strided or array.is_nested:
            raise InputError(
                f"{name} must be a dense tensor, and is {'nested' if array.is_nested else array.layout}"
            )
        if not array.is_meta and not _has_memory(array):
            raise InputError(
                f"{name} is not a plain array with memory of its own, as under torch.vmap or torch.export, "
                "in a wrapper subclass, or once its storage has been freed or shrunk"
            )
        dtype, address = dtype_of(array.dtype), array.data_ptr()
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        handle = None if array.is_neg() or array.is_conj() else address
        return View(dtype, tuple(array.shape), strides, address, handle, str(array.device))

    def extent(self, array: Any) -> tuple[int, int]:
        return super().extent(array.detach())

    def to_host(self, array: Any) -> Array:
        torch = self._torch
        if array.dtype in (torch.bfloat16, torch.float8_e4m3fn):
            dtype = dtype_of(array.dtype)
            bits = array.detach().resolve_neg().view(getattr(torch, f"int{dtype.bits}")).numpy(force=True)
            host: Array = bits.view(dtype.numpy)
        else:
            host = array.numpy(force=True)
        return host

    def allocator(self, like: Any, shape: Shape, dtype: DType, transposed: bool) -> Callable[[Any], Any]:
        """Never a view, which autograd would not let the caller change in place."""
        torch = self._torch
        kind, strides = getattr(torch, dtype.name), dense_strides(shape, transposed)

        def by_method(like: Any) -> Any:
            return like.new_empty_strided(shape, strides, dtype=kind)

        # What code from torch.compile allocates with. It takes a third of the time.
        direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}", None)
        if direct is None or type(like) not in (torch.Tensor, torch.nn.Parameter):
            return by_method
        if like.is_cpu or (like.is_cuda and torch.cuda.device_count() == 1):
            return lambda like: direct(shape, strides, kind)
        current, index = torch._C._cuda_getDevice, like.get_device()
        return lambda like: direct(shape, strides, kind) if current() == index else by_method(like)

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(self._torch, dtype.name))

    def streams(self, arrays: Sequence[Any], device: Device) -> Sequence[Stream]:
        # The public current_stream() builds an object, and takes longer than the launch.
        return () if device.reads_host_memory else [self._torch._C._cuda_getCurrentRawStream(device.index)]

    def after(self, arrays: Sequence[Any], written: Sequence[Any], stream: Stream) -> None:
        self.marker()(written)

    def marker(self) -> Callable[[Sequence[Any]], object]:
        """Autograd may have saved a tensor, and must learn that it changes."""
        mark: Callable[[Sequence[Any]], object] = self._torch._C._increment_version
        return mark

    def reader(self, kind: type, device: Device, is_complex: bool) -> Reader | None:
        if kind not in (self._torch.Tensor, self._torch.nn.Parameter):
            return None
        torch = self._torch
        exchange = _exchange_function(torch.Tensor)
        forward_level = partial(vars(torch.autograd.forward_ad).get, "_current_level")
        tensors = TensorReader(
            exchange,
            torch.Tensor.storage_offset,
            torch.Tensor.untyped_storage,
            torch.UntypedStorage.nbytes,
            "requires_grad",
            torch.is_grad_enabled,
            (torch.Tensor.is_neg, torch.Tensor.is_conj) if is_complex else (torch.Tensor.is_neg,),
            ((forward_level, -1), (torch._C._is_tracing, False), (torch._C._len_torch_dispatch_stack, 0)),
        )
        stream = (
            None if device.reads_host_memory else partial(torch._C._cuda_getCurrentRawStream, device.index)
        )
        return Reader(None if exchange else _probe, stream, tensors)


def _has_memory(tensor: Any) -> bool:
    """Whether its storage holds all its elements. A view of storage that is not there has an address too."""
    try:
        if not tensor.numel():
            return bool(tensor.data_ptr() >= 0)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        offset, itemsize = tensor.storage_offset(), tensor.element_size()
        is_there = tensor.data_ptr() != offset * itemsize and tensor.data_ptr() != 0
        return bool(is_there and (offset + last + 1) * itemsize <= tensor.untyped_storage().nbytes())
    except RuntimeError:
        return False


def _probe(tensor: Any) -> tuple[object, ...] | None:
    if not _has_memory(tensor):
        return None
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    device = tensor.get_device() if tensor.is_cuda else hash(tensor.device.type)
    return tensor.data_ptr(), tensor.dtype, device, tuple(tensor.shape), strides


def _exchange_function(kind: type) -> int:
    """From a table of version 1, which PyTorch has since 2.10; else 0."""
    is_capsule, pointer_in = (
        ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
        for result, name in [(ctypes.c_int, "PyCapsule_IsValid"), (ctypes.c_void_p, "PyCapsule_GetPointer")]
    )
    capsule, name = getattr(kind, "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api"
    if (
        not is_capsule(capsule, name)
        or ctypes.c_uint32.from_address(table := pointer_in(capsule, name)).value != 1
    ):
        return 0
    # After the version, the older table and three other functions.
    return (ctypes.c_void_p * 6).from_address(table)[5] or 0


def require_untracked(value: Any, name: str, owner: str = "operator") -> None:
    """Refuses a tensor that autograd is following, in either mode."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise InputError(f"{name} has a tangent, and the {owner} has no forward mode; pass {name}.detach()")
    if value.requires_grad and torch.is_grad_enabled():
        raise GradientNeeded.of(name, owner)
