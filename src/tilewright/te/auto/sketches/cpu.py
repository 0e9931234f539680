"""What the models of CPU sketches take a core to be."""

from tilewright.core.integers import ceil_div
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.sketches.sketch import overlapped

_CYCLES_A_SECOND, _BYTES_A_CYCLE = 3e9, 8
_WAKING_CYCLES, _TASK_CYCLES = 10_000, 20


class CpuModel:
    cache_bytes = 320 << 10
    """What a task can expect to keep in its core's own cache."""

    def __init__(self, device: DeviceInfo) -> None:
        self._threads, self._vector_bytes = device.units, device.vector_bytes or 16
        self.registers = 32 if self._vector_bytes == 64 else 16

    def lanes(self, itemsize: int) -> int:
        return max(self._vector_bytes // itemsize, 1)

    def seconds(self, tasks: int, cycles: float, nbytes: float, is_parallel: bool) -> float:
        """Of tasks that take so many cycles each, and so many bytes from memory in all."""
        threads = self._threads if is_parallel else 1
        each = overlapped(cycles + _TASK_CYCLES, nbytes / tasks / _BYTES_A_CYCLE)
        # One thread is always late, and the others make up for it by whole tasks.
        turns = ceil_div(tasks, threads) + (0.15 if threads > 1 else 0)
        return (turns * each + is_parallel * _WAKING_CYCLES) / _CYCLES_A_SECOND
