"""Copies of a kernel's arrays on a GPU, so that a trial need not bring large arrays to the host and back.

Most candidates leave the very bytes that an earlier one did, guard zones included. If that one passed, so
do they.
"""

from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tilewright.core.program import Buffer, Launch
from tilewright.runtime.device import Device
from tilewright.runtime.sources import read_kernel

# Smaller arrays are quicker to read back than the comparison is to compile.
_MIN_BYTES = 4 << 20
_MAX_KEPT = 4
# The arrays with all their copies take at most this share of the device's memory.
_MEMORY_SHARE = 0.25
_THREADS, _BLOCKS_A_UNIT = 256, 8

Snapshot = Sequence[Buffer]


class Snapshots:
    @staticmethod
    def are_worthwhile(device: Device, nbytes: int) -> bool:
        room = _MEMORY_SHARE * device.info.memory / (_MAX_KEPT + 3)
        return (
            not device.reads_host_memory
            and device.info.block_threads >= _THREADS
            and _MIN_BYTES <= nbytes <= room
        )

    def __init__(self, device: Device, buffers: Sequence[Buffer]) -> None:
        """The buffers hold their initial contents."""
        self._device, self._buffers = device, buffers
        self._initial = list(map(self._copy_of, buffers))
        self._passed: deque[tuple[Snapshot, float]] = deque(maxlen=_MAX_KEPT)
        macros: dict[str, int | str] = {"REAL": "float", "REAL_BYTES": 4}
        kernel = read_kernel(
            Path(__file__).with_name("kernels") / "same_bytes.cu", "compare", "PPQPi", macros
        )
        self._compare = device.prepare([Launch(kernel, (), _BLOCKS_A_UNIT * device.info.units, _THREADS)])
        self._flags = device.allocate(4 * _MAX_KEPT)

    def _copy_of(self, buffer: Buffer) -> Buffer:
        self._device.copy(self._device.stream, copy := self._device.allocate(buffer.nbytes), buffer)
        return copy

    def restore(self) -> None:
        """Queues copies of the initial contents."""
        for buffer, initial in zip(self._buffers, self._initial, strict=True):
            self._device.copy(self._device.stream, buffer, initial)

    def take(self, changed: Collection[Buffer]) -> Snapshot:
        pairs = zip(self._buffers, self._initial, strict=True)
        snapshot = [self._copy_of(buffer) if buffer in changed else initial for buffer, initial in pairs]
        self._device.synchronize()
        return snapshot

    def keep(self, snapshot: Snapshot, error: float) -> None:
        """It has passed, with that error as a share of the bound."""
        self._passed.appendleft((snapshot, error))

    def known_error(self) -> float | None:
        """That of a kept snapshot which the buffers now equal, if there is one."""
        device, differs = self._device, np.zeros(_MAX_KEPT, np.int32)
        device.write(self._flags, differs)
        for slot, (snapshot, _) in enumerate(self._passed):
            for now, then in zip(self._buffers, snapshot, strict=True):
                self._compare(device.stream, now.handle, then.handle, now.nbytes, self._flags.handle, slot)
        device.read(self._flags, differs)
        return next(
            (error for (_, error), flag in zip(self._passed, differs, strict=False) if not flag), None
        )
