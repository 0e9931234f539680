"""Device arrays that show stray writes: guard zones around an output, and a checksum of an input."""

from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.core.errors import TuningError
from tilewright.core.program import Array, Buffer, Launch
from tilewright.runtime import host
from tilewright.runtime.device import Device, Executable
from tilewright.runtime.sources import read_kernel

# A multiple of the page size, so that an array between guards is aligned as it would be without them.
_GUARD_BYTES = 64 << 10
# The 8-byte words in one checksum. The count is odd, so that negating every number changes the sum.
_WORDS_PER_SUM = 509
_THREADS = 256
_PIECE_BYTES = 8 * _WORDS_PER_SUM * _THREADS
# A GPU sums a larger input itself, which is quicker than reading it back.
_MAX_READ_BACK_BYTES = 2 << 20


class WrongResult(TuningError):
    """A kernel's output is outside its error bound, or it wrote where it must not."""

    @classmethod
    def at(cls, index: int, got: float, want: float, bound: float) -> "WrongResult":
        return cls(f"element {index} is {got:.17g}, and should be {want:.17g} within {bound:.3g}")

    @classmethod
    def changed_input(cls, name: str) -> "WrongResult":
        return cls(f"it changes {name}, which is declared as an input")


class GuardedArray:
    """A flat array on a device, with a guard zone on either side.

    `host` mirrors it, and on the CPU is the array itself. It starts `offset` bytes into a cache line.
    Arrays with different seeds have different guards, so that copying one's guard to another shows too.
    """

    def __init__(
        self, device: Device, size: int, dtype: np.dtype[Any], name: str, seed: int, offset: int = 0
    ) -> None:
        self._device, self.name = device, name
        nbytes = size * dtype.itemsize
        self._bytes = host.aligned_bytes(offset + nbytes + 2 * _GUARD_BYTES)[offset:]
        self._before, self._after = self._bytes[:_GUARD_BYTES], self._bytes[-_GUARD_BYTES:]
        self._guard = _guard_bytes(dtype, seed)
        self.host = self._bytes[_GUARD_BYTES:-_GUARD_BYTES].view(dtype)
        self._whole = (
            device.upload(self._bytes) if device.reads_host_memory else device.allocate(self._bytes.size)
        )
        self.buffer = device.window(self._whole, _GUARD_BYTES, nbytes)

    def write(self, contents: Array | float) -> None:
        """Fills the array, and restores its guards."""
        with np.errstate(over="ignore"):
            self.host[:] = np.ravel(contents)
        self._before[:] = self._after[:] = self._guard
        self._device.write(self._whole, self._bytes)

    def read(self) -> Array:
        """Brings `host` up to date and returns it. Raises `WrongResult` if a guard has changed."""
        self._device.read(self._whole, self._bytes)
        self._require_guards()
        return self.host

    def write_on_device(self, contents: Buffer | float) -> None:
        """As `write`, from a copy on the device or with one number, and leaving `host` behind."""
        device, size = self._device, self.buffer.nbytes
        if isinstance(contents, Buffer):
            device.copy(device.stream, self._whole, contents, (_GUARD_BYTES, 0))
        else:
            device.write(
                self._whole,
                start := np.full(self.host[:_GUARD_BYTES].size, contents, self.host.dtype),
                _GUARD_BYTES,
            )
            done = start.nbytes
            while done < size:
                part = Buffer(self._whole.handle, min(done, size - done))
                device.copy(device.stream, self._whole, part, (_GUARD_BYTES + done, _GUARD_BYTES))
                done *= 2
        for offset in 0, _GUARD_BYTES + size:
            device.write(self._whole, self._guard, offset)

    def check_guards(self) -> None:
        """Raises as `read` does, without reading the array itself."""
        self._device.read(self._whole, self._before)
        self._device.read(self._whole, self._after, _GUARD_BYTES + self.buffer.nbytes)
        self._require_guards()

    def _require_guards(self) -> None:
        if (changed := np.flatnonzero(self._before != self._guard)).size:
            raise self._overrun(changed[-1] - _GUARD_BYTES)
        if (changed := np.flatnonzero(self._after != self._guard)).size:
            raise self._overrun(self.host.nbytes + changed[0])

    def _overrun(self, byte: int) -> WrongResult:
        index = byte // self.host.itemsize
        return WrongResult(f"it writes out of bounds, to element {index} of {self.host.size} in {self.name}")


@cache
def _guard_bytes(dtype: np.dtype[Any], seed: int) -> Array:
    """Random bytes. As floats they are signalling NaNs, which even adding zero in place changes."""
    noise = np.random.default_rng(seed).integers(0, 256, _GUARD_BYTES, np.uint8)
    # Only a floating-point type has these limits.
    with suppress(ValueError):
        limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        if limits.bits in (16, 32, 64):
            words = noise.view(f"u{limits.bits // 8}")
            words &= (1 << limits.nmant - 1) - 1
            words |= ((1 << limits.nexp) - 1) << limits.nmant | 1
    return noise


class ReadOnlyArray:
    """An input on a device. Only a checksum is kept, since on the CPU the buffer is the array itself."""

    def __init__(self, device: Device, array: Array, name: str) -> None:
        self._device, self._name = device, name
        self.buffer = device.upload(array)
        self._pieces = array.nbytes // _PIECE_BYTES if array.nbytes > _MAX_READ_BACK_BYTES else 0
        self._checksum = self._summed()

    def require_unchanged(self) -> None:
        if self._summed() != self._checksum:
            raise WrongResult.changed_input(self._name)

    def _summed(self) -> bytes:
        device, buffer = self._device, self.buffer
        if isinstance(buffer.owner, np.ndarray):
            return _checksum(buffer.owner.reshape(-1).view(np.uint8))
        rest = np.empty(buffer.nbytes - self._pieces * _PIECE_BYTES, np.uint8)
        device.read(buffer, rest, self._pieces * _PIECE_BYTES)
        if not self._pieces:
            return _checksum(rest)
        (executable, target), sums = self._summing, np.empty(self._pieces * _THREADS, np.uint64)
        executable(device.stream, buffer.handle, target.handle)
        device.read(target, sums)
        return sums.tobytes() + _checksum(rest)

    @cached_property
    def _summing(self) -> tuple[Executable, Buffer]:
        macros: dict[str, int | str] = {"REAL": "float", "REAL_BYTES": 4, "LOADS": _WORDS_PER_SUM}
        kernel = read_kernel(Path(__file__).with_name("checksum.cu"), "checksum", "PP", macros)
        executable = self._device.prepare([Launch(kernel, (), self._pieces, _THREADS)])
        return executable, self._device.allocate(8 * self._pieces * _THREADS)


def _checksum(data: Array) -> bytes:
    """Sums of words times odd weights, modulo 2^64: a change to any one word changes its sum."""
    whole = data.size - data.size % (8 * _WORDS_PER_SUM)
    words = data[:whole].view(np.uint64).reshape(-1, _WORDS_PER_SUM)
    weights = np.arange(1, 2 * _WORDS_PER_SUM, 2, dtype=np.uint64)
    return bytes(np.einsum("ij,j->i", words, weights).tobytes() + data[whole:].tobytes())
