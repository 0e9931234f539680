"""Launching on CUDA, through `kernels/launch.c`, and the scratch that launches use."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tilewright.core.errors import DeviceError
from tilewright.core.program import Buffer, Launch
from tilewright.runtime import forks
from tilewright.runtime.cpu import load_library, symbol_address
from tilewright.runtime.device import Frame, LoadedProgram, NativeStep, Packer
from tilewright.runtime.sources import PRELUDES, read_source

_API_VERSION = 12000
# As in launch.c.
_CAPTURING, _OTHER_CONTEXT = -1, -2
# Of CUlaunchAttributeID.
_COOPERATIVE, _OVERLAP = 2, 6
_DRIVER_FUNCTIONS = (
    b"cuCtxGetCurrent",
    b"cuCtxGetDevice",
    b"cuCtxPushCurrent",
    b"cuCtxPopCurrent",
    b"cuStreamIsCapturing",
    b"cuLaunchKernelEx",
    b"cuTensorMapEncodeTiled",
    b"cuGraphLaunch",
    b"cuUserObjectCreate",
    b"cuGraphRetainUserObject",
)

_held_by_graphs: dict[int, object] = {}
"""What callers' graphs point into, by the address of the flag that says when each graph has gone."""


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status, which must be success."""
    if result[0]:
        forks.require_driver("CUDA")
        raise DeviceError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


@cache
def _launcher() -> ctypes.CDLL:
    library = load_library(read_source(PRELUDES / "launch.c"), [])
    table = (ctypes.c_void_p * len(_DRIVER_FUNCTIONS)).in_dll(library, "driver")
    table[:] = [int(check(cu.cuGetProcAddress(name, _API_VERSION, 0)[:2])) for name in _DRIVER_FUNCTIONS]
    return library


def graph_launcher(device: Any, graph: int) -> Callable[[int], int]:
    """A function that queues the graph on a stream, and returns the status of `launch.c`."""
    replay, pack, context = _launcher().replay, struct.Struct("3P2N").pack, int(device.context)
    return lambda stream: int(replay(pack(context, graph, stream, device.index, stream != 0)))


def release_finished_graphs() -> None:
    for flag in list(_held_by_graphs):
        with _releasing:
            if flag not in _held_by_graphs or not ctypes.c_int.from_address(flag).value:
                continue
            held = _held_by_graphs.pop(flag)
            ctypes.CDLL(None).free(ctypes.c_void_p(flag))
        del held


_releasing = forks.reentrant_lock()


@dataclass(eq=False)
class _Requests:
    """A program's launches on one stream, over one frame."""

    frame: Frame
    packers: list[Packer]


class CudaProgram(LoadedProgram):
    """Calls share scratch only if the GPU runs them in turn: those of one thread on one stream.

    A captured graph can be replayed on any stream, so it has scratch of its own. It keeps that, and the
    program, alive.
    """

    device: Any

    def __init__(self, device: Any, launches: Sequence[Launch]) -> None:
        super().__init__(device, launches)
        self._outline = _outline(launches)
        self._functions = {kernel: device.function(kernel) for kernel in {each.kernel for each in launches}}
        self._shapes = []
        for launch in launches:
            function, _ = self._functions[launch.kernel]
            if launch.shared_bytes > device.info.shared_bytes:
                device.allow_dynamic_shared(function)
            attribute = _COOPERATIVE if launch.cooperative else _OVERLAP if launch.overlap else 0
            shape = *launch.grid, *launch.block, launch.shared_bytes, attribute
            self._shapes.append((launch.kernel.codes, function, shape, _mapping(launch)))
        self._launch = _launcher().launch
        self._local = threading.local()
        self._on_clock_stream: dict[Hashable, _Requests] = {}
        self._captured: weakref.WeakValueDictionary[Hashable, _Requests] = weakref.WeakValueDictionary()

    def __call__(self, stream: int, *arguments: Any) -> None:
        status = self._run(self._own_requests(stream), arguments)
        context = None
        if status == _OTHER_CONTEXT:
            context = int(check(cu.cuCtxGetCurrent()))
            status = self._run(self._own_requests(stream, context), arguments)
        if status == _CAPTURING:
            status = self._run(self._captured_requests(stream, context), arguments)
        if status:
            raise self.device.failure(status)

    def _run(self, requests: _Requests, arguments: Sequence[Any]) -> int:
        for pack, _, _ in requests.packers:
            if status := self._launch(pack(*arguments)):
                return int(status)
        return 0

    def steps(self, stream: int, arguments: Sequence[Any], frame: Frame | None = None) -> list[NativeStep]:
        requests = self._requests(frame, stream) if frame else self._own_requests(stream)
        launch = symbol_address(self._launch)
        return [
            NativeStep(launch, pack(*arguments), fields, True, (self, frame), positions)
            for pack, fields, positions in requests.packers
        ]

    def reload(self, launches: Sequence[Launch]) -> bool:
        launches = [launch for launch in launches if all(launch.grid)]
        if _outline(launches) != self._outline:
            return False
        self.device.synchronize()
        for launch, args in zip(launches, self._args, strict=True):
            for array, buffer in zip(launch.args, args, strict=True):
                if isinstance(array, np.ndarray) and isinstance(buffer, Buffer):
                    self.device.write(buffer, np.ascontiguousarray(array))
        return True

    def _own_requests(self, stream: int, context: int | None = None) -> _Requests:
        known = self._on_clock_stream if stream == self.device.clock_stream else vars(self._local)
        key: Any = stream, context
        if key not in known:
            known[key] = self._requests(self.new_frame(), stream, context)
        return known[key]

    def _captured_requests(self, stream: int, context: int | None) -> _Requests:
        with self.device.current():
            status, _, capture, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
            check((status,))
            if (requests := self._captured.get((stream, int(capture)))) is None:
                requests = self._requests(self.new_frame(), stream, context, captured=True)
                flag = ctypes.c_void_p()
                if status := _launcher().watch_graph(ctypes.c_void_p(int(graph)), ctypes.byref(flag)):
                    raise self.device.failure(status)
                _held_by_graphs[flag.value or 0] = self, requests
                self._captured[stream, int(capture)] = requests
        return requests

    def _requests(
        self, frame: Frame, stream: int, context: int | None = None, captured: bool = False
    ) -> _Requests:
        device = self.device
        unless_capturing = not captured and stream not in (0, device.clock_stream)
        requests = _Requests(frame, [])
        for (codes, function, shape, mapping), args in zip(self._shapes, frame.arguments, strict=True):
            target = context or int(device.context), function, stream, device.index, unless_capturing
            maps = ctypes.addressof(mapping) if mapping else 0
            head = struct.pack("3P2NP9N", *target, maps, *shape, struct.calcsize(codes))
            requests.packers.append(Packer.of(head, codes, args))
        return requests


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
