"""What must be asked of other libraries' arrays before a device or a dtype is known."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.arrays import is_of
from tilewright.runtime.arrays.of_torch import require_untracked

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOATS = {
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp32": FLOAT32,
    "fp64": FLOAT64,
}
INDICES = np.dtype(np.int32), np.dtype(np.int64)


def dtype_named(name: Any) -> np.dtype[Any]:
    """From a dtype of NumPy or PyTorch, or its name."""
    if isinstance(name, str) or is_of(name, "torch", "dtype"):
        name = str(name).strip().lower().removeprefix("torch.")
        name = FLOATS.get(name, name)
    try:
        dtype: np.dtype[Any] | None = np.dtype(name)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in (*FLOATS.values(), *INDICES):
        raise InputError(
            f"a ragged array cannot hold {name if dtype is None else dtype}; use float32, float64, "
            "float16 or bfloat16, or int32 or int64 for indices"
        )
    return dtype


def device_name(array: Any) -> str:
    """Of an array that is not PyOpenCL's."""
    if is_of(array, "cupy", "ndarray"):
        return f"cuda:{array.device.id}"
    return str(array.device) if is_of(array, "torch", "Tensor") else "cpu"


def on_host(array: Any, name: str) -> Array:
    """Its numbers as a NumPy array, copied only if they are elsewhere."""
    if type(array) is not np.ndarray:
        if is_of(array, "numpy.ma", "MaskedArray"):
            raise InputError(f"{name} is a masked array, whose mask would be ignored; pass array.filled(0)")
        require_untracked(array, name, "ragged product")
        try:
            array = np.asarray(_fetched(array))
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{name} cannot be read as an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype != FLOATS["bf16"]:
        raise InputError(f"{name} must hold real numbers, and holds {array.dtype}")
    result: Array = array
    return result


def _fetched(array: Any) -> Any:
    if is_of(array, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if array.dtype is torch.bfloat16:
            return array.detach().resolve_neg().view(torch.int16).numpy(force=True).view(FLOATS["bf16"])
        return array.numpy(force=True)
    if is_of(array, "pyopencl.array", "Array") and not array.flags.forc:
        raise ValueError("PyOpenCL copies only contiguous arrays")
    if is_of(array, "cupy", "ndarray") or is_of(array, "pyopencl.array", "Array"):
        return array.get()
    return array
