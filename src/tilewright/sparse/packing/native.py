"""Loads `host.c`, the compiled passes over a part of a matrix: packing, and the reference product."""

import ctypes
from functools import cache
from pathlib import Path

import numpy as np

from tilewright.core.program import Array
from tilewright.runtime.cpu import C_TYPES, load_library, with_team
from tilewright.runtime.sources import read_source

SOURCE = Path(__file__).parent / "host.c"
UNIT = 32
"""The alignment of tiles, in bytes, as in `format.h`."""


@cache
def _library(real: str) -> ctypes.CDLL:
    return with_team(load_library(read_source(SOURCE), [f"-DREAL={real}"]))


def ints(*numbers: int) -> Array:
    """A C struct of ints."""
    return np.array(numbers, np.int32)


def call(name: str, real: str, *arguments: Array | bytes | int | None) -> int:
    """Calls a function of `host.c`, compiled for the NumPy type code `real`. Arrays pass as pointers."""
    passed = (
        ctypes.c_void_p(each.ctypes.data) if isinstance(each, np.ndarray) else each for each in arguments
    )
    return int(getattr(_library(C_TYPES[real]), name)(*passed))
