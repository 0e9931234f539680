"""Holds the numbers of a call to their parameters' types."""

import math
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.errors import InputError
from tilewright.core.signature import (
    ScalarParameter,
)
from tilewright.runtime.arrays import require_untracked

# Every floating-point type holds this much.
_MAX_FLOAT16 = 65504.0


def integer_range(dtype: DType) -> tuple[int, int] | None:
    """Its least and greatest values, unless it is a floating-point type."""
    if dtype.numpy.kind in "fc":
        return None
    if dtype.numpy.kind == "i":
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, 1 if dtype.numpy.kind == "b" else (1 << dtype.bits) - 1


def checked_number(parameter: ScalarParameter, given: Any) -> Any:
    """As a Python number, which the parameter's type can hold."""
    name, dtype = parameter.name, parameter.dtype
    if type(given) is float and dtype.numpy.kind == "f" and abs(given) <= _MAX_FLOAT16:
        return given
    if limits := integer_range(dtype):
        if isinstance(given, Integral | np.bool_) and limits[0] <= int(given) <= limits[1]:
            return int(given)
        raise InputError(f"{name} must be an integer that fits {dtype}, not {given!r:.60}")
    is_complex = dtype.numpy.kind == "c"
    require_untracked(given, name)
    number = None
    if not isinstance(given, str | bytes) and (is_complex or not isinstance(given, np.complexfloating)):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            number = complex(given) if is_complex else float(given)
    if number is None:
        raise InputError(f"{name} must be a {'' if is_complex else 'real '}number, not {given!r:.60}")
    if any(float(np.finfo(dtype.numpy).max) < abs(part) < math.inf for part in (number.real, number.imag)):
        raise InputError(f"{name} is {dtype}, which cannot hold {given}")
    return number
