"""PyTorch's tensors, and those among them that autograd or a tracer is following."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.arrays.library import Library, Shape, alike, if_contiguous
from tilewright.runtime.device import DeviceInfo, Stream


class GradientNeeded(InputError):
    """Autograd is following an argument. An operator that has a gradient for it catches this."""

    @classmethod
    def of(cls, name: str, owner: str = "operator") -> "GradientNeeded":
        return cls(
            f"{name} requires grad, and the {owner} has no gradient for it in this call; pass {name}.detach()"
        )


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
        same = alike(arrays, "dtype", "device", "layout", "requires_grad", "ndim")
        if not same or self.forward_ad._current_level >= 0 or any(map(self.kind.is_neg, arrays)):
            return None
        try:
            outlines = [(array.data_ptr(), *array.shape, *array.stride()) for array in arrays]
        except RuntimeError:
            return None
        for array in arrays if written else ():
            self.mark_changed(array)
        return if_contiguous(outlines, turned, 1)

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
