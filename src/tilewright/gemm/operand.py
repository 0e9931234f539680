"""A matrix's element type and its layout, and where those put each element."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.dtypes import BY_SHORT_NAME
from tilewright.core.errors import InputError
from tilewright.core.integers import ceil_div

MAX_SIZE = 1 << 30
DTYPES: dict[str, np.dtype[Any]] = {
    name: BY_SHORT_NAME[name].numpy for name in ("fp16", "bf16", "fp32", "fp8", "int8", "u8", "int32")
}
FLOATS, BYTES = ("fp16", "bf16", "fp32"), ("int8", "u8")
QUANTIZED_LAYOUTS, WEIGHT_GROUPS = ("symmetric", "asymmetric"), (32, 64, 128)
EXTREMES = {"int8": -128, "u8": 255}
"""The value of each 8-bit type that is furthest from zero."""


_TRANSPOSE_OF = {"row": "column", "zN": "nZ", "zZ": "nN", "padding_row_major": "padding_column_major"}
"""Each layout whose lines are rows, with the layout that reads the same memory as the transpose."""
_TRANSPOSED = _TRANSPOSE_OF | {by_column: by_row for by_row, by_column in _TRANSPOSE_OF.items()}
_FRACTAL_LINES, _FRACTAL_BYTES = 16, 32

Shape = tuple[int, int]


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
    group: int = 0
    """For quantized weights, the elements along k that share a scale. A problem holds those as `weights`."""

    def __str__(self) -> str:
        if self.group:
            return f"{self.dtype}:{self.layout}:{self.group}"
        return f"{self.dtype}:{self.layout}" + ("" if self.block is None else ":{}x{}".format(*self.block))

    @property
    def numpy(self) -> np.dtype[Any]:
        return DTYPES[self.dtype]

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def by_row(self) -> bool:
        """Whether its lines are rows: neighbours in memory are neighbours in a row."""
        return self.layout in _TRANSPOSE_OF

    @property
    def blocked(self) -> bool:
        return self.layout not in ("row", "column")

    @property
    def pieces_first(self) -> bool:
        """Whether all the lines' first pieces come before any second piece."""
        return self.layout in ("zN", "nZ")

    @property
    def transposed(self) -> "Operand":
        return Operand(self.dtype, _TRANSPOSED[self.layout], self.block and self.block[::-1])

    def storage(self, shape: Shape) -> Storage:
        lines, length = shape if self.by_row else shape[::-1]
        if not self.blocked:
            return Storage(lines, length, 1, length, length, length, (lines, length))
        group, piece = _FRACTAL_LINES, _FRACTAL_BYTES // self.itemsize
        if self.block:
            group, piece = self.block if self.by_row else self.block[::-1]
        groups, pieces, size = ceil_div(lines, group), ceil_div(length, piece), group * piece
        if self.pieces_first:
            return Storage(lines, length, group, piece, size, groups * size, (pieces, groups, group, piece))
        return Storage(lines, length, group, piece, pieces * size, size, (groups, pieces, group, piece))


Operands = tuple[Operand, Operand, Operand]


def default_dtypes(a: str | None, b: str | None, c: str | None, scaled: bool) -> tuple[str, str, str]:
    """The dtypes of A, B and C that go with those that a user gave. `scaled` says that C is a float."""
    if a in FLOATS and b not in (None, *FLOATS):
        return str(a), str(b), str(a)
    if scaled or c == "int32" or (a or b) in (*BYTES, "fp8"):
        dtype = "int8" if a in FLOATS and not b else b or a or "int8"
        return a or dtype, dtype, str(a) if a in FLOATS else "fp16" if scaled or dtype == "fp8" else "int32"
    # A float32 result says nothing of the inputs.
    dtype = a or b or (c if c != "fp32" else None) or "fp16"
    return dtype, dtype, dtype
