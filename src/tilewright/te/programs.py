"""A built function's device, and its programs for the shapes it has lately been called with."""

import threading
from collections.abc import Hashable
from typing import Any

from tilewright.codegen.limits import Limits
from tilewright.codegen.plan import GeneratedCode
from tilewright.core.errors import InputError
from tilewright.runtime import forks, host
from tilewright.runtime.device import Device, DeviceInfo, Executable
from tilewright.te.binding import Binder, Binding
from tilewright.te.status import Status, new_status

_MOST_BINDINGS = 256
_MOST_PROGRAMS = 32
_MOST_SCRATCH_BYTES = 256 << 20


def limits_of(device: DeviceInfo) -> Limits:
    return Limits(device.kind, device.block_threads, device.shared_bytes, bool(device.emulating_vector_bytes))


class Programs:
    def __init__(self, plan: GeneratedCode, device: Device) -> None:
        self.plan, self.device = plan, device
        self._bindings: dict[Hashable, Binding] = {}
        self.programs: dict[Hashable, Executable] = {}
        self._binder = Binder(plan, limits_of(device.info), device.info.units)
        self._costs: dict[Hashable, int] = {}
        self._contexts: dict[Any, Programs] = {}
        self._statuses: dict[int, Status] = {}
        self._lock = forks.lock()

    def status(self) -> Status | None:
        """The calling thread's, so that it gets only its own errors. None if the kernels have no checks."""
        if not self.plan.faults:
            return None
        if (thread := threading.get_ident()) not in self._statuses:
            self._statuses[thread] = new_status(self.plan, self.device)
        return self._statuses[thread]

    def own_statuses(self) -> list[Status]:
        """The calling thread's, in every context."""
        found = (each._statuses.get(threading.get_ident()) for each in [self, *self._contexts.values()])
        return [status for status in found if status]

    def binding(self, facts: tuple[Any, ...]) -> Binding:
        if not (found := self._bindings.get(facts)):
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings.clear()
            found = self._bindings[facts] = self._binder(facts)
        return found

    def prepare(self, binding: Binding, unaligned: bool) -> Executable:
        key, cost = (binding.key, unaligned), sum(binding.temporaries.values())
        with self._lock:
            for old in list(self.programs):
                crowded = (
                    len(self.programs) >= _MOST_PROGRAMS
                    or sum(self._costs.values()) + cost > _MOST_SCRATCH_BYTES
                )
                if crowded and not self.device.in_graph(self.programs[old]):
                    del self.programs[old], self._costs[old]
            if cost > _MOST_SCRATCH_BYTES:
                host.require_memory(cost, f"the temporaries of {self.plan.name}")
            macros = (("TW_UNALIGNED", 1),) if unaligned else ()
            program = self.programs.setdefault(key, self.device.prepare(binding.launches(self.plan, macros)))
            self._costs[key] = cost
        return program

    def on_queue(self, queue: Any) -> "Programs":
        """OpenCL contexts share neither programs nor memory, so the caller's own has its own."""
        device: Any = self.device
        if queue.context == device.stream.context:
            return self
        if queue.device != device.native:
            raise InputError(f"the arrays are on {queue.device.name}, and the function is on {device.info}")
        if queue.context not in self._contexts:
            self._contexts.setdefault(
                queue.context, Programs(self.plan, type(device)(device.index, queue.context))
            )
        return self._contexts[queue.context]
