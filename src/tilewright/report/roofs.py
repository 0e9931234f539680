"""The roofs of a roofline. They are measured on the device that the times belong to, or are not known."""

import platform
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.core.errors import Error
from tilewright.core.program import Launch
from tilewright.report.summary import KernelSummary
from tilewright.runtime import host
from tilewright.runtime.bandwidth import cache_bandwidth, read_bandwidth
from tilewright.runtime.cpu import C_TYPES
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import open_device
from tilewright.runtime.sources import read_kernel
from tilewright.runtime.timing import warm_clock

_KERNELS = Path(__file__).parent / "kernels"
RATE = 2.0**-20
_SAMPLES = 200
# The same memory measures up to this much faster by the best sample than by the median.
_CACHE_FACTOR = 1.2


@dataclass(frozen=True)
class Roofs:
    """Each is 0 if it is not known, and `lack` then says why."""

    bandwidth: float = 0.0
    """Bytes a second."""
    peak: float = 0.0
    """Operations a second."""
    lack: str = ""
    cache: float = 0.0
    """Bytes a second for data of the kernel's size, if a cache makes that more than the memory's."""


class Workload(NamedTuple):
    launch: Launch
    """A call adds an array, with a number for each thread."""
    threads: int
    flops: int


def roofs(summary: KernelSummary, identity: str) -> Roofs:
    if not summary.device:
        return Roofs(lack="the device was not recorded")
    if summary.threads > host.cores():
        return Roofs(lack=f"the times are from {summary.threads} threads, and this machine has fewer cores")
    try:
        device = open_device(summary.device, summary.threads or None)
        if device.info.identity != identity:
            return Roofs(lack=f"the times are from {identity}, and this machine has {device.info.identity}")
        bandwidth, cached = read_bandwidth(device), cache_bandwidth(device, int(summary.nbytes))
        known = partial(Roofs, bandwidth, cache=cached if cached > _CACHE_FACTOR * bandwidth else 0.0)
        if summary.arithmetic not in ("float32", "float64"):
            return known(
                lack="it is measured only for kernels that use ordinary float32 or float64 multiply-adds"
            )
        # Under another driver the kernel may reach only a small part of the peak.
        if device.info.kind != "cpu" and not device.info.capability:
            return known(lack="it is measured only on the CPU and on NVIDIA's GPUs")
        return known(_peak(device.info, summary.arithmetic))
    except Error as error:
        return Roofs(lack=str(error))


def workload(info: DeviceInfo, arithmetic: str) -> Workload:
    """About a millisecond of multiply-adds."""
    real = np.dtype(arithmetic)
    macros: dict[str, int | str] = {"REAL": C_TYPES[real.char], "REAL_BYTES": real.itemsize}
    if info.kind == "cpu":
        many_registers = info.vector_bytes == 64 or platform.machine() in ("aarch64", "arm64")
        chains, steps, threads = 24 if many_registers else 12, 1 << 18, info.units
        macros |= {"CHAINS": chains, "VECTOR_BYTES": info.vector_bytes}
        kernel = read_kernel(_KERNELS / "multiply_add.c", "grow", "fiiP", macros)
        launch, lanes = Launch(kernel, (RATE, steps, threads)), info.vector_bytes // real.itemsize
    else:
        chains, steps, threads = 8, 1 << 12, 32 * info.units * 256
        kernel = read_kernel(_KERNELS / "multiply_add.cu", "grow", "fiP", macros | {"CHAINS": chains})
        launch, lanes = Launch(kernel, (RATE, steps), threads // 256, 256), 1
    return Workload(launch, threads, 2 * threads * lanes * chains * steps)


@cache
def _peak(info: DeviceInfo, arithmetic: str) -> float:
    """From the fastest sample: whatever disturbs one can only lower it."""
    device = open_device(info.name, info.threads)
    launch, threads, flops = workload(info, arithmetic)
    program, sums = device.prepare([launch]), device.upload(np.zeros(threads, arithmetic))
    clock = warm_clock(partial(device.clock, lambda stream: program(stream, sums.handle)), 0.02)
    return flops / min(clock() for _ in range(_SAMPLES))
