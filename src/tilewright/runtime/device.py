"""The interface that every device implements."""

import re
import socket
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tilewright.core.errors import DeviceError, DeviceMissingError
from tilewright.core.program import Array, Buffer, Kernel, Launch, Passed, Scratch
from tilewright.runtime import host

Stream = Any
"""Where work is queued: None on the CPU, a stream's handle on CUDA, a command queue on OpenCL."""

Executable = Callable[..., None]
"""`executable(stream, *arguments)` queues work: a loaded program, or a vendor's routine to compare with."""

Work = Callable[[Stream], object]
Clock = Callable[[], float]
"""Takes one sample: seconds for one run of some work."""

_LAUNCH_SECONDS = 2e-6
# Bytes a second for each core or compute unit, where the driver does not tell.
_UNIT_BANDWIDTH = 1.2e10


class DeviceTooOld(DeviceMissingError):
    """The device is there, and our compiler makes no code for it."""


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
    fast_gather: bool = False
    """Whether a CPU's gather instructions beat loading the elements one by one."""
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
    def cluster_blocks(self) -> int:
        """How many blocks can read each other's shared memory, in any kernel."""
        return 8 if self.kind == "cuda" and self.capability >= 90 else 1

    def rough_seconds(self, nbytes: float) -> float:
        """Roughly what a kernel takes that moves so many bytes, for when nothing has been measured."""
        return _LAUNCH_SECONDS + nbytes / (self.peak_bandwidth or _UNIT_BANDWIDTH * self.units)

    @property
    def times_itself(self) -> bool:
        """Whether its clocks are its own, so that work on the host does not disturb them."""
        return self.kind == "cuda"

    @property
    def _size(self) -> str:
        noun = {"cpu": "thread", "cuda": "multiprocessor", "opencl": "compute unit"}[self.kind]
        return f"{self.units} {noun}{'' if self.units == 1 else 's'}"

    def __str__(self) -> str:
        return f"{self.name} ({self.model}, {self._size})"


class NativeStep(NamedTuple):
    """One launch as a call of a C function on one block of bytes, so that C can make it without Python."""

    function: int
    request: bytes
    fields: Sequence[tuple[int, str]] = ()
    """Where the request holds each of the call's own arguments, with its `struct` code."""
    has_status: bool = False
    """Whether the function returns an int, which is 0 if the launch was queued."""
    owner: object = None
    """Keeps alive the code and the memory that the request points to."""
    positions: Sequence[int] | None = None
    """Which of the call's arguments each field is. By default they all are, in order."""


def fields_of(codes: str, start: int = 0) -> list[tuple[int, str]]:
    """The offset and code of each parameter in a struct of them that begins at `start`."""
    fields = []
    for code in re.findall(r"\d*\D", codes):
        start = struct.calcsize(f"{start}s0{code[-1]}")
        fields.append((start, code))
        start += struct.calcsize(code)
    return fields


class Packer(NamedTuple):
    """From a call's arguments to one launch's request. `NativeStep` explains the rest."""

    pack: Callable[..., bytes]
    fields: Sequence[tuple[int, str]]
    positions: Sequence[int] | None = None

    @classmethod
    def of(cls, head: bytes, codes: str, args: Sequence[Any], ending: str = "") -> "Packer":
        """For a struct of `head`, the launch's own `args`, and any arguments that follow those."""
        passed = {place: arg.position for place, arg in enumerate(args) if isinstance(arg, Passed)}
        own = (0 if place in passed else arg for place, arg in enumerate(args))
        start, rest = head + struct.pack(codes[: len(args)], *own), codes[len(args) :]
        pack = partial(struct.Struct(f"{len(start)}s{rest}{ending}").pack, start)
        if not passed:
            return cls(pack if rest else lambda *arguments: pack(), fields_of(rest, len(start)))
        fields = [field for place, field in enumerate(fields_of(codes, len(head))) if place in passed]

        def patched(*arguments: Any) -> bytes:
            request = bytearray(pack())
            for (offset, code), position in zip(fields, passed.values(), strict=True):
                struct.pack_into(code, request, offset, arguments[position])
            return bytes(request)

        return cls(patched, fields, list(passed.values()))


class Frame(NamedTuple):
    """A program's scratch for one call at a time, and each launch's leading arguments over it."""

    arguments: list[tuple[Any, ...]]
    scratch: list[Buffer]


class LoadedProgram(ABC):
    """Launches whose code and constants are on a device, until the last reference to this goes.

    An array or a scratch that several launches name is one buffer.
    """

    def __init__(self, device: "Device", launches: Sequence[Launch]) -> None:
        self.device = device
        arrays = {id(arg): arg for launch in launches for arg in launch.args if isinstance(arg, np.ndarray)}
        constants = {key: device.upload(array) for key, array in arrays.items()}
        self._args = [[constants.get(id(arg), arg) for arg in launch.args] for launch in launches]
        self.launches = [
            replace(each, args=tuple(args)) for each, args in zip(launches, self._args, strict=True)
        ]
        """With buffers in place of their arrays, so that another program can share those."""
        self._scratch = {id(arg): arg for args in self._args for arg in args if isinstance(arg, Scratch)}

    @abstractmethod
    def __call__(self, stream: Stream, *arguments: Any) -> None:
        """Queues the launches. Any number of threads may call it."""

    @abstractmethod
    def steps(self, stream: Stream, arguments: Sequence[Any], frame: Frame | None = None) -> list[NativeStep]:
        """The same call for C to make. By default it has the scratch of this thread's calls on the stream."""

    def reload(self, launches: Sequence[Launch]) -> bool:
        """Takes the data of launches that differ in nothing else, if graphs may point into the old data."""
        return False

    def new_frame(self) -> Frame:
        fresh = {key: self.device.zeros(each.nbytes) for key, each in self._scratch.items()}
        buffers = [[fresh.get(id(arg), arg) for arg in args] for args in self._args]
        handles = [tuple(arg.handle if isinstance(arg, Buffer) else arg for arg in args) for args in buffers]
        return Frame(handles, list(fresh.values()))


class Device(ABC):
    info: DeviceInfo
    index = 0
    """Among the devices of its kind."""
    is_callers_stream = False
    """Whether the caller chose `stream`, so that work goes there whatever its arrays' streams are."""
    is_exclusive = False
    """Whether only one process at a time can use it."""
    has_addresses: ClassVar[bool] = True
    """Whether a buffer's handle is an address, which may be offset and stored in a table."""
    reads_host_memory: ClassVar[bool] = False
    """Whether kernels take NumPy's arrays where they are."""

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
    def prepare(self, launches: Sequence[Launch]) -> LoadedProgram:
        """Compiles the kernels and uploads their constant data."""

    @abstractmethod
    def clock(self, work: Work, repeats: int) -> Clock:
        """A clock whose every sample is the mean over `repeats` runs of `work`, back to back."""

    @abstractmethod
    def copy(self, stream: Stream, target: Buffer, source: Buffer, offsets: tuple[int, int] = (0, 0)) -> None:
        """Queues a copy of `source.nbytes` bytes, from those offsets into the target and the source."""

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

    def failure(self, status: int) -> DeviceError:
        """What a step's function means by a status."""
        return DeviceError(f"{self.info} reports status {status}")

    def as_graph(self, work: Work, fallback: Work) -> Work:
        """The same work as one request to the driver, where there are such.

        `fallback` does the work where the request cannot be used.
        """
        return work

    def as_loop(self, work: Work, flag: Buffer, seconds: float) -> Work | None:
        """One request that repeats the work until the int at `flag` is not 0, or the seconds have passed.

        None if the device has no such loops.
        """
        return None

    def current_stream(self) -> Stream:
        """Where the caller expects work to go if no array says."""
        return self.stream

    def reaching(self, stream: Stream) -> "Device":
        """This device in the context of a caller's stream, if memory and code belong to contexts."""
        return self

    def shares_memory_with(self, other: "Device") -> bool:
        """For another object of the same device."""
        return True

    def follow(self, stream: Stream, leader: Stream) -> None:  # noqa: B027
        """Makes what comes next on `stream` wait for all that is on `leader`."""

    def wait(self, stream: Stream) -> None:  # noqa: B027
        """Waits for the work on one stream."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the work that has been queued."""

    def release_cached_memory(self) -> None:  # noqa: B027
        """Has array libraries give back the memory that they hold unused."""

    def zeros(self, nbytes: int) -> Buffer:
        return self.upload(host.aligned_bytes(nbytes, np.zeros))

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.write(buffer, np.ascontiguousarray(array))
        return buffer
