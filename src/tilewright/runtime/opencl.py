"""An OpenCL device, through PyOpenCL."""

import ctypes
import struct
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from operator import mul
from typing import Any

import pyopencl as cl

from tilewright.errors import CompileError, DeviceError, DeviceMissingError
from tilewright.runtime.cache import compiled
from tilewright.runtime.device import Bindings, Buffer, Clock, Device, DeviceInfo, Program, Work
from tilewright.runtime.kernel import Array, Kernel, Launch


def _devices() -> list[Any]:
    """Every platform's devices, GPUs first."""
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        found += platform.get_devices()
    if not found:
        raise DeviceMissingError(
            "cannot use OpenCL: no driver offers a device; install your GPU vendor's driver, "
            "or PoCL for the CPU (on Debian: apt install pocl-opencl-icd)"
        )
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def count() -> int:
    return len(_devices())


@contextmanager
def _driver() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the OpenCL driver reports: {error}") from error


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


def _check(status: int) -> None:
    if status:
        raise DeviceError(f"the OpenCL driver reports: {cl.status_code.to_string(status, 'status %d')}")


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
        places = list(enumerate(launch.kernel.signature))
        self._set(places[: len(leading)], leading)
        self._rest = places[len(leading) :]

    def _set(self, places: Sequence[tuple[int, str]], arguments: Sequence[Any]) -> None:
        for (place, code), argument in zip(places, arguments, strict=True):
            if code == "P" and isinstance(argument, cl.SVMPointer):
                self._kernel.set_arg(place, argument)
                continue
            packed = struct.pack(code, getattr(argument, "int_ptr", argument))
            _check(self._set_argument(self._handle, place, len(packed), packed))

    def enqueue(self, queue: Any, arguments: Sequence[Any]) -> None:
        self._set(self._rest, arguments)
        _check(self._enqueue(queue.int_ptr, self._handle, 3, None, *self._sizes, 0, None, None))


class OpenclDevice(Device):
    def __init__(self, index: int, context: Any = None) -> None:
        self.index = index
        self.native = native = _devices()[index]
        self._given_context = context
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
        )

    @cached_property
    def stream(self) -> Any:
        with _driver():
            queue = cl.CommandQueue(self._given_context or cl.Context([self.native]), self.native)
        # setdefault, so that threads which race here agree on one.
        return vars(self).setdefault("stream", queue)

    def compile(self, kernel: Kernel) -> Any:
        context, native = self.stream.context, self.native
        flags = ["-w", *kernel.flags]
        built = []

        def build() -> bytes:
            # PyOpenCL's own cache would be a second one, outside our directory.
            built.append(cl.Program(context, kernel.source).build(flags, [native], cache_dir=False))
            return bytes(built[0].binaries[built[0].devices.index(native)])

        key = [kernel.source, flags, native.platform.version, native.driver_version, native.name]
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                binary = compiled(key, build)[1]
                return built[0] if built else cl.Program(context, [native], [binary]).build(flags, [native])
        except cl.Error as error:
            raise CompileError(f"the OpenCL compiler failed: {error}") from error

    def allocate(self, nbytes: int) -> Buffer:
        with _driver():
            # OpenCL has no empty buffers.
            return Buffer(cl.Buffer(self.stream.context, cl.mem_flags.READ_WRITE, max(nbytes, 1)), nbytes)

    def write(self, buffer: Buffer, array: Array) -> None:
        if array.nbytes:
            with _driver():
                cl.enqueue_copy(self.stream, buffer.handle, array)
                self.stream.finish()

    def read(self, buffer: Buffer, array: Array) -> None:
        if array.nbytes:
            with _driver():
                cl.enqueue_copy(self.stream, array, buffer.handle)

    def prepare(self, launches: Sequence[Launch]) -> Program:
        launches = [launch for launch in launches if all(launch.grid)]
        bindings = Bindings(self, launches)
        built: dict[Any, Any] = {}
        for kernel in {launch.kernel for launch in launches}:
            if (unit := (kernel.source, *kernel.flags)) not in built:
                built[unit] = self.compile(kernel)
        units = [built[each.kernel.source, *each.kernel.flags] for each in launches]
        # A queue runs its work in order, so scratch for each queue is enough.
        frames: dict[Any, tuple[list[_Bound], list[Buffer]]] = {}
        # A kernel object holds its arguments until it is queued.
        lock = threading.Lock()
        # Without their arrays, which the device has now.
        outlines = [replace(launch, args=()) for launch in launches]

        def program(queue: Any, *arguments: Any) -> None:
            key = queue if bindings.has_scratch else None
            with lock, _driver():
                if key not in frames:
                    leading, scratch = bindings.frame()
                    frames[key] = list(map(_Bound, units, outlines, leading)), scratch
                for bound in frames[key][0]:
                    bound.enqueue(queue, arguments)

        return program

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
