"""Compares a large output where it lies. Only one that does not plainly pass is read back."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.core.program import Array, Buffer, Launch
from tilewright.runtime.device import Device
from tilewright.runtime.sources import read_kernel

MIN_BYTES = 1 << 20
"""A smaller output is quicker to read back."""
_THREADS, _BLOCKS_A_UNIT = 256, 8
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "float16": "ushort",
    "bfloat16": "ushort",
}


class Pooling(NamedTuple):
    """Element j of line i is at `starts[i] + j`, and its expected value at `pooled[i] + places[j]`."""

    starts: Array
    lengths: Array
    pooled: Array
    places: Array


class DeviceComparison:
    """One output's expected values and bounds on a device, and the kernel that holds an array to them."""

    @staticmethod
    def is_possible(device: Device, dtypes: list[np.dtype[np.generic]]) -> bool:
        info = device.info
        has_kernel = not device.reads_host_memory and info.float64 and info.block_threads >= _THREADS
        return has_kernel and all(dtype.name in _C_TYPES for dtype in dtypes)

    def __init__(
        self,
        device: Device,
        dtype: np.dtype[np.generic],
        tables: list[tuple[Array, Buffer]],
        scale: float,
        pooling: Pooling | None,
    ) -> None:
        """`tables` are the expected values and the bounds, each with its copy on the device."""
        (expected, _), (bound, _) = tables
        is_coded = dtype.itemsize == 2
        with np.errstate(invalid="ignore"):
            values = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32) if is_coded else None
        *lines, places = pooling or [np.zeros(1)] * 4
        arrays = np.zeros(1) if values is None else values, *(each.astype(np.int64) for each in lines)
        macros: dict[str, int | str] = {"REAL": "double", "REAL_BYTES": 8, "CODED": int(is_coded)}
        types = {"TYPE": dtype, "EXPECTED": expected.dtype, "BOUND": bound.dtype}
        macros |= {name: _C_TYPES[each.name] for name, each in types.items()} | {"POOLED": int(bool(pooling))}
        kernel = read_kernel(Path(__file__).with_name("compare.cu"), "compare", "PPPPPPPqdPP", macros)
        self._device, self._worst = device, np.empty(_BLOCKS_A_UNIT * device.info.units)
        self._target = device.allocate(self._worst.nbytes)
        count = pooling.starts.size if pooling else expected.size
        args = *(buffer for _, buffer in tables), *arrays, places.astype(np.int32), count, scale, self._target
        self._program = device.prepare([Launch(kernel, args, self._worst.size, _THREADS, 8 * _THREADS)])

    def worst_share(self, output: Buffer) -> float:
        """The largest error as a share of its bound. Past 1, it only says that the host must look."""
        self._program(self._device.stream, output.handle)
        self._device.read(self._target, self._worst)
        return float(self._worst.max())
