"""Facts about the host: its processor, cores and memory."""

import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.runtime import affinity, cgroups

CACHE_LINE = 64
# For a job that needs less, asking how much memory is free would take longer than the job.
_MIN_CHECKED_BYTES = 16 << 20
# Where x86, POWER and RISC-V name the model.
_NAME_FIELDS = "model name", "cpu", "uarch"
_ARM_FIELDS = "CPU implementer", "CPU part", "CPU variant"


@cache
def processor() -> str:
    """The model, which stored times are filed under."""
    model = ""
    with suppress(OSError):
        if sys.platform == "darwin":
            model = subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
        else:
            model = model_in(Path("/proc/cpuinfo").read_text())
    return model or platform.processor() or platform.machine()


def model_in(cpuinfo: str) -> str:
    """The model that the text of /proc/cpuinfo describes. A chip with several kinds of core lists each."""
    models = set()
    for block in cpuinfo.split("\n\n"):
        fields = dict(re.findall(r"^(.+?)[ \t]*: (.*)$", block, re.MULTILINE))
        name = next((fields[key] for key in _NAME_FIELDS if key in fields), "")
        if "CPU part" in fields:
            # Arm cores have no name, or one that they all share.
            models.add(f"Arm [{'/'.join(fields[key] for key in _ARM_FIELDS if key in fields)}]")
        elif name:
            # Virtual machines give many generations one name; the numbers tell them apart.
            numbers = "/".join(fields[key] for key in ("cpu family", "model") if key in fields)
            models.add(f"{name} [{numbers}]" if numbers else name)
    return " + ".join(sorted(models))


def cores() -> int:
    """The cores that this process may use, or as many as its quota of processor time can keep busy."""
    return math.ceil(min(len(affinity.usable_cores()), cgroups.cpu_quota()))


def default_threads() -> int:
    """One a core, or fewer where OMP_NUM_THREADS says so."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(max(int(asked), 1), cores()) if asked.isdecimal() else cores()


def total_memory() -> int:
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit()))


def require_memory(nbytes: int, job: str) -> None:
    """Refuses a job that would only end in the kernel's out-of-memory killer."""
    if nbytes < _MIN_CHECKED_BYTES:
        return
    available = min(psutil.virtual_memory().available + psutil.swap_memory().free, cgroups.memory_left())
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
    block = make(nbytes + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + nbytes]
