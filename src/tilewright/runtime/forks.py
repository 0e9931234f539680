"""What keeps a forked child, such as a DataLoader's worker, from waiting for threads that it does not have.

A fork copies only the calling thread. Locks that other threads held stay locked, and the thread pools of
OpenMP and of device drivers are gone while their libraries still count on them.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tilewright.core.errors import DeviceError

T = TypeVar("T")
# Linux's flag for a process that was forked and has not run a new program since.
_FORKED_WITHOUT_EXEC = 0x40

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_started_drivers: set[str] = set()
_inherited_drivers: set[str] = set()


def _forked_before_import() -> bool:
    with suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return False


is_child = _forked_before_import()
"""Whether this process is a fork of another."""


def lock() -> threading.Lock:
    """A lock that a forked child finds released."""
    _locks.add(made := threading.Lock())
    return made


def reentrant_lock() -> "threading.RLock":
    _locks.add(made := threading.RLock())
    return made


def driver_started(name: str) -> None:
    """Notes that children of this process will not be able to use that driver."""
    require_driver(name)
    _started_drivers.add(name)


def refuse_driver(name: str) -> None:
    """Raises, now and at every later use, since other code had started the driver before the fork."""
    _inherited_drivers.add(name)
    require_driver(name)


def require_driver(name: str) -> None:
    if name in _inherited_drivers:
        raise DeviceError(
            f"cannot use {name} in a forked process, because its parent had already started the driver; "
            "start the process with the 'spawn' method (for a DataLoader, multiprocessing_context='spawn') "
            "and make the operator there, or use an operator for the CPU"
        )


def off_the_forking_thread(work: Callable[[], T]) -> T:
    """Runs `work` on a thread that was started after the fork, which the caller's may be.

    GNU OpenMP keeps a pool for each calling thread. The forking thread's pool has lost its members, and any
    other thread gets a new one.
    """
    if is_child and threading.current_thread() is threading.main_thread():
        return _new_thread().submit(work).result()
    return work()


@cache
def _new_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


def _in_child() -> None:
    global is_child
    is_child = True
    _inherited_drivers.update(_started_drivers)
    _new_thread.cache_clear()
    for each in _locks:
        # The standard library resets its own locks in this way.
        each._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
