"""The types of expressions, named as NumPy names them.

`index` is the type of loop variables and sizes. Its arithmetic is exact, so it may be rearranged freely, and
a back end gives it as many bits as it needs. The other integers wrap.
"""

from typing import Any

import ml_dtypes
import numpy as np

from tilewright.core.dtypes import DTYPES

INDEX = "index"
BOOL = "bool"
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
STORED = (BOOL, *INTEGERS, *FLOATS)

Number = int | float

ITEM_BYTES = {name: DTYPES[name].itemsize for name in STORED}
LIMITS = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGERS}
LIMITS |= {BOOL: (0, 1), INDEX: LIMITS["int64"]}


def float_limits(dtype: str) -> Any:
    """As `numpy.finfo`, which does not know bfloat16."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def converted(value: Number, dtype: str) -> Number:
    """The value as that type holds it: rounded, cut towards zero, or wrapped."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return float(np.dtype(dtype).type(value))
    if dtype == BOOL:
        return bool(value)
    low, high = LIMITS[dtype]
    return int(value) if dtype == INDEX else (int(value) - low) % (high - low + 1) + low
