"""Programs for arrays that are not where the operator's own program can reach them."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array, Buffer
from tilewright.runtime import forks
from tilewright.runtime.device import Device, Executable, Stream


def _host_bytes(address: int, count: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * count).from_address(address)), np.uint8)


class Staging:
    """Device memory through which arrays on the host reach a program. It grows to the largest call."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, forks.lock()
        self._buffers: dict[int, Buffer] = {}

    def run(
        self,
        program: Executable,
        arguments: Sequence[Any],
        sizes: Sequence[int],
        output: int,
        read: bool = False,
    ) -> None:
        """The first arguments are addresses of so many bytes. `output` is copied back; in too if `read`."""
        device, arrays = self._device, list(map(_host_bytes, arguments, sizes))
        with self._lock:
            for place, array in enumerate(arrays):
                if place not in self._buffers or self._buffers[place].nbytes < array.nbytes:
                    self._buffers[place] = device.allocate(array.nbytes)
                if place != output or read:
                    device.write(self._buffers[place], array)
            handles = (self._buffers[place].handle for place in range(len(arrays)))
            program(device.stream, *handles, *arguments[len(arrays) :])
            device.read(self._buffers[output], arrays[output])


def staged_program(device: Device, program: Executable, *sizes: int) -> Executable:
    """Takes the host addresses of x and y, alpha and beta. y is read only if beta is not 0."""
    staging = Staging(device)
    return lambda stream, *arguments: staging.run(program, arguments, sizes, 1, bool(arguments[3]))


def adapted_program(program: Executable, is_complex: bool, count: int, most: int) -> Executable:
    """Takes a stream, x, y, alpha and beta, where the kernel takes reals and `most` of `count` columns."""
    if not is_complex and count == 1:
        return program

    def adapted(stream: Stream, x: Any, y: Any, alpha: complex, beta: complex) -> None:
        factors = (alpha.real, alpha.imag, beta.real, beta.imag) if is_complex else (alpha, beta)
        for first in range(0, count, most):
            program(stream, x, y, *factors, *(count, first) * (count > 1))

    return adapted


def queue_program(device: Any, prepare: Callable[[Device, Any], Executable], holding: object) -> Executable:
    """Runs on the caller's OpenCL queue. Contexts share no memory, so each gets its own program."""
    programs: dict[Any, Executable] = {}
    lock = forks.lock()
    # Weak, so that the operator and its device memory go as soon as the user drops it.
    preparer = weakref.WeakMethod(prepare)

    def on_queue(queue: Stream, *arguments: Any) -> None:
        if queue.device != device.native:
            raise InputError(f"the arrays are on {queue.device.name}, and the operator is on {device.info}")
        with lock:
            if queue.context not in programs:
                bound = preparer()
                assert bound is not None
                programs[queue.context] = bound(type(device)(device.index, queue.context), holding)
        programs[queue.context](queue, *arguments)

    return on_queue
