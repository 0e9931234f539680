"""C functions as Python builtins, which cost a fraction of a call through ctypes. See `builtin.h`."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.runtime.cpu import load_library, symbol_address
from tilewright.runtime.sources import read_source

# In the order of the table in builtin.h.
_PYTHON_API = (
    "PyObject_GetBuffer",
    "PyBuffer_Release",
    "PyErr_Clear",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBytes_AsString",
    "PyFloat_AsDouble",
    "PyBool_FromLong",
    "PyLong_AsVoidPtr",
)
_bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@cache
def _method(path: Path, flags: tuple[str, ...]) -> int | None:
    library = load_library(read_source(path), flags)
    table = (ctypes.c_void_p * len(_PYTHON_API)).in_dll(library, "python")
    table[:] = [symbol_address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_API]
    return symbol_address(library.method)


def builtin(path: Path, plan: bytes, *flags: str) -> Callable[..., Any]:
    """The file's function, with `plan` as its self."""
    function: Callable[..., Any] = _bind(_method(path, flags), plan, None)
    return function
