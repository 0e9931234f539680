"""Runs CPU kernels on another library's OpenMP threads. `kernels/team.c` says why."""

import ctypes
import os
from functools import cached_property
from threading import get_ident
from typing import Any

from tilewright.runtime.cpu import symbol_address, team_library

_FUNCTIONS = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"


class BorrowedThreads:
    """Within it, this thread's kernels use the OpenMP that a loaded library links, if it links one."""

    def __init__(self, library: str) -> None:
        self._library, self._process = library, os.getpid()

    @cached_property
    def _fields(self) -> Any:
        """Those of `openmp` in team.c."""
        locate, library = team_library().openmp_fields, ctypes.CDLL(self._library)
        locate.restype = ctypes.c_void_p
        fields = (ctypes.c_size_t * (len(_FUNCTIONS) + 1)).from_address(locate())
        if os.getpid() == self._process and all(hasattr(library, name) for name in _FUNCTIONS):
            fields[:-1] = [symbol_address(getattr(library, name)) for name in _FUNCTIONS]
        return fields

    def __enter__(self) -> None:
        self._fields[-1] = get_ident()

    def __exit__(self, *error: object) -> None:
        self._fields[-1] = 0
