"""Array exchange: how to reach the memory of NumPy, PyTorch, CuPy and PyOpenCL arrays without a copy.

None of those libraries is imported here; one that made an array has been imported already.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.runtime.arrays.library import Library, Shape
from tilewright.runtime.arrays.of_cupy import CupyArrays
from tilewright.runtime.arrays.of_numpy import NumpyArrays
from tilewright.runtime.arrays.of_opencl import OpenclArrays
from tilewright.runtime.arrays.of_torch import GradientNeeded, TorchArrays, require_untracked
from tilewright.runtime.device import DeviceInfo

__all__ = [
    "GradientNeeded",
    "Library",
    "NumpyArrays",
    "OpenclArrays",
    "Shape",
    "TorchArrays",
    "adopt",
    "is_array",
    "is_of",
    "kind_of",
    "library_of",
    "require_untracked",
]

_DLPACK_CUDA = 2
_LIBRARIES: list[tuple[str, str, type[Library]]] = [
    ("numpy", "ndarray", NumpyArrays),
    ("torch", "Tensor", TorchArrays),
    ("cupy", "ndarray", CupyArrays),
    ("pyopencl.array", "Array", OpenclArrays),
]


def is_of(value: Any, module: str, kind: str) -> bool:
    """`isinstance` for a class of another library, which this does not import."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def library_of(array: Any, device: DeviceInfo, dtype: np.dtype[Any]) -> Library | None:
    if is_of(array, "numpy.ma", "MaskedArray"):
        raise InputError(
            "a masked array is unsupported, since its mask would be ignored; pass array.filled(0)"
        )
    library = _library_class(array)
    return library(device, dtype) if library else None


def is_array(array: Any) -> bool:
    """Whether it is of one of these libraries."""
    return _library_class(array) is not None


def _library_class(array: Any) -> type[Library] | None:
    for module, name, library in _LIBRARIES:
        if is_of(array, module, name):
            return library
    return None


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
