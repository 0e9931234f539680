"""A matrix's element type and its layout, and where those put each element."""

import math
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilewright.core.errors import InputError

MAX_SIZE = 1 << 30
MAX_BLOCK = 1 << 12
DTYPES: dict[str, np.dtype[Any]] = {
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp32": np.dtype(np.float32),
    "int8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "int32": np.dtype(np.int32),
}
FLOATS, BYTES = ("fp16", "bf16", "fp32"), ("int8", "u8")
EXTREMES = {"int8": -128, "u8": 255}
"""The value of each 8-bit type that is furthest from zero."""


class _Order(NamedTuple):
    spelling: str
    """In a description."""
    by_row: bool
    transposed: str


LAYOUTS = {
    "row": _Order("RowMajor", True, "column"),
    "column": _Order("ColumnMajor", False, "row"),
    "zN": _Order("zN", True, "nZ"),
    "nZ": _Order("nZ", False, "zN"),
    "zZ": _Order("zZ", True, "nN"),
    "nN": _Order("nN", False, "zZ"),
    "padding_row_major": _Order("PaddingRowMajor", True, "padding_column_major"),
    "padding_column_major": _Order("PaddingColumnMajor", False, "padding_row_major"),
}
DEFAULT_BLOCK = 64, 64
_FRACTAL_LINES, _FRACTAL_BYTES = 16, 32
_DTYPE_NAMES = {"half": "fp16", "float": "fp32", **{dtype.name: name for name, dtype in DTYPES.items()}}
_LAYOUT_NAMES = {"col": "column", **{order.spelling.lower(): name for name, order in LAYOUTS.items()}}
_WITH_BLOCK = re.compile(r"(.*?)[:_ ]*([0-9]{1,9})[xX]([0-9]{1,9})")

Shape = tuple[int, int]


def dtype_named(text: object) -> str:
    name = str(text).strip().lower()
    if (name := _DTYPE_NAMES.get(name, name)) not in DTYPES:
        raise InputError(f"unknown dtype {text!r}; use one of {', '.join(DTYPES)}")
    return name


def layout_named(text: object) -> str:
    typed = str(text).strip()
    if typed in ("NZ", "ZN", "Nz", "Zn"):
        raise InputError(
            f"the layout {typed!r} could be zN or nZ; write the order inside a block first, and small"
        )
    name = typed.lower().replace("_", "")
    if (name := _LAYOUT_NAMES.get(name, name)) not in LAYOUTS:
        raise InputError(f"unknown layout {text!r}; use one of {', '.join(LAYOUTS)}")
    return name


def whole_number(value: object, name: str, least: int = 1, most: int = MAX_SIZE) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def two_sizes(pair: Any, name: str, least: int = 1, most: int = MAX_SIZE) -> Shape:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"{name} must be two sizes, not {pair!r}")
    first, second = (whole_number(each, f"each size in {name}", least, most) for each in pair)
    return first, second


class Storage(NamedTuple):
    """A matrix as `lines` of `length` elements, in blocks of `group` lines by `piece` elements.

    Element `along` of `line` is at
    `line // group * group_stride + along // piece * piece_stride + line % group * piece + along % piece`.
    With no blocks a group is one line, and a piece is all of it.
    """

    lines: int
    length: int
    group: int
    piece: int
    group_stride: int
    piece_stride: int
    shape: tuple[int, ...]
    """Of the contiguous array that holds it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Operand:
    dtype: str
    layout: str
    block: Shape | None = None
    """The rows and columns of a block, in the layouts that leave them to the caller."""

    @classmethod
    def parse(cls, text: object, name: str, block: object = None) -> "Operand":
        if not isinstance(text, str) or ":" not in text:
            raise InputError(f"{name} must be dtype:layout, such as fp16:row, not {text!r}")
        dtype, layout = text.split(":", 1)
        return cls.of(dtype_named(dtype), layout, block)

    @classmethod
    def of(cls, dtype: str, layout: object, block: object = None) -> "Operand":
        """The layout may end in a block, such as `:32x64`, which goes before `block`."""
        match = _WITH_BLOCK.fullmatch(str(layout).strip())
        name = layout_named(match[1] if match else layout)
        if name.startswith("padding"):
            sizes = (int(match[2]), int(match[3])) if match else DEFAULT_BLOCK if block is None else block
            return cls(dtype, name, two_sizes(sizes, "a block", most=MAX_BLOCK))
        if match:
            raise InputError(f"the layout {name} takes no block; the two padding layouts do")
        return cls(dtype, name)

    def __str__(self) -> str:
        return f"{self.dtype}:{self.layout}" + ("" if self.block is None else ":{}x{}".format(*self.block))

    @property
    def spelling(self) -> str:
        """In a description."""
        return f"{self.dtype}x{LAYOUTS[self.layout].spelling}" + "x".join(map(str, self.block or ()))

    @property
    def numpy(self) -> np.dtype[Any]:
        return DTYPES[self.dtype]

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def by_row(self) -> bool:
        """Whether its lines are rows: neighbours in memory are neighbours in a row."""
        return LAYOUTS[self.layout].by_row

    @property
    def blocked(self) -> bool:
        return self.layout not in ("row", "column")

    @property
    def pieces_first(self) -> bool:
        """Whether all the lines' first pieces come before any second piece."""
        return self.layout in ("zN", "nZ")

    @property
    def transposed(self) -> "Operand":
        return Operand(self.dtype, LAYOUTS[self.layout].transposed, self.block and self.block[::-1])

    def storage(self, shape: Shape) -> Storage:
        lines, length = shape if self.by_row else shape[::-1]
        if not self.blocked:
            return Storage(lines, length, 1, length, length, length, (lines, length))
        group, piece = _FRACTAL_LINES, _FRACTAL_BYTES // self.itemsize
        if self.block:
            group, piece = self.block if self.by_row else self.block[::-1]
        groups, pieces, size = -(-lines // group), -(-length // piece), group * piece
        if self.pieces_first:
            return Storage(lines, length, group, piece, size, groups * size, (pieces, groups, group, piece))
        return Storage(lines, length, group, piece, pieces * size, size, (groups, pieces, group, piece))


Operands = tuple[Operand, Operand, Operand]
