"""Measures how fast a device reads its memory, and its caches."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.core.integers import ceil_div
from tilewright.core.program import Array, Launch, Scratch
from tilewright.runtime import host
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.sources import PRELUDES, read_kernel
from tilewright.runtime.timing import time_in_turn, warm_clock

_MEBIBYTE = 1 << 20
_LOADS = 8
# A launch that rereads a buffer reads this much in all, so that the launch's own cost hardly counts.
_REREAD_BYTES = {"cpu": 64 * _MEBIBYTE, "opencl": 256 * _MEBIBYTE, "cuda": 1024 * _MEBIBYTE}
_REREAD_SAMPLES = 30
_measured: dict[DeviceInfo, float] = {}


def read_bandwidth(device: Device) -> float:
    """Bytes a second, over a buffer that is far larger than the caches. Measured once a process."""
    info = device.info
    if info not in _measured:
        _measured[info] = _measure(device)
    return _measured[info]


def _uncached_bytes(info: DeviceInfo) -> int:
    return min(512, info.memory // 8 // _MEBIBYTE) * _MEBIBYTE


def _measure(device: Device) -> float:
    nbytes = _uncached_bytes(device.info)
    return (
        nbytes / time_in_turn([partial(device.clock, device.prepare([sweep(device.info, nbytes)]))], 0.1)[0]
    )


def sweep(info: DeviceInfo, nbytes: int) -> Launch:
    """Reads a buffer of its own, of so many bytes rounded up to mebibytes."""
    nbytes += -nbytes % _MEBIBYTE
    data = _random_bytes(nbytes)
    if info.kind == "cpu":
        kernel = read_kernel(PRELUDES / "bandwidth.c", "read_all", "PPii", {})
        return Launch(kernel, (data, Scratch(4), nbytes // 64, info.units))
    macros: dict[str, int | str] = {"REAL": "float", "REAL_BYTES": 4, "LOADS": _LOADS}
    kernel = read_kernel(PRELUDES / "bandwidth.cu", "read_all", "PP", macros)
    return Launch(kernel, (data, Scratch(4)), nbytes // (16 * 256 * _LOADS), 256)


def _random_bytes(nbytes: int) -> Array:
    """Whole mebibytes, with no word 0. Memory that compresses or was never touched would read faster."""
    data = host.aligned_bytes(nbytes + -nbytes % _MEBIBYTE)
    words = data.view(np.uint32).reshape(-1, _MEBIBYTE // 4)
    words[:] = np.random.default_rng(0).integers(1, 1 << 32, words.shape[1], np.uint32)
    return data


class Rereading(NamedTuple):
    launch: Launch
    """A call adds the buffer, a flag, and a number that sets the flag if the kernel comes across it."""
    nbytes: int
    """Of the buffer."""
    passes: int


def rereading(info: DeviceInfo, nbytes: int) -> Rereading:
    """Reads a buffer of about so many bytes over and over. Sizes round down, to stay in the same cache."""
    if info.kind == "cpu":
        unit = 4 * info.vector_bytes * info.units
        # A shorter loop would spend its time on branches.
        count = max(nbytes // unit, 16)
    else:
        unit = 16 * 256 * _LOADS
        # A smaller buffer would not reach every slice of the cache evenly.
        count = max(nbytes, _MEBIBYTE) // unit
    passes = ceil_div(_REREAD_BYTES[info.kind], count * unit)
    if info.kind == "cpu":
        kernel = read_kernel(PRELUDES / "reread.c", "reread", "iiiPPI", {"VECTOR_BYTES": info.vector_bytes})
        return Rereading(Launch(kernel, (count, passes, info.units)), count * unit, passes)
    macros: dict[str, int | str] = {"REAL": "float", "REAL_BYTES": 4, "LOADS": _LOADS}
    kernel = read_kernel(PRELUDES / "reread.cu", "reread", "iPPI", macros)
    return Rereading(Launch(kernel, (count,), count * passes, 256), count * unit, passes)


def cache_bandwidth(device: Device, nbytes: int) -> float:
    """Bytes a second, for a working set of this size that is read repeatedly. 0 if no cache could hold it.

    It is from the fastest sample: whatever disturbs one can only lower it.
    """
    if nbytes >= _uncached_bytes(device.info):
        return 0.0
    launch, size, passes = rereading(device.info, nbytes)
    program, data, found = device.prepare([launch]), device.upload(_random_bytes(size)), device.zeros(4)
    clock = warm_clock(
        partial(device.clock, lambda stream: program(stream, data.handle, found.handle, 0)), 0.02
    )
    return size * passes / min(clock() for _ in range(_REREAD_SAMPLES))
