"""The arguments that a user gives a kernel: arrays of any library, and numbers."""

import struct
from collections.abc import Sequence
from itertools import combinations
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.core.dtypes import dtype_of
from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.custom.declaration import Parameter
from tilewright.runtime.arrays import to_host

HostArgument = Array | np.generic


def code_of(argument: HostArgument) -> str:
    """As a `Kernel`'s signature has it."""
    return "P" if isinstance(argument, np.ndarray) else dtype_of(argument.dtype).struct_code


def on_host(value: Any, name: str) -> Array:
    """A NumPy array of the same values, which may be the caller's own."""
    array = to_host(value, name)
    if array.dtype.hasobject or array.dtype.kind in "SUTMm" or not array.dtype.isnative:
        raise InputError(
            f"{name} must be an array of numbers in this machine's byte order, not {value!r:.60}"
        )
    return array


def labels(count: int, names: Sequence[str]) -> list[str]:
    """What messages call the arguments. `names` is empty if they are not known."""
    return [f"argument {place}" + (f" ({names[place]})" if names else "") for place in range(count)]


def taken(args: Any, parameters: Sequence[Parameter] | None, entry: str) -> list[HostArgument]:
    """Held to the kernel's declaration. An array that is given twice stays one array."""
    if not isinstance(args, list | tuple):
        raise InputError(f"args must be a list of arrays and numbers, not {args!r:.60}")
    names = [each.name for each in parameters or ()]
    if parameters is not None and len(names) != len(args):
        raise InputError(
            f"{entry} takes {len(names)} arguments ({', '.join(names)}), and args has {len(args)}"
        )
    arrays: dict[int, Array] = {}
    found: list[HostArgument] = []
    for place, (given, name) in enumerate(zip(args, labels(len(args), names), strict=True)):
        parameter = parameters[place] if parameters else None
        if isinstance(given, Real | np.generic):
            found.append(scalar(given, name, parameter))
            continue
        if isinstance(given, list | tuple):
            raise InputError(f"{name} is a {type(given).__name__}, which has no dtype; pass a NumPy array")
        if id(given) not in arrays:
            arrays[id(given)] = on_host(given, name)
        found.append(_checked(arrays[id(given)], name, parameter))
    if any(a is not b and np.may_share_memory(a, b) for a, b in combinations(arrays.values(), 2)):
        raise InputError("two of the arrays overlap; pass one array twice, or arrays that are apart")
    return found


def scalar(given: Any, name: str, parameter: Parameter | None) -> np.generic:
    """In the type that the kernel declares, since a GPU would read any other as garbage."""
    if parameter and parameter.is_pointer:
        raise InputError(f"{name} is a pointer, and was given the number {given}")
    dtype = parameter.dtype if parameter else None
    if dtype is None and not isinstance(given, np.generic):
        raise InputError(f"{name} has a type that is not known; pass such as np.int32(1) or np.float32(1)")
    dtype = given.dtype if dtype is None else dtype
    if not dtype_of(dtype).struct_code or not isinstance(given, Real | np.bool_):
        raise InputError(f"{name} must be a real number of 64 bits or fewer, not {given!r:.60}")
    try:
        number = int(given) if isinstance(given, Integral | np.bool_) else float(given)
        struct.pack(f"={dtype_of(dtype).struct_code}", number)
    except (struct.error, OverflowError):
        raise InputError(f"{name} is {dtype}, which cannot hold {given}") from None
    converted: np.generic = dtype.type(number)
    return converted


def _checked(array: Array, name: str, parameter: Parameter | None) -> Array:
    if parameter and parameter.is_pointer is False:
        raise InputError(f"{name} is a number, and was given an array")
    if not array.flags.c_contiguous:
        raise InputError(f"{name} is not contiguous in row-major order; pass np.ascontiguousarray of it")
    wanted = parameter.dtype if parameter else None
    given = np.finfo(array.dtype).dtype if array.dtype.kind == "c" else array.dtype
    # Kernels read bytes, structures and the bits of floats through integer pointers on purpose.
    if wanted is None or wanted.itemsize == 1 or given.names:
        return array
    narrower = given.kind in "iu" and 1 < given.itemsize < wanted.itemsize
    if given != wanted if wanted.kind == "f" else given.itemsize > wanted.itemsize or narrower:
        raise InputError(f"{name} is an array of {array.dtype}, and the kernel declares {wanted}; convert it")
    return array
