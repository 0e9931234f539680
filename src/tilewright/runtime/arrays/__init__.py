"""Array exchange: how to reach the memory of NumPy, PyTorch, CuPy and PyOpenCL arrays without a copy.

None of those libraries is imported here; one that made an array has been imported already.
"""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from numbers import Number
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime.arrays.library import Library, View
from tilewright.runtime.arrays.of_cupy import CupyArrays
from tilewright.runtime.arrays.of_numpy import NumpyArrays
from tilewright.runtime.arrays.of_opencl import OpenclArrays
from tilewright.runtime.arrays.of_torch import GradientNeeded, TorchArrays, require_untracked

__all__ = [
    "GradientNeeded",
    "Library",
    "View",
    "adopt",
    "as_array",
    "is_array",
    "is_of",
    "library_of",
    "require_untracked",
    "returned_as",
    "to_host",
]

_DLPACK_CUDA = 2
_TYPES_KEPT = 256
_LIBRARIES: list[tuple[str, str, type[Library]]] = [
    ("numpy", "ndarray", NumpyArrays),
    ("torch", "Tensor", TorchArrays),
    ("cupy", "ndarray", CupyArrays),
    ("pyopencl.array", "Array", OpenclArrays),
]
_UNUSABLE = BufferError, ImportError, RuntimeError, TypeError, ValueError


def is_of(value: Any, module: str, kind: str) -> bool:
    """`isinstance` for a class of another library, which this does not import."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def library_of(array: Any) -> Library | None:
    """An array type of our own names its library in the class attribute `_tilewright_library`."""
    kind: Any = type(array)
    return getattr(kind, "_tilewright_library", None) or _library_for(kind)


def is_array(array: Any) -> bool:
    """Whether it is of one of those four libraries."""
    kind: Any = type(array)
    return _library_for(kind) is not None


@lru_cache(_TYPES_KEPT)
def _library_for(kind: type) -> Library | None:
    for module, name, library in _LIBRARIES:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return _only(library)
    return None


@cache
def _only(library: Callable[[], Library]) -> Library:
    return library()


def to_host(array: Any, name: str) -> Array:
    """The numbers of any array or nested list in NumPy, copied only if they are elsewhere."""
    try:
        library = library_of(array)
        return library.to_host(array) if library else np.asarray(array)
    except _UNUSABLE as error:
        raise InputError(f"{name} cannot be read as an array of numbers: {error}") from error


def adopt(array: Any, name: str, written: bool = False) -> Any:
    """Any other array as a view in a library that we know."""
    ways: list[Callable[[Any], Any]] = [lambda array: np.asarray(array, copy=False if written else None)]
    failure = None
    try:
        if hasattr(array, "__dlpack_device__"):
            # NumPy and CuPy take no bfloat16 through DLPack.
            through_torch = [_from_dlpack("torch")] if find_spec("torch") else []
            if array.__dlpack_device__()[0] != _DLPACK_CUDA:
                ways = [np.from_dlpack, *(ways if hasattr(array, "__array__") else through_torch)]
            else:
                ways = [_from_dlpack("cupy"), *through_torch]
    except _UNUSABLE as error:
        ways, failure = [], error
    for way in ways:
        try:
            return way(array)
        except _UNUSABLE as error:
            failure = error
    raise InputError(
        f"{name} is a {type(array).__name__} whose memory cannot be used: {failure}"
    ) from failure


def as_array(given: Any, name: str) -> Any:
    """Itself if it is of a library that we know, and else adopted."""
    if library_of(given):
        return given
    if given is None or isinstance(given, Number | str):
        raise InputError(f"{name} must be an array, not {given!r:.60}")
    return adopt(given, name)


def _from_dlpack(module: str) -> Callable[[Any], Any]:
    return lambda array: import_module(module).from_dlpack(array)


def returned_as(given: Any, result: Any) -> Any:
    """A result in the library of an array that was adopted, if that has a namespace to make one with."""
    if is_array(given) or not hasattr(given, "__array_namespace__"):
        return result
    space = given.__array_namespace__()
    if isinstance(result, np.ndarray) and result.dtype.kind == "V":
        return space.asarray(result, device=given.device)
    return space.from_dlpack(result)
