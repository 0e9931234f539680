"""Facts about the host: its processor, cores and memory."""

import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tilewright.errors import InputError
from tilewright.runtime.kernel import Array

_CACHE_LINE = 64


def processor() -> str:
    with suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        if "model name" in fields:
            # Virtual machines give many generations one name; the numbers tell them apart.
            numbers = "/".join(fields[key] for key in ("cpu family", "model") if key in fields)
            return f"{fields['model name']} [{numbers}]" if numbers else str(fields["model name"])
    return platform.processor() or platform.machine()


def cores() -> int:
    """The cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """One a core, or fewer where OMP_NUM_THREADS says so."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(max(int(asked), 1), cores()) if asked.isdecimal() else cores()


def total_memory() -> int:
    return psutil.virtual_memory().total


def require_memory(nbytes: int, job: str) -> None:
    """Refuses a job that would only end in the kernel's out-of-memory killer."""
    available = psutil.virtual_memory().available + psutil.swap_memory().free
    # A container's limit is not in those figures. The file reads "max" where there is none.
    with suppress(OSError, ValueError):
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if nbytes > available:
        raise InputError(
            f"{job} needs about {nbytes / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is available"
        )


def off_line_array(shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An empty array that starts 16 bytes into a cache line, as large ones of NumPy's do."""
    nbytes = int(np.prod(shape)) * dtype.itemsize
    return aligned_bytes(16 + nbytes)[16:].view(dtype).reshape(shape)


def aligned_bytes(nbytes: int, make: Callable[..., Array] = np.empty) -> Array:
    """Bytes that start on a cache line."""
    block = make(nbytes + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return block[start : start + nbytes]
