"""The interface that every device implements."""

import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.core.errors import DeviceError
from tilewright.core.program import Array, Buffer, Kernel, Launch, Scratch
from tilewright.runtime import host

Stream = Any
"""Where work is queued: None on the CPU, a stream's handle on CUDA, a command queue on OpenCL."""

Executable = Callable[..., None]
"""`program(stream, *arguments)` queues prepared launches. Any number of threads may call it."""

Work = Callable[[Stream], object]
Clock = Callable[[], float]
"""Takes one sample: seconds for one run of some work."""


@dataclass(frozen=True)
class DeviceInfo:
    """What a device is and what it can hold: plain data, which travels to the worker."""

    kind: Literal["cpu", "cuda", "opencl"]
    name: str
    model: str
    units: int
    """Threads in use on the CPU; multiprocessors or compute units elsewhere."""
    memory: int
    block_threads: int = 1
    shared_bytes: int = 0
    vector_bytes: int = 0
    float64: bool = True
    capability: int = 0
    """An NVIDIA GPU's compute capability, such as 90, whichever driver reaches it; else 0."""
    dynamic_shared_bytes: int = 0
    """What a CUDA block can have if its launch asks for it."""
    cache_bytes: int = 0
    peak_bandwidth: float = 0.0
    """Bytes a second that the memory cannot exceed, where the driver tells."""
    vnni: bool = False
    """Whether one of a CPU's instructions adds four products of bytes to each 32-bit lane of a vector."""
    emulating_vector_bytes: int = 0
    """The vectors of the CPU on which an OpenCL driver runs its work-items, if it takes `vectors.h`."""
    compiler: str = ""
    """A digest of the compiler that makes its kernels. Stored trials lapse when it changes."""

    @property
    def identity(self) -> str:
        """Times measured under one identity can be compared."""
        vectors = f", {8 * self.vector_bytes}-bit vectors" if self.vector_bytes else ""
        return f"{self.kind}: {self.model}, {self._size}{vectors}"

    @property
    def threads(self) -> int | None:
        """What `open_device` takes to open the same device again."""
        return self.units if self.kind == "cpu" else None

    @property
    def can_overlap(self) -> bool:
        """Whether a launch may start before the one ahead of it has ended."""
        return self.kind == "cuda" and self.capability >= 90

    @property
    def _size(self) -> str:
        noun = {"cpu": "thread", "cuda": "multiprocessor", "opencl": "compute unit"}[self.kind]
        return f"{self.units} {noun}{'' if self.units == 1 else 's'}"

    def __str__(self) -> str:
        return f"{self.name} ({self.model}, {self._size})"


@dataclass(frozen=True)
class Native:
    """A program as C functions. Each takes its bytes, followed by the packed arguments of a call."""

    steps: Sequence[tuple[int | None, bytes]]
    has_status: bool = False
    """Whether they return an int, which is not 0 where the program itself must be called instead."""


class Device(ABC):
    info: DeviceInfo

    @property
    @abstractmethod
    def stream(self) -> Stream:
        """The device's own stream, on which `write` and `read` are ordered."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> object:
        """Builds the kernel, or finds it in the cache. Any number of threads may call this."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        """Copies a contiguous array in, `offset` bytes from the start, and waits."""

    @abstractmethod
    def read(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        """Fills a contiguous array, and waits."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch]) -> Executable:
        """Compiles the kernels and uploads their constant data."""

    @abstractmethod
    def clock(self, work: Work, repeats: int) -> Clock:
        """A clock whose every sample is the mean over `repeats` runs of `work`, back to back."""

    @abstractmethod
    def copy(self, stream: Stream, target: Buffer, source: Buffer) -> None:
        """Queues a copy of the whole of `source`."""

    @property
    def serial(self) -> str:
        """Names the physical device, whichever process reaches it."""
        return f"{socket.gethostname()} {self.info.name}"

    def window(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        """A part of a buffer. The offset is a multiple of 4096."""
        return Buffer(buffer.handle + offset, nbytes, buffer)

    def clock_after(self, before: Work, work: Work, repeats: int) -> Clock:
        """As `clock`, but every run of `work` follows one of `before`, whose time is left out."""

        def once() -> float:
            before(stream := self.stream)
            self.synchronize()
            start = time.perf_counter()
            work(stream)
            self.synchronize()
            return time.perf_counter() - start

        return lambda: sum(once() for _ in range(repeats)) / repeats

    def reload(self, program: Executable, launches: Sequence[Launch]) -> bool:
        """Gives a program the data of launches that differ in nothing else, if graphs may point into it."""
        return False

    def in_c(self, program: Executable, stream: Stream) -> Native | None:
        """The program as this thread would run it on the stream, if C alone can do that."""
        return None

    def failure(self, status: int) -> DeviceError:
        """What one of the functions that `in_c` gave means by a status."""
        return DeviceError(f"{self.info} reports status {status}")

    def as_graph(self, work: Work) -> Work:
        """The same work as one request to the driver, where there are such."""
        return work

    def in_graph(self, program: Executable) -> bool:
        """Whether a captured graph may point into the program's scratch, which must then be kept."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the work that has been queued."""

    def zeros(self, nbytes: int) -> Buffer:
        return self.upload(host.aligned_bytes(nbytes, np.zeros))

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.write(buffer, np.ascontiguousarray(array))
        return buffer


class Bindings:
    """The leading arguments of some launches, as a device takes them.

    An array or a scratch that several launches name is one buffer.
    """

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        arrays = {id(arg): arg for launch in launches for arg in launch.args if isinstance(arg, np.ndarray)}
        constants = {key: device.upload(array) for key, array in arrays.items()}
        self._args = [[constants.get(id(arg), arg) for arg in launch.args] for launch in launches]
        self._scratch = {id(arg): arg for args in self._args for arg in args if isinstance(arg, Scratch)}
        self.has_scratch = any(scratch.nbytes for scratch in self._scratch.values())

    def rewrite(self, launches: Sequence[Launch]) -> None:
        """Copies in the arrays of launches whose arguments have the same sizes."""
        for launch, args in zip(launches, self._args, strict=True):
            for array, buffer in zip(launch.args, args, strict=True):
                if isinstance(array, np.ndarray) and isinstance(buffer, Buffer):
                    self._device.write(buffer, np.ascontiguousarray(array))

    def frame(self) -> tuple[list[tuple[Any, ...]], list[Buffer]]:
        """Each launch's arguments over new scratch, and that scratch, which the caller keeps alive."""
        fresh = {key: self._device.zeros(s.nbytes) for key, s in self._scratch.items()}
        buffers = [[fresh.get(id(arg), arg) for arg in args] for args in self._args]
        handles = [tuple(arg.handle if isinstance(arg, Buffer) else arg for arg in args) for args in buffers]
        return handles, list(fresh.values())
