"""The CPU as a device: C, with the threads of `team.h`, loaded with ctypes."""

import ctypes
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tilewright.core.errors import CompileError
from tilewright.core.program import Array, Buffer, Kernel, Launch
from tilewright.runtime import affinity, cc, host
from tilewright.runtime.device import Bindings, Clock, Device, DeviceInfo, Executable, Native, Work
from tilewright.runtime.sources import PRELUDES, read_source

C_TYPES = {"P": "void *", "i": "int", "q": "long long", "f": "float", "d": "double"}
C_TYPES |= {"b": "signed char", "h": "short", "?": "_Bool", "e": "_Float16"}
C_TYPES |= {"B": "unsigned char", "H": "unsigned short", "I": "unsigned", "Q": "unsigned long long"}
# More than a fenv_t takes on any system.
_FLOAT_ENVIRONMENT_BYTES = 1024


class CpuDevice(Device):
    def __init__(self, threads: int | None = None) -> None:
        self.info = DeviceInfo(
            kind="cpu",
            name="cpu",
            model=host.processor(),
            units=threads or host.default_threads(),
            memory=host.total_memory(),
            vector_bytes=cc.vector_bytes(),
            vnni=cc.has_vnni(),
            compiler=cc.identity(),
        )

    @property
    def stream(self) -> None:
        return None

    def compile(self, kernel: Kernel) -> Callable[[bytes], None]:
        call = with_team(_load(with_trampoline(kernel))).tw_call
        call.restype = None
        return call

    def allocate(self, nbytes: int) -> Buffer:
        return self.upload(host.aligned_bytes(nbytes))

    def upload(self, array: Array) -> Buffer:
        array = np.ascontiguousarray(array)
        return Buffer(array.ctypes.data, array.nbytes, array)

    def write(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        ctypes.memmove(buffer.handle + offset, array.ctypes.data, array.nbytes)

    def read(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        ctypes.memmove(array.ctypes.data, buffer.handle + offset, array.nbytes)

    def copy(self, stream: None, target: Buffer, source: Buffer) -> None:
        ctypes.memmove(target.handle, source.handle, source.nbytes)

    def prepare(self, launches: Sequence[Launch]) -> Executable:
        return CpuProgram(
            launches, [self.compile(launch.kernel) for launch in launches], Bindings(self, launches)
        )

    def in_c(self, program: Executable, stream: None) -> Native:
        assert isinstance(program, CpuProgram)
        return Native([(symbol_address(call), leading) for call, _, leading in program.steps])

    def clock(self, work: Work, repeats: int) -> Clock:
        return host_clock(lambda: work(None), repeats)


class CpuProgram(threading.local):
    """A call ends before it returns, so scratch for each calling thread is enough."""

    def __init__(self, launches: Sequence[Launch], calls: Sequence[Any], bindings: Bindings) -> None:
        leading, self.scratch = bindings.frame()
        self.steps: list[tuple[Any, Callable[..., bytes], bytes]] = []
        for launch, call, args in zip(launches, calls, leading, strict=True):
            signature = launch.kernel.codes
            packed = struct.pack(signature[: len(args)], *args)
            # "0P" pads the end as C pads a struct.
            self.steps.append((call, struct.Struct(f"{len(packed)}s{signature[len(args) :]}0P").pack, packed))

    def __call__(self, stream: None, *arguments: Any) -> None:
        for call, pack, leading in self.steps:
            call(pack(leading, *arguments))


def host_clock(work: Callable[[], object], repeats: int) -> Clock:
    def sample() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - start) / repeats

    return sample


def with_trampoline(kernel: Kernel) -> Kernel:
    """The kernel as it is compiled: followed by the function that unpacks its arguments."""
    fields = "".join(f"{C_TYPES[code]} a{i};" for i, code in enumerate(kernel.codes))
    arguments = ",".join(f"a.a{i}" for i in range(len(kernel.codes)))
    macros = ("TW_ENTRY", kernel.entry), ("TW_FIELDS", fields), ("TW_ARGUMENTS", arguments)
    source = "\n".join([kernel.source, read_source(PRELUDES / "trampoline.h")])
    return replace(kernel, source=source, macros=(*kernel.macros, *macros))


def load_library(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    """Compiles C source and loads it into this process."""
    return _load(Kernel(source, "", "", options=tuple(flags)))


def _load(kernel: Kernel) -> ctypes.CDLL:
    path = cc.shared_library(kernel)
    try:
        # Loading runs start-up code: -ffast-math's turns on flush-to-zero, and OpenMP's pins the thread.
        with _restoring_float_environment(), affinity.restoring():
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(f"cannot load a compiled kernel: {error}") from error


def with_team(library: ctypes.CDLL) -> ctypes.CDLL:
    """Connects a library that includes `team.h` to the process's one pool of threads."""
    if hasattr(library, "run_team"):
        ctypes.c_void_p.in_dll(library, "run_team").value = _team()
    return library


@contextmanager
def _restoring_float_environment() -> Iterator[None]:
    """Undoes changes to how the calling thread rounds, and to how it treats subnormal numbers."""
    process, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_FLOAT_ENVIRONMENT_BYTES)
    process.fegetenv(saved)
    try:
        yield
    finally:
        process.fesetenv(saved)


def symbol_address(symbol: Any) -> int | None:
    return ctypes.cast(symbol, ctypes.c_void_p).value


@cache
def _team() -> int | None:
    library = load_library(read_source(PRELUDES / "team.c"), ["-pthread"])
    if affinity.openmp_pins_threads():
        cores = sorted(affinity.usable_cores())
        library.set_helper_cores((ctypes.c_int * len(cores))(*cores), len(cores))
    return symbol_address(library.run_team)
