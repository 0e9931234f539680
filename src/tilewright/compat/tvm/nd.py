"""`tvm.nd`."""

from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.runtime import cl, context, cpu, cuda, device, gpu, opencl
from tilewright.te import ndarray
from tilewright.te.ndarray import Device, NDArray

__all__ = ["NDArray", "array", "cl", "context", "cpu", "cuda", "device", "empty", "gpu", "opencl"]
__getattr__ = missing_names("tvm.nd")


def array(arr: Any, device: Device | None = None, ctx: Device | None = None) -> NDArray:
    """A copy of `arr` on the device."""
    return ndarray.array(arr, device or ctx or cpu())


def empty(
    shape: Any, dtype: Any = "float32", device: Device | None = None, ctx: Device | None = None
) -> NDArray:
    return NDArray(shape, dtype, device or ctx or cpu())
