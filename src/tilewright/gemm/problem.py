"""What is to be multiplied: three sizes, and each operand's type and layout."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.errors import InputError

MAX_SIZE = 1 << 30
DTYPES: dict[str, np.dtype[Any]] = {
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp32": np.dtype(np.float32),
}
LAYOUTS = {"row": "RowMajor", "column": "ColumnMajor"}
"""Each with its spelling in a description."""
_DTYPE_NAMES = {"half": "fp16", "float": "fp32", **{dtype.name: name for name, dtype in DTYPES.items()}}
_LAYOUT_NAMES = {"col": "column", **{long.lower(): name for name, long in LAYOUTS.items()}}


def dtype_named(text: object) -> str:
    name = str(text).strip().lower()
    if (name := _DTYPE_NAMES.get(name, name)) not in DTYPES:
        raise InputError(f"unknown dtype {text!r}; use one of {', '.join(DTYPES)}")
    return name


def layout_named(text: object) -> str:
    name = str(text).strip().lower().replace("_", "")
    if (name := _LAYOUT_NAMES.get(name, name)) not in LAYOUTS:
        raise InputError(f"unknown layout {text!r}; use one of {', '.join(LAYOUTS)}")
    return name


def whole_number(value: object, name: str, least: int = 1, most: int = MAX_SIZE) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class Operand:
    dtype: str
    layout: str

    @classmethod
    def parse(cls, text: object, name: str) -> "Operand":
        if not isinstance(text, str) or text.count(":") != 1:
            raise InputError(f"{name} must be dtype:layout, such as fp16:row, not {text!r}")
        dtype, layout = text.split(":")
        return cls(dtype_named(dtype), layout_named(layout))

    def __str__(self) -> str:
        return f"{self.dtype}:{self.layout}"

    @property
    def numpy(self) -> np.dtype[Any]:
        return DTYPES[self.dtype]

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def by_row(self) -> bool:
        return self.layout == "row"

    @property
    def transposed(self) -> "Operand":
        return Operand(self.dtype, "column" if self.by_row else "row")


Operands = tuple[Operand, Operand, Operand]


@dataclass(frozen=True)
class Problem:
    """C (m x n) = A (m x k) B (k x n), summed in float32. Each matrix is contiguous in its layout."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand

    def __post_init__(self) -> None:
        for name in "mnk":
            object.__setattr__(self, name, whole_number(getattr(self, name), name))
        if self.a.dtype != self.b.dtype or self.c.dtype not in (self.a.dtype, "fp32"):
            raise InputError(
                f"cannot multiply {self.a.dtype} by {self.b.dtype} into {self.c.dtype}; "
                "A and B must have one dtype, and C that or fp32"
            )

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}, {self.a} by {self.b} into {self.c}"

    @property
    def operands(self) -> Operands:
        return self.a, self.b, self.c

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        return (self.m, self.k), (self.k, self.n), (self.m, self.n)

    @property
    def stored_shapes(self) -> tuple[tuple[int, int], ...]:
        """Of A, B and C as they lie in memory: the count of lines, and the length of one."""
        pairs = zip(self.operands, self.shapes, strict=True)
        return tuple(shape if operand.by_row else (shape[1], shape[0]) for operand, shape in pairs)

    @property
    def nbytes(self) -> tuple[int, ...]:
        pairs = zip(self.operands, self.shapes, strict=True)
        return tuple(operand.itemsize * rows * columns for operand, (rows, columns) in pairs)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def transposed(self) -> "Problem":
        """The same product on the same memory, as C' = B' A'."""
        return Problem(self.n, self.m, self.k, self.b.transposed, self.a.transposed, self.c.transposed)
