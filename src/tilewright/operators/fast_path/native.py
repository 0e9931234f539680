"""Loads `fast_path.c`, and packs the plans that it reads."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.runtime.cpu import load_library, symbol_address
from tilewright.runtime.device import NativeStep
from tilewright.runtime.sources import read_source

# In the order of the table in fast_path.c.
_PYTHON_API = """
    PyTuple_GetItem PyTuple_Size PyTuple_New PyTuple_SetItem PyDict_GetItem PyBytes_FromStringAndSize
    PyBytes_AsString PyLong_AsLongLong PyLong_FromLongLong PyComplex_RealAsDouble PyComplex_ImagAsDouble
    PyObject_GetAttr PyObject_CallNoArgs PyObject_CallFunctionObjArgs Py_IncRef Py_DecRef PyErr_Occurred
    PyErr_Clear PyEval_SaveThread PyEval_RestoreThread
""".split()  # noqa: SIM905


@cache
def _library() -> ctypes.CDLL:
    source = read_source(Path(__file__).with_name("fast_path.c"))
    library = load_library(source, [f"-DOBJECT_BYTES={object.__basicsize__}"])
    functions = [symbol_address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_API]
    table = (ctypes.c_void_p * (len(functions) + 3)).in_dll(library, "python")
    table[:] = [*functions, id(None), id(NotImplemented), id(False)]
    return library


def builtin(name: str, state: object) -> Callable[[Any], Any]:
    """A C function as a Python builtin, which costs a fraction of a call through ctypes."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    method = symbol_address(getattr(_library(), f"{name}_method"))
    function: Callable[[Any], Any] = make(("PyCFunction_NewEx", ctypes.pythonapi))(method, state, None)
    return function


def pack(
    steps: Sequence[NativeStep],
    ranges: Sequence[Sequence[int]] = (),
    pairs: Sequence[Sequence[int]] = (),
    patches: Sequence[Sequence[Sequence[int]]] = (),
    changed: Sequence[int] = (),
    result: int | None = None,
    like: int = 0,
) -> bytes:
    """The `plan_t` of `fast_path.c`. `patches` has those of each step, from the start of its request."""
    requests, placed, all_patches = bytearray(), [], []
    for step, own in zip(steps, patches or [()] * len(steps), strict=True):
        placed.append((step.function, len(requests), step.has_status))
        all_patches += [(offset + len(requests), *rest) for offset, *rest in own]
        requests += step.request + bytes(-len(step.request) % 8)
    counts = len(ranges), len(pairs), len(all_patches), len(changed), len(steps), len(requests)
    rows = (*counts, -1 if result is None else result, like), *ranges, *pairs, *all_patches, changed, *placed
    words = [word for row in rows for word in row]
    return struct.pack(f"{len(words)}q", *words) + requests


@cache
def runner() -> Callable[[bytes], int]:
    """Runs what `pack` made of steps alone.

    It returns 0, or a status plus 2^32 times the step that gave it.
    """
    return builtin("run", None)
