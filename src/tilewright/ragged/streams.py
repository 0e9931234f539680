"""Where a plan's work is queued, so that it is ordered with the caller's own."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.ragged.memory import Memory
from tilewright.runtime.arrays import NumpyArrays, OpenclArrays
from tilewright.runtime.device import Device, Stream, Work


class Place:
    """A device, and the buffers that some plans read and write on it."""

    def __init__(self, device: Device, read: Sequence[Memory], written: Sequence[Memory]) -> None:
        self.device, self.read, self.written = device, read, written
        memories = [*written, *read]
        libraries = [
            m.library for m in memories if not isinstance(m.library, NumpyArrays | OpenclArrays | None)
        ]
        self.stream: Callable[[], Stream]
        if libraries and libraries[0]:
            self.stream = partial(libraries[0].stream, None, None)
        elif device.info.kind == "cuda":
            self.stream = partial(_current_stream, int(device.info.name.partition(":")[2]))
        else:
            self.stream = lambda: device.stream
        self._tensors = [memory for memory in dict.fromkeys(memories) if memory.pointer is not None]
        on_opencl = device.info.kind == "opencl"
        self._other_queues = {m.device.stream for m in memories} - {device.stream} if on_opencl else set()

    def caller(self, work: Work) -> Callable[[], object]:
        stream, tensors, others = self.stream, self._tensors, self._other_queues
        followed = [memory for memory in tensors if memory in self.written]
        if not tensors and not others:
            return lambda: work(stream())

        def call() -> None:
            for memory in tensors:
                memory.require_unmoved()
            queue = stream()
            for other in others:
                follow(queue, other)
            work(queue)
            for other in others:
                follow(other, queue)
            for memory in followed:
                memory.mark_changed()

        return call


def follow(queue: Any, leader: Any) -> None:
    """What comes next on one OpenCL queue waits for all that is on another."""
    cl = sys.modules["pyopencl"]
    marker = cl.enqueue_marker(leader)
    leader.flush()
    cl.enqueue_barrier(queue, wait_for=[marker])


def _current_stream(index: int) -> int:
    """For buffers of our own: PyTorch's or CuPy's, whichever is not the default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    stream = torch._C._cuda_getCurrentRawStream(index) if torch and torch.cuda.is_initialized() else 0
    return int(stream or (cupy.cuda.get_current_stream(index).ptr if cupy else 0))
