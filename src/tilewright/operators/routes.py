"""Programs for arrays that are not where the operator's own program can reach them."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.device import Device, Program, Stream
from tilewright.runtime.kernel import Array


def _host_bytes(address: int, count: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * count).from_address(address)), np.uint8)


def staged_program(device: Device, program: Program, *sizes: int) -> Program:
    """Takes host addresses of arrays of these bytes, and copies them to the device and the last one back.

    Any alpha and beta follow the addresses. The last array is read only if beta is not 0.
    """
    buffers = [device.allocate(size) for size in sizes]
    lock = threading.Lock()

    def staged(stream: None, *arguments: Any) -> None:
        arrays, factors = list(map(_host_bytes, arguments, sizes)), arguments[len(sizes) :]
        with lock:
            for buffer, array in zip(buffers, arrays if any(factors[1:]) else arrays[:-1], strict=False):
                device.write(buffer, array)
            program(device.stream, *(buffer.handle for buffer in buffers), *factors)
            device.read(buffers[-1], arrays[-1])

    return staged


def adapted_program(program: Program, is_complex: bool, count: int, most: int) -> Program:
    """Takes a stream, x, y, alpha and beta, where the kernel takes reals and `most` of `count` columns."""
    if not is_complex and count == 1:
        return program

    def adapted(stream: Stream, x: Any, y: Any, alpha: complex, beta: complex) -> None:
        factors = (alpha.real, alpha.imag, beta.real, beta.imag) if is_complex else (alpha, beta)
        for first in range(0, count, most):
            program(stream, x, y, *factors, *(count, first) * (count > 1))

    return adapted


def queue_program(device: Any, prepare: Callable[[Device, Any], Program], holding: object) -> Program:
    """Runs on the caller's OpenCL queue. Contexts share no memory, so each gets its own program."""
    programs: dict[Any, Program] = {}
    lock = threading.Lock()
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
