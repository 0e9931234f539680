"""An NVIDIA GPU as a device, through the driver API, in the context that PyTorch and CuPy use."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from cuda.bindings import driver as cu

from tilewright.errors import DeviceError, DeviceMissingError
from tilewright.runtime import nvrtc
from tilewright.runtime.device import Bindings, Buffer, Clock, Device, DeviceInfo, Program, Work
from tilewright.runtime.kernel import Array, Kernel, Launch

_API_VERSION = 12000
_NON_BLOCKING = 1
_PER_THREAD_STREAM = 2
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_Step = tuple[Callable[..., None], Callable[[], int]]
"""Sets a call's arguments; launches."""


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status, which must be success."""
    if result[0]:
        raise DeviceError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


def count() -> int:
    try:
        check(cu.cuInit(0))
    except (RuntimeError, DeviceError) as error:
        cause = error if isinstance(error, DeviceError) else "no NVIDIA driver was found"
        raise DeviceMissingError(
            f"cannot use CUDA: {cause}; it needs an NVIDIA GPU with driver 580 or newer"
        ) from error
    nvrtc.version()
    return int(check(cu.cuDeviceGetCount()))


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self._device = check(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cu.cuDeviceGetAttribute(code, self._device)))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = f"sm_{major}{minor}"
        self.info = DeviceInfo(
            kind="cuda",
            name=f"cuda:{index}",
            model=check(cu.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode(),
            units=attribute("MULTIPROCESSOR_COUNT"),
            memory=check(cu.cuDeviceTotalMem(self._device)),
            block_threads=attribute("MAX_THREADS_PER_BLOCK"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
        )
        self._modules: dict[bytes, Any] = {}

    @cached_property
    def context(self) -> Any:
        return check(cu.cuDevicePrimaryCtxRetain(self._device))

    @cached_property
    def stream(self) -> int:
        with self.current():
            # setdefault, so that threads which race here agree on one.
            return int(vars(self).setdefault("stream", int(check(cu.cuStreamCreate(_NON_BLOCKING)))))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this device current, and lets memory come and go without spoiling a graph capture."""
        check(cu.cuCtxPushCurrent(self.context))
        mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
        try:
            yield
        finally:
            if mode is not None:
                cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        """Calls `release(handle)` once `owner` is gone. At exit the driver releases everything itself."""

        def finalize() -> None:
            with suppress(DeviceError), self.current():
                release(handle)

        weakref.finalize(owner, finalize).atexit = False

    def compile(self, kernel: Kernel) -> bytes:
        return nvrtc.cubin(kernel, self.architecture)

    def function(self, kernel: Kernel) -> Any:
        binary = self.compile(kernel)
        with self.current():
            if binary not in self._modules:
                self._modules[binary] = check(cu.cuModuleLoadData(binary))
            return check(cu.cuModuleGetFunction(self._modules[binary], kernel.entry.encode()))

    def allocate(self, nbytes: int) -> Buffer:
        if not nbytes:
            return Buffer(0, 0)
        with self.current():
            buffer = Buffer(int(check(cu.cuMemAlloc(nbytes))), nbytes)
        self.release_with(buffer, cu.cuMemFree, buffer.handle)
        return buffer

    def write(self, buffer: Buffer, array: Array) -> None:
        self._copy(cu.cuMemcpyHtoDAsync, buffer.handle, array.ctypes.data, array.nbytes)

    def read(self, buffer: Buffer, array: Array) -> None:
        self._copy(cu.cuMemcpyDtoHAsync, array.ctypes.data, buffer.handle, array.nbytes)

    def _copy(self, copy: Callable[..., Any], target: int, source: int, nbytes: int) -> None:
        if nbytes:
            with self.current():
                check(copy(target, source, nbytes, self.stream))
                check(cu.cuStreamSynchronize(self.stream))

    def prepare(self, launches: Sequence[Launch]) -> Program:
        return _Program(self, launches).run

    def clock(self, work: Work, repeats: int) -> Clock:
        """Events around the replay of a graph, so that the host's launch rate stays out of the time."""
        with self.current():
            stream = check(cu.cuStreamCreate(_NON_BLOCKING))
            check(cu.cuStreamBeginCapture(stream, _RELAXED))
            try:
                for _ in range(repeats):
                    work(int(stream))
            finally:
                captured = cu.cuStreamEndCapture(stream)
            graph = check(cu.cuGraphInstantiate(check(captured), 0))
            check(cu.cuGraphDestroy(captured[1]))
            start, stop = check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))

        # The default argument keeps alive the memory that the graph points into.
        def sample(work: Work = work) -> float:
            with self.current():
                # The GPU runs this first replay while the host queues the timed one behind it.
                check(cu.cuGraphLaunch(graph, stream))
                check(cu.cuEventRecord(start, stream))
                check(cu.cuGraphLaunch(graph, stream))
                check(cu.cuEventRecord(stop, stream))
                check(cu.cuEventSynchronize(stop))
                return float(check(cu.cuEventElapsedTime(start, stop))) / 1e3 / repeats

        self.release_with(sample, cu.cuGraphExecDestroy, graph)
        self.release_with(sample, cu.cuEventDestroy, start)
        self.release_with(sample, cu.cuEventDestroy, stop)
        self.release_with(sample, cu.cuStreamDestroy, stream)
        return sample


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@cache
def _raw(name: str, may_wait: bool = False) -> Any:
    """A driver function through ctypes, which is quicker than the bindings, for the path of every call."""
    address = check(cu.cuGetProcAddress(name.encode(), _API_VERSION, 0)[:2])
    # Only CFUNCTYPE lets go of the GIL.
    return (ctypes.CFUNCTYPE if may_wait else ctypes.PYFUNCTYPE)(ctypes.c_int)(int(address))


def _step(function: Any, launch: Launch, leading: tuple[Any, ...], stream: int) -> _Step:
    """One launch on one stream, with a block of memory for its arguments and the table of their addresses."""
    signature = launch.kernel.signature
    ends = [struct.calcsize(signature[: i + 1]) for i in range(len(signature))]
    offsets = [end - struct.calcsize(code) for end, code in zip(ends, signature, strict=True)]
    block = ctypes.create_string_buffer(struct.calcsize(signature))
    table = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(block) + at for at in offsets))
    packed = struct.pack(signature[: len(leading)], *leading)
    layout = struct.Struct(f"{len(packed)}s{signature[len(leading) :]}")
    config = _Config((launch.blocks, 1, 1), (launch.threads, 1, 1), 0, stream)
    # ctypes passes these as they are, where it would convert a plain number at each call.
    pointers = ctypes.byref(config), ctypes.c_void_p.from_param(int(function)), ctypes.byref(table), None
    return partial(layout.pack_into, block, 0, packed), partial(_raw("cuLaunchKernelEx", True), *pointers)


class _Program:
    def __init__(self, device: CudaDevice, launches: Sequence[Launch]) -> None:
        self._launches = [launch for launch in launches if launch.blocks]
        self._functions = [device.function(launch.kernel) for launch in self._launches]
        self._bindings = Bindings(device, self._launches)
        # The arrays are on the device now.
        self._launches = [replace(launch, args=()) for launch in self._launches]
        self._device, self._context = device, int(device.context)
        self._frames: dict[Hashable, tuple[list[_Step], list[Buffer]]] = {}
        # It guards the argument blocks and these two answers.
        self._lock = threading.Lock()
        self._current, self._capturing = ctypes.c_void_p(), ctypes.c_int()
        self._ask_current = partial(_raw("cuCtxGetCurrent"), ctypes.byref(self._current))
        self._ask_capturing, self._capturing_at = (
            _raw("cuStreamIsCapturing", True),
            ctypes.byref(self._capturing),
        )

    def run(self, stream: int, *arguments: Any) -> None:
        with self._lock:
            self._ask_current()
            if self._current.value == self._context:
                key = self._queue_of(stream) if stream and self._bindings.has_scratch else stream
                for set_arguments, launch in (self._frames.get(key) or self._new_frame(key, stream))[0]:
                    set_arguments(*arguments)
                    if status := launch():
                        check((cu.CUresult(status),))
                return
        with self._device.current():
            self.run(stream, *arguments)

    def _new_frame(self, key: Hashable, stream: int) -> tuple[list[_Step], list[Buffer]]:
        leading, scratch = self._bindings.frame()
        parts = zip(self._functions, self._launches, leading, strict=True)
        self._frames[key] = [_step(*part, stream) for part in parts], scratch
        return self._frames[key]

    def _queue_of(self, stream: int) -> Hashable:
        """Equal for two calls only if the GPU runs them in turn, so that they can share scratch."""
        if self._ask_capturing(ctypes.c_void_p(stream), self._capturing_at) or self._capturing.value:
            # A graph can be replayed on any stream, beside other graphs captured on this one.
            return stream, "capture", int(check(cu.cuStreamGetCaptureInfo(stream)[:3]))
        return (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
