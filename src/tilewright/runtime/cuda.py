"""An NVIDIA GPU as a device, through the driver API, in the context that PyTorch and CuPy use."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

from cuda.bindings import driver as cu

from tilewright.core.errors import DeviceError, DeviceMissingError
from tilewright.core.program import Array, Buffer, Kernel, Launch
from tilewright.runtime import forks, nvrtc
from tilewright.runtime.cpu import load_library, symbol_address
from tilewright.runtime.device import Bindings, Clock, Device, DeviceInfo, Executable, Native, Work
from tilewright.runtime.sources import PRELUDES, read_source

_API_VERSION = 12000
_NON_BLOCKING = 1
_PER_THREAD_STREAM = 2
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_CAPTURING = -1
_RECORD_IN_GRAPH = 1
_NEEDS = "it needs an NVIDIA GPU with driver 580 or newer"


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status, which must be success."""
    if result[0]:
        forks.require_driver("CUDA")
        raise DeviceError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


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


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self._device = check(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cu.cuDeviceGetAttribute(code, self._device)))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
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
        self._modules: dict[bytes, Any] = {}
        self.clock_stream: int | None = None
        """Clocks' graphs are captured and replayed here, in turn, so they can share a program's scratch."""
        self._clock_lock = forks.lock()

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
            return check(cu.cuModuleGetFunction(self._modules[binary], nvrtc.symbol(kernel, binary)))

    def allow_dynamic_shared(self, function: int) -> None:
        """Always all there is, since operators that need different amounts share a function."""
        most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.current():
            check(cu.cuFuncSetAttribute(function, most, self.info.dynamic_shared_bytes))

    def allocate(self, nbytes: int) -> Buffer:
        if not nbytes:
            return Buffer(0, 0)
        with self.current():
            buffer = Buffer(int(check(cu.cuMemAlloc(nbytes))), nbytes)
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

    def copy(self, stream: int, target: Buffer, source: Buffer) -> None:
        with self.current():
            check(cu.cuMemcpyDtoDAsync(target.handle, source.handle, source.nbytes, stream))

    @property
    def serial(self) -> str:
        """Processes may number a machine's GPUs differently."""
        return bytes(check(cu.cuDeviceGetUuid(self._device)).bytes).hex()

    def prepare(self, launches: Sequence[Launch]) -> Executable:
        return _Program(self, launches).run

    def reload(self, program: Executable, launches: Sequence[Launch]) -> bool:
        return _owner(program).reload(launches)

    def in_c(self, program: Executable, stream: int) -> Native | None:
        return _owner(program).in_c(stream)

    def in_graph(self, program: Executable) -> bool:
        return _owner(program).captured

    def synchronize(self) -> None:
        with self.current():
            check(cu.cuCtxSynchronize())

    def failure(self, status: int) -> DeviceError:
        forks.require_driver("CUDA")
        return DeviceError(f"the CUDA driver reports {cu.CUresult(status).name}")

    def _capture(self, work: Work, repeats: int) -> Any:
        with self._clock_lock, self.current():
            stream = self.clock_stream = self.clock_stream or int(check(cu.cuStreamCreate(_NON_BLOCKING)))
            check(cu.cuStreamBeginCapture(stream, _RELAXED))
            try:
                for _ in range(repeats):
                    work(stream)
            finally:
                captured = cu.cuStreamEndCapture(stream)
            graph = check(cu.cuGraphInstantiate(check(captured), 0))
            check(cu.cuGraphDestroy(captured[1]))
        return graph

    def as_graph(self, work: Work) -> Work:
        """The work must have no scratch. A stream that is itself being captured gets its launches."""
        graph = self._capture(work, 1)
        library, driver = _launcher()
        request = partial(struct.Struct("11P").pack, *driver, int(self.context), int(graph))
        launch = library.replay

        def replay(stream: int) -> None:
            if (status := launch(request(stream, 0))) == _CAPTURING:
                work(stream)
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


@cache
def _launcher() -> tuple[ctypes.CDLL, list[int]]:
    """`launch.c`, and the addresses of the driver's functions that it calls."""
    names = (
        b"cuCtxGetCurrent",
        b"cuCtxPushCurrent",
        b"cuCtxPopCurrent",
        b"cuStreamIsCapturing",
        b"cuLaunchKernelEx",
        b"cuTensorMapEncodeTiled",
        b"cuGraphLaunch",
    )
    addresses = [int(check(cu.cuGetProcAddress(name, _API_VERSION, 0)[:2])) for name in names]
    return load_library(read_source(PRELUDES / "launch.c"), []), addresses


class _Program:
    """Calls share a frame, with its scratch, only if the GPU runs them in turn."""

    def __init__(self, device: CudaDevice, launches: Sequence[Launch]) -> None:
        launches = [launch for launch in launches if all(launch.grid)]
        self._device, self._outline = device, _outline(launches)
        self._bindings = Bindings(device, launches)
        functions = {kernel: int(device.function(kernel)) for kernel in {each.kernel for each in launches}}
        self._shapes = []
        for launch in launches:
            if launch.shared_bytes > device.info.shared_bytes:
                device.allow_dynamic_shared(functions[launch.kernel])
            shape = *launch.grid, *launch.block, launch.shared_bytes, launch.overlap
            self._shapes.append((launch.kernel.codes, functions[launch.kernel], shape, _mapping(launch)))
        library, self._driver = _launcher()
        self._launch = library.launch
        self._frames: dict[Hashable, list[partial[bytes]]] = {}
        self._scratch: list[Buffer] = []
        self.captured = False
        # Keeps the launches of one call together on their stream.
        self._lock = forks.lock()

    def run(self, stream: int, *arguments: Any, capture: int | None = None) -> None:
        shared = capture is None and stream != _PER_THREAD_STREAM
        key = stream if shared else (stream, capture, threading.get_ident())
        with self._lock:
            for request in self._frames.get(key) or self._new_frame(key, stream, capture):
                if status := self._launch(request(*arguments)):
                    break
            else:
                return
        if status == _CAPTURING:
            # A graph can be replayed on any stream, beside other graphs captured on this one.
            with self._device.current():
                capture = int(check(cu.cuStreamGetCaptureInfo(stream)[:3]))
            self.run(stream, *arguments, capture=capture)
        else:
            raise self._device.failure(status)

    def reload(self, launches: Sequence[Launch]) -> bool:
        launches = [launch for launch in launches if all(launch.grid)]
        if _outline(launches) != self._outline:
            return False
        with self._lock:
            self._device.synchronize()
            self._bindings.rewrite(launches)
        return True

    def in_c(self, stream: int) -> Native | None:
        """Scratch needs the lock, and a frame for each capture."""
        if self._bindings.has_scratch:
            return None
        with self._lock:
            frame = self._frames.get(stream) or self._new_frame(stream, stream, None)
        return Native([(symbol_address(self._launch), request.args[0]) for request in frame], has_status=True)

    def _new_frame(self, key: Hashable, stream: int, capture: int | None) -> list[partial[bytes]]:
        """For each launch, a function from a call's arguments to the request that `launch.c` takes."""
        leading, scratch = self._bindings.frame()
        self._scratch += scratch
        self.captured |= capture is not None
        unless_capturing = (
            self._bindings.has_scratch and stream not in (0, self._device.clock_stream) and capture is None
        )
        frame: list[partial[bytes]] = []
        for (signature, function, shape, mapping), args in zip(self._shapes, leading, strict=True):
            handles = (
                *self._driver,
                int(self._device.context),
                function,
                stream,
                ctypes.addressof(mapping) if mapping else 0,
            )
            head = struct.pack("11P10N", *handles, *shape, unless_capturing, struct.calcsize(signature))
            head += struct.pack(signature[: len(args)], *args)
            frame.append(partial(struct.Struct(f"{len(head)}s{signature[len(args) :]}").pack, head))
        self._frames[key] = frame
        return frame


def _mapping(launch: Launch) -> Any:
    """The `mapping_t` of `launch.c`, if the launch has tensor maps."""
    if not launch.maps:
        return None
    codes = launch.kernel.codes
    offsets = [struct.calcsize(f"{codes[:place]}0{code}") for place, code in enumerate(codes)]
    packed = struct.pack("2N", len(launch.maps), len(offsets))
    for each in launch.maps:
        sizes, box = ((*some, *[1] * 5)[:5] for some in (each.sizes, each.box))
        strides = (*(stride * each.itemsize for stride in each.strides), *[0] * 4)[:4]
        lines = -1 if each.lines_parameter is None else offsets[each.lines_parameter]
        kind, swizzle = (
            (1, 2, 4).index(each.itemsize),
            (16, 32, 64, 128).index(each.box[0] * each.itemsize),
        )
        packed += struct.pack(
            "Nn9N8I", offsets[each.parameter], lines, *sizes, *strides, *box, len(each.sizes), kind, swizzle
        )
    return ctypes.create_string_buffer(packed + struct.pack(f"{len(offsets)}N", *offsets))


def _outline(launches: Sequence[Launch]) -> list[object]:
    """All there is to them but what their arrays hold."""
    return [
        (
            each.kernel,
            each.grid,
            each.block,
            each.shared_bytes,
            [getattr(arg, "nbytes", arg) for arg in each.args],
        )
        for each in launches
    ]


def _owner(program: Any) -> _Program:
    """Programs are bound methods, which are quicker to call than objects."""
    owner: _Program = program.__self__
    return owner
