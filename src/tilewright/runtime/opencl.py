"""An OpenCL device, through PyOpenCL."""

import ctypes
import logging
import os
import struct
import time
import uuid
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from operator import mul
from typing import Any

import pyopencl as cl

from tilewright.core.errors import CompileError, DeviceError, DeviceMissingError, InputError
from tilewright.core.program import Array, Buffer, Kernel, Launch, Passed
from tilewright.runtime import affinity, fingerprints, forks
from tilewright.runtime.cache import compiled, digest
from tilewright.runtime.cpu import load_library, symbol_address
from tilewright.runtime.device import Clock, Device, DeviceInfo, Frame, LoadedProgram, NativeStep, Work
from tilewright.runtime.sources import PRELUDES, read_source

_POCL = "Portable Computing Language"
# These add options to every build.
_ENVIRONMENT = "PYOPENCL_BUILD_OPTIONS", "POCL_EXTRA_BUILD_FLAGS"
_ANSWER_SECONDS = 5


def _devices() -> list[Any]:
    """Every platform's devices, GPUs first."""
    forks.require_driver("OpenCL")
    found = []
    # A driver for the CPU starts its threads here.
    with affinity.unpinned():
        try:
            platforms = cl.get_platforms()
        except cl.Error:
            platforms = []
        for platform in platforms:
            try:
                found += platform.get_devices()
            except cl.Error:
                # NVIDIA's driver fails so in a child, if the parent has used it or CUDA.
                if forks.is_child:
                    forks.refuse_driver("OpenCL")
    if not found:
        raise DeviceMissingError(
            "cannot use OpenCL: no driver offers a device; install your GPU vendor's driver, "
            "or PoCL for the CPU (on Debian: apt install pocl-opencl-icd)"
        )
    forks.driver_started("OpenCL")
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


@cache
def _answers(device: Any) -> bool:
    """Whether a command ends. None does after a fork, if any code in the parent had started the driver."""
    with suppress(cl.Error):
        queue = cl.CommandQueue(cl.Context([device]))
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 1)
        event = cl.enqueue_fill_buffer(queue, buffer, b"\0", 0, 1)
        queue.flush()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            if event.command_execution_status == cl.command_execution_status.COMPLETE:
                return True
            time.sleep(0.001)
    return False


def count() -> int:
    return len(_devices())


@contextmanager
def _driver() -> Iterator[None]:
    forks.require_driver("OpenCL")
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the OpenCL driver reports: {error}") from error


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            yield
    except cl.Error as error:
        raise CompileError(f"the OpenCL compiler failed: {error}") from error


@cache
def _entry_points() -> tuple[Any, Any]:
    """clSetKernelArg and clEnqueueNDRangeKernel, of the loader that PyOpenCL is linked with.

    PyOpenCL's own take tens of microseconds a launch, which is as long as a large product.
    """
    library, pointer = ctypes.CDLL(cl._cl.__file__), ctypes.c_void_p
    set_argument, enqueue = library.clSetKernelArg, library.clEnqueueNDRangeKernel
    set_argument.argtypes = pointer, ctypes.c_uint, ctypes.c_size_t, pointer
    enqueue.argtypes = (
        pointer,
        pointer,
        ctypes.c_uint,
        pointer,
        pointer,
        pointer,
        ctypes.c_uint,
        pointer,
        pointer,
    )
    return set_argument, enqueue


def _failure(status: int) -> DeviceError:
    forks.require_driver("OpenCL")
    return DeviceError(f"the OpenCL driver reports: {cl.status_code.to_string(status, 'status %d')}")


def _check(status: int) -> None:
    if status:
        raise _failure(status)


@cache
def _enqueuer() -> int:
    return symbol_address(load_library(read_source(PRELUDES / "enqueue.c"), []).enqueue)


def _compiler(device: Any) -> str:
    return digest(device.platform.version, device.driver_version, [*map(os.environ.get, _ENVIRONMENT)])


def _source(kernel: Kernel) -> bytes:
    """NVIDIA's driver caches builds by their source alone, so one that reads headers must never repeat."""
    return kernel.source_bytes + (f"\n\n// {uuid.uuid4()}\n".encode() if kernel.reads_files else b"")


class _Bound:
    """A launch with its leading arguments set once."""

    def __init__(self, unit: Any, launch: Launch, leading: Sequence[Any]) -> None:
        self._kernel = cl.Kernel(unit, launch.kernel.entry)
        self._handle = self._kernel.int_ptr
        self._set_argument, self._enqueue = _entry_points()
        self._sizes = (
            struct.pack("3N", *map(mul, launch.grid, launch.block)),
            struct.pack("3N", *launch.block),
        )
        codes, local_bytes = launch.kernel.codes, dict(launch.local_bytes)
        for place, nbytes in local_bytes.items():
            # OpenCL refuses a size of 0.
            _check(self._set_argument(self._handle, place, max(nbytes, 1), None))
        given = [place for place in range(len(codes) + len(local_bytes)) if place not in local_bytes]
        places = list(zip(given, codes, strict=True))
        own = list(zip(places, leading, strict=False))
        self._passed = {place: arg.position for place, arg in own if isinstance(arg, Passed)}
        fixed = {place: arg for place, arg in own if place not in self._passed}
        self._set(list(fixed), list(fixed.values()))
        self._rest = places[len(leading) :]

    def take(self, arguments: Sequence[Any]) -> "_Bound":
        """Sets the call's arguments."""
        if self._passed:
            self._set(list(self._passed), [arguments[position] for position in self._passed.values()])
        elif self._rest:
            self._set(self._rest, arguments)
        return self

    def _set(self, places: Sequence[tuple[int, str]], arguments: Sequence[Any]) -> None:
        for (place, code), argument in zip(places, arguments, strict=True):
            packed = struct.pack(code, getattr(argument, "int_ptr", argument))
            _check(self._set_argument(self._handle, place, len(packed), packed))

    def enqueue(self, queue: Any, arguments: Sequence[Any]) -> None:
        self.take(arguments)
        _check(self._enqueue(queue.int_ptr, self._handle, 3, None, *self._sizes, 0, None, None))

    def request(self, queue: Any) -> bytes:
        """For `enqueue.c`."""
        handles = struct.pack("3P", symbol_address(self._enqueue), queue.int_ptr, self._handle)
        return b"".join((handles, *self._sizes))


class OpenclDevice(Device):
    has_addresses = False

    def __init__(self, index: int, context: Any = None) -> None:
        self.index = index
        self.native = native = _devices()[index]
        if forks.is_child and not _answers(native):
            forks.refuse_driver("OpenCL")
        self._given_context = context
        # Operators keep the ones that they use.
        self._in_contexts: weakref.WeakValueDictionary[Any, OpenclDevice] = weakref.WeakValueDictionary()
        self.info = DeviceInfo(
            kind="opencl",
            name=f"opencl:{index}",
            model=native.name.strip(),
            units=native.max_compute_units,
            memory=native.global_mem_size,
            block_threads=native.max_work_group_size,
            shared_bytes=native.local_mem_size,
            float64="cl_khr_fp64" in native.extensions,
            capability=(
                10 * native.compute_capability_major_nv + native.compute_capability_minor_nv
                if "cl_nv_device_attribute_query" in native.extensions
                else 0
            ),
            emulating_vector_bytes=(
                max(4 * native.native_vector_width_float, 16)
                if native.type == cl.device_type.CPU and native.platform.name == _POCL
                else 0
            ),
            compiler=_compiler(native),
        )

    @classmethod
    def on_queue(cls, queue: Any) -> "OpenclDevice":
        """The device of a caller's queue, with that as its stream."""
        if queue.device not in _devices():
            raise InputError(f"the queue is on a sub-device of {queue.device.name}; use a whole device")
        device = cls(_devices().index(queue.device), queue.context)
        vars(device)["stream"] = queue
        device.is_callers_stream = True
        # For its checks of the queue.
        device.reaching(queue)
        return device

    @cached_property
    def stream(self) -> Any:
        with _driver():
            queue = cl.CommandQueue(self._given_context or cl.Context([self.native]), self.native)
        # setdefault, so that threads which race here agree on one.
        return vars(self).setdefault("stream", queue)

    def compile(self, kernel: Kernel) -> Any:
        forks.require_driver("OpenCL")
        context, native = self.stream.context, self.native
        flags = ["-w", *kernel.flags]
        built = []

        def from_source() -> Any:
            # PyOpenCL's own cache would be a second one, outside our directory.
            return cl.Program(context, _source(kernel)).build(flags, [native], cache_dir=False)

        def build() -> bytes:
            built.append(from_source())
            return bytes(built[0].binaries[built[0].devices.index(native)])

        key = [kernel.source, flags, native.name, _compiler(native)]
        with _compiling():
            # PoCL has a cache of its own. Asked for a binary, it compiles each kernel for any size of
            # work-group, which takes longer than the build for the launch's size, and never runs. But only a
            # binary stays what was verified when a header changes.
            if native.platform.name == _POCL and not kernel.reads_files:
                logging.getLogger(__name__).debug("building %s with PoCL", kernel.entry)
                return from_source()
            binary = compiled(key, build, name=kernel.entry)[1]
            return built[0] if built else cl.Program(context, [native], [binary]).build(flags, [native])

    def fingerprint(self, kernel: Kernel) -> str:
        """See `fingerprints`. Drivers show no preprocessed text, so this compiles without linking.

        What NVIDIA's driver gives depends on what the process has built before. So call it in a process that
        builds nothing.
        """
        with suppress(CompileError), _compiling():
            # Made in the usual way, it would warn of bypassing PyOpenCL's cache, which we do not use.
            unit = cl.Program(cl._cl._Program(self.stream.context, _source(kernel)))
            unit.compile(["-w", *kernel.flags], [self.native])
            return fingerprints.of_bytes(bytes(unit.binaries[unit.devices.index(self.native)]))
        return fingerprints.REFUSED

    def allocate(self, nbytes: int) -> Buffer:
        with _driver():
            # OpenCL has no empty buffers.
            return Buffer(cl.Buffer(self.stream.context, cl.mem_flags.READ_WRITE, max(nbytes, 1)), nbytes)

    def write(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        if array.nbytes:
            with _driver():
                cl.enqueue_copy(self.stream, buffer.handle, array, dst_offset=offset)
                self.stream.finish()

    def read(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        if array.nbytes:
            with _driver():
                cl.enqueue_copy(self.stream, array, buffer.handle, src_offset=offset)

    def copy(self, stream: Any, target: Buffer, source: Buffer, offsets: tuple[int, int] = (0, 0)) -> None:
        if source.nbytes:
            where = {"byte_count": source.nbytes, "dst_offset": offsets[0], "src_offset": offsets[1]}
            with _driver():
                cl.enqueue_copy(stream, target.handle, source.handle, **where)

    def window(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        with _driver():
            return Buffer(buffer.handle.get_sub_region(offset, max(nbytes, 1)), nbytes, buffer)

    def prepare(self, launches: Sequence[Launch]) -> LoadedProgram:
        return _OpenclProgram(self, [launch for launch in launches if all(launch.grid)])

    def reaching(self, queue: Any) -> Device:
        if queue.device != self.native:
            raise InputError(f"the arrays are on {queue.device.name}, and the kernel is for {self.info}")
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise InputError("the queue runs its work out of order; use an in-order queue")
        if queue.context == self.stream.context:
            return self
        if (other := self._in_contexts.get(queue.context)) is None:
            other = self._in_contexts.setdefault(queue.context, OpenclDevice(self.index, queue.context))
        return other

    def shares_memory_with(self, other: Device) -> bool:
        return bool(self.stream.context == other.stream.context)

    def follow(self, queue: Any, leader: Any) -> None:
        if queue.context != leader.context:
            raise InputError("the arrays are of different OpenCL contexts; make them all in one")
        with _driver():
            marker = cl.enqueue_marker(leader)
            leader.flush()
            cl.enqueue_barrier(queue, wait_for=[marker])

    def wait(self, queue: Any) -> None:
        with _driver():
            queue.finish()

    def failure(self, status: int) -> DeviceError:
        return _failure(status)

    def synchronize(self) -> None:
        with _driver():
            self.stream.finish()

    def clock(self, work: Work, repeats: int) -> Clock:
        """Wall time to drain the queue. OpenCL has no graphs, so a caller waits on the launches too."""

        def sample() -> float:
            with _driver():
                self.stream.finish()
                start = time.perf_counter()
                for _ in range(repeats):
                    work(self.stream)
                self.stream.finish()
                return (time.perf_counter() - start) / repeats

        return sample


class _OpenclProgram(LoadedProgram):
    def __init__(self, device: OpenclDevice, launches: Sequence[Launch]) -> None:
        super().__init__(device, launches)
        built: dict[Any, Any] = {}
        for kernel in {launch.kernel for launch in launches}:
            if (unit := (kernel.source, *kernel.flags)) not in built:
                built[unit] = device.compile(kernel)
        self._units = [built[each.kernel.source, *each.kernel.flags] for each in launches]
        # A queue runs its work in order, so scratch for each queue is enough.
        self._queued: dict[Any, tuple[list[_Bound], Frame]] = {}
        # A kernel object holds its arguments until it is queued.
        self._lock = forks.lock()

    def _on(self, queue: Any) -> tuple[list[_Bound], Frame]:
        key = queue if self._scratch else None
        if key not in self._queued:
            frame = self.new_frame()
            self._queued[key] = list(map(_Bound, self._units, self.launches, frame.arguments)), frame
        return self._queued[key]

    def __call__(self, queue: Any, *arguments: Any) -> None:
        with self._lock, _driver():
            for bound in self._on(queue)[0]:
                bound.enqueue(queue, arguments)

    def steps(self, queue: Any, arguments: Sequence[Any], frame: Frame | None = None) -> list[NativeStep]:
        """The arguments are set in new kernel objects, and are not in the requests."""
        with self._lock, _driver():
            frame = frame or self._on(queue)[1]
            launches = zip(self._units, self.launches, frame.arguments, strict=True)
            kernels = [_Bound(*each).take(arguments) for each in launches]
        return [
            NativeStep(_enqueuer(), each.request(queue), (), True, (self, frame, each)) for each in kernels
        ]
