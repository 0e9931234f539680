"""The CPU as a device: C, with the threads of `team.h`, loaded with ctypes."""

import _ctypes
import ctypes
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.dtypes import BY_STRUCT_CODE
from tilewright.core.errors import CompileError
from tilewright.core.program import Array, Buffer, Kernel, Launch
from tilewright.runtime import affinity, cc, host
from tilewright.runtime.device import (
    Clock,
    Device,
    DeviceInfo,
    Frame,
    LoadedProgram,
    NativeStep,
    Packer,
    Work,
)
from tilewright.runtime.sources import PRELUDES, read_source

C_TYPES = {"P": "void *"} | {code: dtype.c_name for code, dtype in BY_STRUCT_CODE.items()}
"""By `struct` code."""
# More than a fenv_t takes on any system.
_FLOAT_ENVIRONMENT_BYTES = 1024
_STARTS_THREADS = re.compile(rb"pthread_|thrd_|sigaction|signal|timer_create|dlopen")


class CpuDevice(Device):
    reads_host_memory = True

    def __init__(self, threads: int | None = None) -> None:
        self.info = DeviceInfo(
            kind="cpu",
            name="cpu",
            model=host.processor(),
            units=threads or host.default_threads(),
            memory=host.total_memory(),
            vector_bytes=cc.vector_bytes(),
            vnni=cc.has_vnni(),
            # AMD's run in microcode.
            fast_gather=cc.vector_bytes() == 64 and "AMD" not in host.processor(),
            compiler=cc.identity(),
        )

    @property
    def stream(self) -> None:
        return None

    def compile(self, kernel: Kernel) -> "_Entry":
        return _Entry(kernel)

    def allocate(self, nbytes: int) -> Buffer:
        return self.upload(host.aligned_bytes(nbytes))

    def upload(self, array: Array) -> Buffer:
        array = np.ascontiguousarray(array)
        return Buffer(array.ctypes.data, array.nbytes, array)

    def write(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        ctypes.memmove(buffer.handle + offset, array.ctypes.data, array.nbytes)

    def read(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        ctypes.memmove(array.ctypes.data, buffer.handle + offset, array.nbytes)

    def copy(self, stream: None, target: Buffer, source: Buffer, offsets: tuple[int, int] = (0, 0)) -> None:
        ctypes.memmove(target.handle + offsets[0], source.handle + offsets[1], source.nbytes)

    def prepare(self, launches: Sequence[Launch]) -> LoadedProgram:
        return _CpuProgram(self, launches)

    def clock(self, work: Work, repeats: int) -> Clock:
        return host_clock(lambda: work(None), repeats)


class _Entry:
    """A loaded kernel. Its library is unloaded when this goes, since a process can map only so many."""

    def __init__(self, kernel: Kernel) -> None:
        library = with_team(_load(with_trampoline(kernel)))
        self.address = symbol_address(library.tw_call)
        self.call = ctypes.CFUNCTYPE(None)(self.address)
        if not _may_outlive_calls(kernel, library):
            _keep_openmp_loaded(library)
            weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False


def _may_outlive_calls(kernel: Kernel, library: ctypes.CDLL) -> bool:
    """Whether a user's kernel, or a library that it links, may have left a thread or a handler running."""
    if any(option.startswith(("-l", "-Wl")) or not option.startswith("-") for option in kernel.options):
        return True
    return bool(kernel.options and _STARTS_THREADS.search(Path(library._name).read_bytes()))


def _keep_openmp_loaded(library: ctypes.CDLL) -> None:
    """Its idle threads wait inside the runtime, which would otherwise go with the last kernel to use it."""
    if hasattr(library, "omp_get_max_threads"):
        # The first field of a Dl_info is the file's name.
        info = (ctypes.c_char_p * 4)()
        ctypes.CDLL(None).dladdr(library.omp_get_max_threads, info)
        ctypes.CDLL(os.fsdecode(info[0] or b""))


class _CpuProgram(LoadedProgram):
    """A call ends before it returns, so scratch for each calling thread is enough."""

    def __init__(self, device: CpuDevice, launches: Sequence[Launch]) -> None:
        super().__init__(device, launches)
        entries = {kernel: device.compile(kernel) for kernel in {launch.kernel for launch in launches}}
        self._entries = [(entries[launch.kernel], launch.kernel.codes) for launch in launches]
        self._local = threading.local()

    def _packers(self, frame: Frame) -> list[tuple[Any, Packer]]:
        pairs = zip(self._entries, frame.arguments, strict=True)
        # "0P" pads the end as C pads a struct.
        return [(entry, Packer.of(b"", codes, args, "0P")) for (entry, codes), args in pairs]

    def _own_packers(self) -> list[tuple[Any, Packer]]:
        if (packers := getattr(self._local, "packers", None)) is None:
            self._local.frame = self.new_frame()
            packers = self._local.packers = self._packers(self._local.frame)
        return packers

    def __call__(self, stream: None, *arguments: Any) -> None:
        for entry, packer in self._own_packers():
            entry.call(packer.pack(*arguments))

    def steps(self, stream: None, arguments: Sequence[Any], frame: Frame | None = None) -> list[NativeStep]:
        packers = self._packers(frame) if frame else self._own_packers()
        return [
            NativeStep(entry.address, pack(*arguments), fields, False, (self, frame), positions)
            for entry, (pack, fields, positions) in packers
        ]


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


@cache
def _library_of(path: Path) -> ctypes.CDLL:
    return load_library(read_source(path), [])


def call_c(path: Path, name: str, *arguments: Array | int) -> int:
    """Calls a function of one of our own C files, which takes pointers and ints, and may return an int."""
    passed = (each.ctypes if isinstance(each, np.ndarray) else each for each in arguments)
    return int(getattr(_library_of(path), name)(*passed))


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
        ctypes.c_void_p.in_dll(library, "run_team").value = symbol_address(team_library().run_team)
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


def symbol_address(symbol: Any) -> int:
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0


@cache
def team_library() -> ctypes.CDLL:
    library = load_library(read_source(PRELUDES / "team.c"), ["-pthread"])
    if affinity.openmp_pins_threads():
        cores = sorted(affinity.usable_cores())
        library.set_helper_cores((ctypes.c_int * len(cores))(*cores), len(cores))
    return library
