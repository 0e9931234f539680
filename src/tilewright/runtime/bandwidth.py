"""Measures how fast a device reads its memory."""

from functools import partial

import numpy as np

from tilewright.core.program import Launch, Scratch
from tilewright.runtime import host
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.sources import PRELUDES, read_kernel
from tilewright.runtime.timing import time_in_turn

_MEBIBYTE = 1 << 20
_LOADS = 8
_measured: dict[DeviceInfo, float] = {}


def read_bandwidth(device: Device) -> float:
    """Bytes a second, over a buffer that is far larger than the caches. Measured once a process."""
    info = device.info
    if info not in _measured:
        _measured[info] = _measure(device)
    return _measured[info]


def _measure(device: Device) -> float:
    nbytes = min(512, device.info.memory // 8 // _MEBIBYTE) * _MEBIBYTE
    return (
        nbytes / time_in_turn([partial(device.clock, device.prepare([sweep(device.info, nbytes)]))], 0.1)[0]
    )


def sweep(info: DeviceInfo, nbytes: int) -> Launch:
    """Reads a buffer of its own, of so many bytes rounded up to mebibytes."""
    nbytes += -nbytes % _MEBIBYTE
    data = host.aligned_bytes(nbytes)
    words = data.view(np.uint32).reshape(-1, _MEBIBYTE // 4)
    # Random, since memory that compresses or was never touched reads faster than real data.
    words[:] = np.random.default_rng(0).integers(1, 1 << 32, words.shape[1], np.uint32)
    if info.kind == "cpu":
        kernel = read_kernel(PRELUDES / "bandwidth.c", "read_all", "PPii", {})
        return Launch(kernel, (data, Scratch(4), nbytes // 64, info.units))
    macros: dict[str, int | str] = {"REAL": "float", "REAL_BYTES": 4, "LOADS": _LOADS}
    kernel = read_kernel(PRELUDES / "bandwidth.cu", "read_all", "PP", macros)
    return Launch(kernel, (data, Scratch(4)), nbytes // (16 * 256 * _LOADS), 256)
