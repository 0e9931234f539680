"""The arrays that users' Python functions take, and their contents in NumPy."""

import sys
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tilewright.core.program import Array
from tilewright.custom.arguments import on_host
from tilewright.runtime.arrays import is_of

LibraryName = Literal["numpy", "torch", "cupy", "numba"]
_ARRAY_TYPES: dict[LibraryName, tuple[str, str]] = {
    "numpy": ("numpy", "ndarray"),
    "torch": ("torch", "Tensor"),
    "cupy": ("cupy", "ndarray"),
    "numba": ("numba.cuda.cudadrv.devicearray", "DeviceNDArray"),
}


def library_name(value: object) -> LibraryName | None:
    """None for anything but an array of one of those libraries."""
    return next((name for name, kind in _ARRAY_TYPES.items() if is_of(value, *kind)), None)


def host_copy(value: Any, name: str) -> Array:
    """As `on_host`, for Numba's arrays and PyTorch's 8-bit floats too."""
    library = library_name(value)
    if library == "numba":
        value = value.copy_to_host()
    elif library == "torch" and (dtype := str(value.dtype).removeprefix("torch.")).startswith("float8"):
        bits = on_host(value.detach().view(sys.modules["torch"].uint8), name)
        value = bits.view(np.dtype(getattr(ml_dtypes, dtype)))
    return on_host(value, name)
