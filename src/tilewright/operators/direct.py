"""The short way from two NumPy vectors to a CPU kernel. `direct.c` does the work."""

import ctypes
import struct
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.runtime.cpu import C_TYPES, CpuProgram, load_library, symbol_address
from tilewright.runtime.kernel import read_source

# In the order of the table in direct.c.
_PYTHON_API = (
    "PyObject_GetBuffer",
    "PyBuffer_Release",
    "PyErr_Clear",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBytes_AsString",
    "PyFloat_AsDouble",
    "PyBool_FromLong",
)
_bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@cache
def _method(code: str) -> int | None:
    library = load_library(read_source(Path(__file__).with_suffix(".c")), [f"-DREAL={C_TYPES[code]}"])
    table = (ctypes.c_void_p * len(_PYTHON_API)).in_dll(library, "python")
    table[:] = [symbol_address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_API]
    return symbol_address(library.method)


class Direct(threading.local):
    """`product(x, y, alpha, beta)` is true if it ran. Each thread's has that thread's scratch."""

    def __init__(self, program: CpuProgram, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        [(kernel, _, leading)] = program.steps
        padded = struct.pack(f"{len(leading)}s0P", leading)
        plan = struct.pack("P3n", symbol_address(kernel), *shape, len(padded)) + padded
        self.product = _bind(_method(dtype.char), plan, None)
