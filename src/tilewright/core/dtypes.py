"""The one table of element types."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class DType:
    """An element type. Two are equal if their names are."""

    name: str
    """As NumPy and PyTorch spell it."""
    bits: int = field(compare=False)
    numpy: Any = field(default=None, compare=False, repr=False)
    """None for another library's type that NumPy lacks."""
    c_name: str = field(default="void", compare=False)
    struct_code: str = field(default="", compare=False)
    """For the `struct` module, if a kernel can take one by value."""
    short_name: str = field(default="", compare=False)
    """As users write it for dense and ragged products."""
    kernel_code: int = field(default=0, compare=False)
    """Its number in `runtime/kernels/types.h`."""

    @property
    def itemsize(self) -> int:
        """The bytes that an array gives an element."""
        return -(-self.bits // 8)

    def __str__(self) -> str:
        return self.name


def _row(scalar: Any, c_name: str, struct_code: str = "", short_name: str = "", code: int = 0) -> DType:
    dtype = np.dtype(scalar)
    return DType(dtype.name, 8 * dtype.itemsize, dtype, c_name, struct_code, short_name, code)


DTYPES = {
    each.name: each
    for each in [
        _row(np.bool_, "_Bool", "?"),
        _row(np.int8, "signed char", "b", "int8", 4),
        _row(np.uint8, "unsigned char", "B", "u8", 5),
        _row(np.int16, "short", "h"),
        _row(np.uint16, "unsigned short", "H"),
        _row(np.int32, "int", "i", "int32", 6),
        _row(np.uint32, "unsigned", "I"),
        _row(np.int64, "long long", "q", "int64", 7),
        _row(np.uint64, "unsigned long long", "Q"),
        _row(np.float16, "_Float16", "e", "fp16", 1),
        _row(ml_dtypes.bfloat16, "void", "", "bf16", 2),
        _row(ml_dtypes.float8_e4m3fn, "void", "", "fp8", 9),
        _row(np.float32, "float", "f", "fp32", 3),
        _row(np.float64, "double", "d", "fp64", 8),
        _row(np.complex64, "float _Complex"),
        _row(np.complex128, "double _Complex"),
    ]
}
BY_SHORT_NAME = {each.short_name: each for each in DTYPES.values() if each.short_name}
BY_STRUCT_CODE = {each.struct_code: each for each in DTYPES.values() if each.struct_code}


@cache
def dtype_of(dtype: Any) -> DType:
    """From a NumPy dtype or its name, or from a PyTorch dtype. Any type has one, a structured type too."""
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
        return DTYPES.get(name) or DType(name, 8 * dtype.itemsize)
    dtype = np.dtype(dtype)
    return DTYPES.get(str(dtype)) or DType(str(dtype), 8 * dtype.itemsize, dtype)
