"""Which cores the process may use, whatever an OpenMP runtime has done to the calling thread.

With OMP_PROC_BIND or OMP_PLACES set, an OpenMP runtime pins the thread that loads it to one core, and every
thread and process that it then starts inherits that core. Importing PyTorch is enough. The runtime remembers
the cores that it found, as its "places", so we ask it for them.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from threadpoolctl import ThreadpoolController

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")


def openmp_pins_threads() -> bool:
    return any(name in os.environ for name in _BINDING_VARIABLES)


def usable_cores() -> frozenset[int]:
    if not _HAS_AFFINITY:
        return frozenset(range(os.cpu_count() or 1))
    own = frozenset(os.sched_getaffinity(0))
    return _before_binding(own) if openmp_pins_threads() else own


@cache
def _before_binding(own: frozenset[int]) -> frozenset[int]:
    """The cores of all of a runtime's places, if `own` is one of those places. Otherwise `own`."""
    # LLVM's runtime pins the caller when it is first asked anything.
    with restoring():
        for runtime in ThreadpoolController().select(user_api="openmp").lib_controllers:
            if own in (places := _places(runtime.dynlib)):
                return own.union(*places)
    return own


def _places(runtime: ctypes.CDLL) -> list[frozenset[int]]:
    places = []
    for place in range(runtime.omp_get_num_places() if hasattr(runtime, "omp_get_num_places") else 0):
        cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cores)
        places.append(frozenset(cores))
    return places


@contextmanager
def restoring() -> Iterator[None]:
    """Undoes whatever the block does to the calling thread's cores."""
    before = os.sched_getaffinity(0) if _HAS_AFFINITY else None
    try:
        yield
    finally:
        if before is not None and before != os.sched_getaffinity(0):
            os.sched_setaffinity(0, before)


@contextmanager
def unpinned() -> Iterator[None]:
    """Threads and processes that the block starts may run on all the usable cores."""
    with restoring():
        unpin()
        yield


def unpin() -> None:
    """Lets the calling thread, which must be one of our own, run on all the usable cores."""
    if _HAS_AFFINITY and (cores := usable_cores()) != os.sched_getaffinity(0):
        # The cores may have been taken from the process since the runtime saw them.
        with suppress(OSError):
            os.sched_setaffinity(0, cores)
