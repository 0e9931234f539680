"""The memory in which a function's kernels record a failed bounds check, and how that becomes an error.

A call on the CPU has ended when it returns, so it raises its own error. A call on a GPU does not wait. Its
error comes from whatever next waits for it, or from the function's first call after the kernel has ended.
"""

import ctypes
import threading
from collections import deque
from importlib import import_module
from typing import Any

import numpy as np

from tilewright.codegen.plan import GeneratedCode
from tilewright.core.errors import InputError
from tilewright.runtime.device import Device, Stream


class Status:
    """One thread's `STATUS` for one function, which is a call's `Monitor`. This class is the CPU's."""

    handle: Any
    """What the kernels take."""

    def __init__(self, plan: GeneratedCode, device: Device) -> None:
        self.device, self._plan = device, plan
        self.words = plan.status_words
        self._words = (ctypes.c_int64 * self.words)()
        self.handle = ctypes.addressof(self._words)

    def another(self) -> "Status":
        return type(self)(self._plan, self.device)

    def before_call(self) -> None:
        """Raises the error of an earlier call if it has arrived. It never waits otherwise."""
        if self._words[0]:
            self.wait()

    def after_call(self, stream: Stream) -> None:
        if self._words[0]:
            self.wait(earlier=False)

    def wait(self, earlier: bool = True) -> None:
        """Waits for the calls so far, and raises once if any of them has failed."""
        self._finish()
        _unfinished.statuses.discard(self)
        if number := self._words[0]:
            message = self._plan.faults[number - 1].format(*self._words[2 * number - 1 : 2 * number + 1])
            self._clear()
            raise InputError(f"in an earlier call of {self._plan.name}, {message}" if earlier else message)

    def _finish(self) -> None:
        """Brings the words up to date."""

    def _clear(self) -> None:
        self._words[0] = 0


class _CudaStatus(Status):
    """Pinned host memory, which the GPU writes directly and only on a failure.

    Its few bytes are never freed, since a captured graph may outlive the function.
    """

    def __init__(self, plan: GeneratedCode, device: Any) -> None:
        super().__init__(plan, device)
        cuda, nbytes = import_module("tilewright.runtime.cuda"), ctypes.sizeof(self._words)
        with device.current():
            address = int(cuda.check(cuda.cu.cuMemHostAlloc(nbytes, cuda.cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            self.handle = int(cuda.check(cuda.cu.cuMemHostGetDevicePointer(address, 0)))
        ctypes.memset(address, 0, nbytes)
        self._words = type(self._words).from_address(address)

    def after_call(self, stream: Stream) -> None:
        _unfinished.statuses.add(self)

    def _finish(self) -> None:
        self.device.synchronize()


class _OpenclStatus(Status):
    """Device memory, of which a copy to the host is queued behind each call."""

    def __init__(self, plan: GeneratedCode, device: Device) -> None:
        super().__init__(plan, device)
        self._cl, self._host = import_module("pyopencl"), np.ctypeslib.as_array(self._words)
        self._memory = device.upload(self._host)
        self.handle = self._memory.handle
        self._copies: deque[Any] = deque()

    def after_call(self, stream: Stream) -> None:
        # Dropping the event of an unfinished copy would wait for it.
        complete = self._cl.command_execution_status.COMPLETE
        while self._copies and self._copies[0].command_execution_status == complete:
            self._copies.popleft()
        self._copies.append(self._cl.enqueue_copy(stream, self._host, self.handle, is_blocking=False))
        _unfinished.statuses.add(self)

    def _finish(self) -> None:
        while self._copies:
            self._copies.popleft().wait()

    def _clear(self) -> None:
        super()._clear()
        self.device.write(self._memory, self._host)


class _Unfinished(threading.local):
    """The statuses of the calls that this thread has queued, and has not waited for."""

    def __init__(self) -> None:
        self.statuses: set[Status] = set()


_unfinished = _Unfinished()
_KINDS = {"cpu": Status, "cuda": _CudaStatus, "opencl": _OpenclStatus}


def new_status(plan: GeneratedCode, device: Device) -> Status:
    return _KINDS[device.info.kind](plan, device)


def wait_for_checks(device: Device, of: GeneratedCode | None = None) -> None:
    """Raises if one of this thread's calls on the device has failed a bounds check."""
    for status in list(_unfinished.statuses):
        if status.device.info.name == device.info.name and (of is None or status._plan is of):
            status.wait()
