"""Loads `host.c`, the compiled passes over a part of a matrix: packing, and the reference product."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np

from tilewright.core.errors import Error
from tilewright.core.program import Array
from tilewright.runtime import affinity
from tilewright.runtime.cpu import C_TYPES, load_library, with_team
from tilewright.runtime.sources import read_source

SOURCE = Path(__file__).parent / "host.c"
UNIT = 32
"""The alignment of tiles, in bytes, as in `format.h`."""


@cache
def _libraries(real: str) -> list[ctypes.CDLL]:
    @cache
    def load(slices: int) -> ctypes.CDLL:
        return load_library(read_source(SOURCE), [f"-DREAL={real}", f"-DSLICES={slices}"])

    def load_early() -> None:
        """Any error comes again on the caller's thread."""
        affinity.unpin()
        with suppress(Error):
            load(1)

    # Not a pool, which refuses work once the main thread has ended.
    (helper := Thread(target=load_early, daemon=True)).start()
    first = with_team(load(0))
    helper.join()
    return [first, with_team(load(1))]


@cache
def _function(name: str, real: str) -> Any:
    return next(getattr(each, name) for each in _libraries(real) if hasattr(each, name))


def ints(*numbers: int) -> Array:
    """A C struct of ints."""
    return np.array(numbers, np.int32)


def call(name: str, real: str, *arguments: Array | bytes | int | None) -> int:
    """Calls a function of `host.c`, compiled for the NumPy type code `real`. Arrays pass as pointers."""
    passed = (
        ctypes.c_void_p(each.ctypes.data) if isinstance(each, np.ndarray) else each for each in arguments
    )
    return int(_function(name, C_TYPES[real])(*passed))
