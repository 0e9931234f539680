"""An NVIDIA GPU as a device, through the driver API, in the context that PyTorch and CuPy use."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from cuda.bindings import driver as cu

from tilewright.errors import DeviceError, DeviceMissingError
from tilewright.runtime import nvrtc
from tilewright.runtime.device import Bindings, Buffer, Clock, Device, DeviceInfo, Program, Work
from tilewright.runtime.kernel import Array, Kernel, Launch

_NON_BLOCKING = 1
_PER_THREAD_STREAM = 2
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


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
            return int(check(cu.cuStreamCreate(_NON_BLOCKING)))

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


class _Step:
    """One launch, with a block of memory for its arguments and the table of their addresses."""

    def __init__(self, device: CudaDevice, launch: Launch) -> None:
        signature = launch.kernel.signature
        layout = struct.Struct(signature)
        self.block = ctypes.create_string_buffer(layout.size)
        ends = [struct.calcsize(signature[: i + 1]) for i in range(len(signature))]
        offsets = [end - struct.calcsize(code) for end, code in zip(ends, signature, strict=True)]
        self._table = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(self.block) + at for at in offsets))
        self.table = ctypes.addressof(self._table)
        self.pack_into = layout.pack_into
        self.shape = (device.function(launch.kernel), launch.blocks, 1, 1, launch.threads, 1, 1, 0)


class _Program:
    def __init__(self, device: CudaDevice, launches: Sequence[Launch]) -> None:
        launches = [launch for launch in launches if launch.blocks]
        self._device = device
        self._context = int(device.context)
        self._steps = [_Step(device, launch) for launch in launches]
        self._bindings = Bindings(device, launches)
        self._frames: dict[Hashable, tuple[list[tuple[_Step, tuple[Any, ...]]], list[Buffer]]] = {}
        self._lock = threading.Lock()

    def run(self, stream: int, *arguments: Any) -> None:
        if int(cu.cuCtxGetCurrent()[1]) != self._context:
            with self._device.current():
                return self.run(stream, *arguments)
        key = _queue_of(stream) if self._bindings.has_scratch else None
        with self._lock:
            if key not in self._frames:
                leading, scratch = self._bindings.frame()
                self._frames[key] = list(zip(self._steps, leading, strict=True)), scratch
            for step, args in self._frames[key][0]:
                step.pack_into(step.block, 0, *args, *arguments)
                check(cu.cuLaunchKernel(*step.shape, stream, step.table, 0))
        return None


def _queue_of(stream: int) -> Hashable:
    """Equal for two calls only if the GPU runs them in turn, so that they can share scratch."""
    if stream and check(cu.cuStreamIsCapturing(stream)):
        # A graph can be replayed on any stream, beside other graphs captured on this one.
        return stream, "capture", int(cu.cuStreamGetCaptureInfo(stream)[2])
    return (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
