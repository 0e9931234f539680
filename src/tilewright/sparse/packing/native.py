"""The compiled passes over a part of a matrix: packing, and the reference product."""

import ctypes
import struct
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.cpu import C_TYPES, load_library, with_team
from tilewright.runtime.sources import read_source

if TYPE_CHECKING:
    from tilewright.sparse.packing.part import Part

SOURCE = Path(__file__).parent / "host.c"
UNIT = 32
"""From `format.h`."""
_WORTH_THREADS = 200_000


@cache
def _library(real: str) -> ctypes.CDLL:
    return with_team(load_library(read_source(SOURCE), [f"-DREAL={real}"]))


def ints(*numbers: int) -> Array:
    """A C struct of ints."""
    return np.array(numbers, np.int32)


def call(name: str, part: "Part", *arguments: Array | bytes | int | None) -> int:
    """Calls a function of `host.c`. Each takes the part, then pointers and ints."""

    def convert(argument: Array | bytes | int | None) -> Any:
        return ctypes.c_void_p(argument.ctypes.data) if isinstance(argument, np.ndarray) else argument

    threads = part.threads if len(part.indices) + part.segments >= _WORTH_THREADS else 1
    arrays = part.starts, part.lengths, part.targets, part.indices, part.values
    sizes = part.segments, part.columns, part.height * part.breadth, 1 + (part.values.dtype.kind == "c")
    described = struct.pack("5P5i0P", *(array.ctypes.data for array in arrays), *sizes, threads)
    library = _library(C_TYPES[part.values.dtype.char.lower()])
    return int(getattr(library, name)(described, *map(convert, arguments)))
