"""An NVIDIA GPU as a device, through the driver API, in the context that PyTorch and CuPy use."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

from cuda.bindings import driver as cu

from tilewright.core.errors import DeviceError, DeviceMissingError
from tilewright.core.program import Array, Buffer, Kernel, Launch
from tilewright.runtime import cuda_graphs, forks, nvrtc
from tilewright.runtime.cuda_launch import CudaProgram, check, graph_launcher, release_finished_graphs
from tilewright.runtime.device import Clock, Device, DeviceInfo, DeviceTooOld, LoadedProgram, Work

_NON_BLOCKING = 1
_RECORD_IN_GRAPH = 1
_NO_TIMING = 2
_NEEDS = "it needs an NVIDIA GPU with driver 580 or newer, or with the extra [cuda12] a driver for CUDA 12"


def count() -> int:
    try:
        check(started := cu.cuInit(0))
    except RuntimeError as error:
        raise DeviceMissingError(f"cannot use CUDA: no NVIDIA driver was found; {_NEEDS}") from error
    except DeviceError as error:
        if forks.is_child and started[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            forks.refuse_driver("CUDA")
        raise DeviceMissingError(f"cannot use CUDA: {error}; {_NEEDS}") from error
    forks.driver_started("CUDA")
    nvrtc.version()
    return int(check(cu.cuDeviceGetCount()))


def current_index() -> int:
    """The device that PyTorch, CuPy or other code has made current on this thread."""
    # PyTorch may have noted a device without yet telling the driver.
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    count()
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self._device = check(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cu.cuDeviceGetAttribute(code, self._device)))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if not nvrtc.supports(10 * major + minor):
            raise DeviceTooOld(
                f"cuda:{index} has compute capability {major}.{minor}, for which the installed NVRTC makes "
                "no code; for an older GPU, install Tilewright with its extra [cuda12] in place of [cuda]"
            )
        self.architecture = nvrtc.architecture_of(10 * major + minor)
        self.info = DeviceInfo(
            kind="cuda",
            name=f"cuda:{index}",
            model=check(cu.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode(),
            units=attribute("MULTIPROCESSOR_COUNT"),
            memory=check(cu.cuDeviceTotalMem(self._device)),
            block_threads=attribute("MAX_THREADS_PER_BLOCK"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            capability=10 * major + minor,
            dynamic_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cache_bytes=attribute("L2_CACHE_SIZE"),
            # Kilohertz and bits, at two transfers a cycle.
            peak_bandwidth=attribute("MEMORY_CLOCK_RATE") * 2e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
            compiler=nvrtc.identity(),
        )
        self.is_exclusive = attribute("COMPUTE_MODE") != 0
        self._modules: weakref.WeakValueDictionary[bytes, Buffer] = weakref.WeakValueDictionary()
        self.clock_stream: int | None = None
        """Clocks' graphs are captured and replayed here, in turn, so they can share a program's scratch."""
        self._clock_lock = forks.reentrant_lock()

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
        forks.require_driver("CUDA")
        check(cu.cuCtxPushCurrent(self.context))
        mode = cu.cuThreadExchangeStreamCaptureMode(cuda_graphs.RELAXED)[1]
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

    def function(self, kernel: Kernel) -> tuple[int, object]:
        """Its handle, and its module, which is unloaded when the last reference to it goes."""
        binary = self.compile(kernel)
        with self.current():
            if (module := self._modules.get(binary)) is None:
                handle = self._with_room(cu.cuModuleLoadData, binary)
                module = self._modules[binary] = Buffer(handle, len(binary))
                self.release_with(module, cu.cuModuleUnload, handle)
            return int(check(cu.cuModuleGetFunction(module.handle, nvrtc.symbol(kernel, binary)))), module

    def _with_room(self, allocate: Callable[[Any], tuple[Any, ...]], what: Any) -> Any:
        """If memory has run out, it tries again once the libraries have given back what they hold unused."""
        release_finished_graphs()
        if (result := allocate(what))[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            gc.collect()
            self.release_cached_memory()
            result = allocate(what)
        return check(result)

    def release_cached_memory(self) -> None:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            with cupy.cuda.Device(self.index):
                cupy.get_default_memory_pool().free_all_blocks()

    def allow_dynamic_shared(self, function: int) -> None:
        """Always all there is, since operators that need different amounts share a function."""
        most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.current():
            check(cu.cuFuncSetAttribute(function, most, self.info.dynamic_shared_bytes))

    def allocate(self, nbytes: int) -> Buffer:
        if not nbytes:
            return Buffer(0, 0)
        with self.current():
            buffer = Buffer(int(self._with_room(cu.cuMemAlloc, nbytes)), nbytes)
        self.release_with(buffer, cu.cuMemFree, buffer.handle)
        return buffer

    def zeros(self, nbytes: int) -> Buffer:
        buffer = self.allocate(nbytes)
        self._copy(cu.cuMemsetD8Async, buffer.handle, 0, nbytes)
        return buffer

    def write(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        self._copy(cu.cuMemcpyHtoDAsync, buffer.handle + offset, array.ctypes.data, array.nbytes)

    def read(self, buffer: Buffer, array: Array, offset: int = 0) -> None:
        self._copy(cu.cuMemcpyDtoHAsync, array.ctypes.data, buffer.handle + offset, array.nbytes)

    def _copy(self, copy: Callable[..., Any], target: int, source: int, nbytes: int) -> None:
        if nbytes:
            with self.current():
                check(copy(target, source, nbytes, self.stream))
                check(cu.cuStreamSynchronize(self.stream))

    def copy(self, stream: int, target: Buffer, source: Buffer, offsets: tuple[int, int] = (0, 0)) -> None:
        ends = target.handle + offsets[0], source.handle + offsets[1]
        with self.current():
            check(cu.cuMemcpyDtoDAsync(*ends, source.nbytes, stream))

    @property
    def serial(self) -> str:
        """Processes may number a machine's GPUs differently."""
        return bytes(check(cu.cuDeviceGetUuid(self._device)).bytes).hex()

    def prepare(self, launches: Sequence[Launch]) -> LoadedProgram:
        return CudaProgram(self, [launch for launch in launches if all(launch.grid)])

    def current_stream(self) -> int:
        """PyTorch's or CuPy's, whichever is not the default stream."""
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        stream = (
            torch._C._cuda_getCurrentRawStream(self.index) if torch and torch.cuda.is_initialized() else 0
        )
        return int(stream or (cupy.cuda.get_current_stream(self.index).ptr if cupy else 0))

    def _in_callers_context(self) -> AbstractContextManager[None]:
        """A default stream's handle means that of the current context, which may be a green one."""
        status, device = cu.cuCtxGetDevice()
        return nullcontext() if not status and int(device) == int(self._device) else self.current()

    def follow(self, stream: int, leader: int) -> None:
        with self._in_callers_context():
            event = check(cu.cuEventCreate(_NO_TIMING))
            try:
                check(cu.cuEventRecord(event, leader))
                check(cu.cuStreamWaitEvent(stream, event, 0))
            finally:
                cu.cuEventDestroy(event)

    def wait(self, stream: int) -> None:
        with self._in_callers_context():
            check(cu.cuStreamSynchronize(stream))

    def synchronize(self) -> None:
        # The driver refuses while a stream is being captured, and spoils the capture.
        with self._clock_lock, self.current():
            check(cu.cuCtxSynchronize())

    def failure(self, status: int) -> DeviceError:
        forks.require_driver("CUDA")
        return DeviceError(f"the CUDA driver reports {cu.CUresult(status).name}")

    @contextmanager
    def _capturing(self) -> Iterator[int]:
        with self._clock_lock, self.current():
            self.clock_stream = self.clock_stream or int(check(cu.cuStreamCreate(_NON_BLOCKING)))
            yield self.clock_stream

    def _capture(self, work: Work, repeats: int) -> Any:
        with self._capturing() as stream:
            return cuda_graphs.repeated(stream, work, repeats)

    def as_graph(self, work: Work, fallback: Work) -> Work:
        """A stream that is itself being captured, or is another context's default one, gets `fallback`."""
        return self._replay_of(self._capture(work, 1), work, fallback)

    def as_loop(self, work: Work, flag: Buffer, seconds: float) -> Work | None:
        """A graph's WHILE node, which drivers before CUDA 12.4 lack."""
        try:
            with self._capturing() as stream:
                graph, kept = cuda_graphs.looped(self, stream, work, flag, seconds)
        except DeviceError:
            return None
        return self._replay_of(graph, (work, kept), work)

    def _replay_of(self, graph: Any, kept: object, fallback: Work) -> Work:
        launch = graph_launcher(self, int(graph))

        # The default argument keeps alive what the graph points into.
        def replay(stream: int, kept: object = kept) -> None:
            if (status := launch(stream)) < 0:
                fallback(stream)
            elif status:
                raise self.failure(status)

        self.release_with(replay, cu.cuGraphExecDestroy, graph)
        return replay

    def clock(self, work: Work, repeats: int) -> Clock:
        """Events around the replay of a graph, so that the host's launch rate stays out of the time."""
        graph, stream = self._capture(work, repeats), self.clock_stream
        with self.current():
            start, stop = check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))

        # The default argument keeps alive the memory that the graph points into.
        def sample(work: Work = work) -> float:
            with self._clock_lock, self.current():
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
        return sample

    def clock_after(self, before: Work, work: Work, repeats: int) -> Clock:
        """One graph, with a pair of events around each run."""
        events: list[Any] = []

        def bracketed(stream: int) -> None:
            events.extend(check(cu.cuEventCreate(0)) for _ in range(2))
            before(stream)
            check(cu.cuEventRecordWithFlags(events[-2], stream, _RECORD_IN_GRAPH))
            work(stream)
            check(cu.cuEventRecordWithFlags(events[-1], stream, _RECORD_IN_GRAPH))

        graph = self._capture(bracketed, repeats)

        def sample(kept: Work = bracketed) -> float:
            with self._clock_lock, self.current():
                check(cu.cuGraphLaunch(graph, self.clock_stream))
                check(cu.cuStreamSynchronize(self.clock_stream))
                times = map(cu.cuEventElapsedTime, events[::2], events[1::2])
                return float(sum(map(check, times))) / 1e3 / repeats

        self.release_with(sample, cu.cuGraphExecDestroy, graph)
        for event in events:
            self.release_with(sample, cu.cuEventDestroy, event)
        return sample
