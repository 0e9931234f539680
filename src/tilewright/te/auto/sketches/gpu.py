"""What the models of GPU sketches take a multiprocessor to be. The figures are Hopper's."""

from tilewright.core.integers import ceil_div, round_up
from tilewright.runtime.device import DeviceInfo

WARP = 32
_CYCLES_A_SECOND = 1.7e9
_THREADS, _BLOCKS = 2048, 32
_CACHE_BYTES_A_CYCLE = 22


class GpuModel:
    registers = 64 << 10
    latency = 700
    """The cycles of a load from global memory."""

    def __init__(self, device: DeviceInfo) -> None:
        self._units, self._shared_bytes = device.units, max(device.dynamic_shared_bytes, device.shared_bytes)

    def resident_blocks(self, threads: int, registers: float, shared_bytes: int, blocks: int) -> int:
        """How many of a launch's blocks one multiprocessor holds at once."""
        threads = round_up(threads, WARP)
        limits = (
            _THREADS // threads,
            int(self.registers / registers / threads),
            self._shared_bytes // (shared_bytes + 1024),
        )
        return max(min(*limits, _BLOCKS, ceil_div(blocks, self._units)), 1)

    def seconds(self, cycles: float) -> float:
        return cycles / _CYCLES_A_SECOND

    def cache_seconds(self, nbytes: float) -> float:
        """For so many bytes to pass between the L2 cache and the multiprocessors."""
        return self.seconds(nbytes / _CACHE_BYTES_A_CYCLE / self._units)
