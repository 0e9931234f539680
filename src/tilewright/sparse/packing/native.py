"""The compiled passes over a whole matrix: packing, and the reference product."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.runtime.cpu import C_TYPES, end_openmp_threads, load_library
from tilewright.runtime.kernel import Array, read_source
from tilewright.sparse.matrix import Matrix

_SOURCE = Path(__file__).parent.parent / "kernels" / "host.c"
_WORTH_THREADS = 200_000


@cache
def _library(real: str) -> ctypes.CDLL:
    return load_library(read_source(_SOURCE), [f"-DREAL={real}"])


def call(name: str, matrix: Matrix, threads: int, *arguments: Array | int | None) -> int:
    """Calls a function of `host.c`. Each takes the matrix, a thread count, then pointers and ints."""

    def convert(argument: Array | int | None) -> Any:
        return ctypes.c_void_p(argument.ctypes.data) if isinstance(argument, np.ndarray) else argument

    if matrix.nnz + matrix.rows < _WORTH_THREADS:
        threads = 1
    leading = matrix.indptr, matrix.indices, matrix.values, matrix.rows, threads
    library = _library(C_TYPES[matrix.dtype.char])
    result = int(getattr(library, name)(*map(convert, (*leading, *arguments))))
    if threads > 1:
        end_openmp_threads(library)
    return result
