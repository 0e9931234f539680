"""A trial capture of a callable's GPU work, which shows whether a CUDA graph would hold all of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from tilewright.core.errors import DeviceError
from tilewright.runtime.cuda_launch import check
from tilewright.runtime.device import Work

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_BLOCKING = 0


@cache
def _capturing_stream(device: Any) -> int:
    """While a blocking stream is captured, the driver refuses work on the default stream, such as Numba's."""
    with device.current():
        return int(check(cu.cuStreamCreate(_BLOCKING)))


@contextmanager
def captured(device: Any, work: Work) -> Iterator[Work | None]:
    """Yields a replay of the work. None if it raised, waited, used the default stream, or queued nothing."""
    stream, is_whole = _capturing_stream(device), False
    with ExitStack() as stack:
        stack.enter_context(device.current())
        check(cu.cuStreamBeginCapture(stream, _RELAXED))
        try:
            with suppress(DeviceError):
                work(stream)
                is_whole = True
        finally:
            status, graph = cu.cuStreamEndCapture(stream)
        replay = None
        if not status:
            stack.callback(cu.cuGraphDestroy, graph)
            if is_whole and cu.cuGraphGetNodes(graph)[-1]:
                status, instance = cu.cuGraphInstantiate(graph, 0)
                if not status:
                    stack.callback(cu.cuGraphExecDestroy, instance)

                    def replay(stream: int) -> None:
                        check(cu.cuGraphLaunch(instance, stream))

        yield replay
