"""What must be asked of other libraries' arrays before a device or a dtype is known."""

from typing import Any

import numpy as np

from tilewright.core.dtypes import BY_SHORT_NAME
from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.arrays import is_of, require_untracked, to_host

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOATS = {name: BY_SHORT_NAME[name].numpy for name in ("fp16", "bf16", "fp32", "fp64")}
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
        require_untracked(array, name, "ragged product")
        array = to_host(array, name)
    if array.dtype.kind not in "biuf" and array.dtype != FLOATS["bf16"]:
        raise InputError(f"{name} must hold real numbers, and holds {array.dtype}")
    result: Array = array
    return result
