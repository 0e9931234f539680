"""From a trace to source and launches: in this process, or in helper processes while this one times."""

import math
import queue
import threading
from dataclasses import replace
from typing import Any

from tilewright.codegen.archive import from_records, to_records
from tilewright.codegen.plan import GeneratedCode
from tilewright.core.errors import ScheduleError
from tilewright.core.program import Launch, Scratch
from tilewright.ir.dtypes import INDEX, converted
from tilewright.ir.expr import Buffer, Var
from tilewright.runtime.device import DeviceInfo
from tilewright.te.auto.problem import Problem
from tilewright.te.auto.trace import Trace
from tilewright.te.building import plan_for
from tilewright.te.launches import LaunchPlanner, limits_of
from tilewright.te.lowering.lower import loops_of
from tilewright.tuning.measurement.worker import Crashed, Hung, Worker

ir_lock = threading.RLock()
"""Equal expressions are one object, which two threads must not both create."""
_TIMEOUT_SECONDS = 60


class Generator:
    def __init__(self, problem: Problem, device: DeviceInfo, name: str) -> None:
        self._problem, self._device, self._name = problem, device, name

    def generate(self, trace: Trace) -> GeneratedCode:
        with ir_lock:
            function, errors = loops_of(trace(*self._problem.args), self._problem.args, self._name, None)
            if errors:
                raise ScheduleError(errors[0])
            return plan_for(function, self._device)

    def records(self, trace: Trace) -> list[list[Any]]:
        return to_records(self.generate(trace))


class GeneratorPool:
    """Lowering holds Python's lock, so on a thread it would both run alone and delay the timing of trials."""

    def __init__(self, problem: Problem, device: DeviceInfo, name: str, count: int) -> None:
        bare = replace(problem, examples={})
        self._workers = [Worker(Generator, bare, device, name, label=f"lowering {i}") for i in range(count)]
        # The last in is the first out, so that no more processes start than are needed.
        self._free: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in reversed(self._workers):
            self._free.put(worker)
        self._is_closed = False

    def generate(self, trace: Trace) -> GeneratedCode:
        worker = self._free.get()
        try:
            if self._is_closed:
                raise ScheduleError("the search has ended")
            records = worker.call("records", trace, timeout=_TIMEOUT_SECONDS, deadline=math.inf)
        except (Crashed, Hung) as loss:
            raise ScheduleError(f"lowering failed: {loss}") from loss
        finally:
            self._free.put(worker)
            if self._is_closed:
                self.close()
        with ir_lock:
            return from_records(records)

    def close(self) -> None:
        """Leaves the processes for the next search. One that is at work follows when it has ended."""
        self._is_closed = True
        free = []
        try:
            while True:
                free.append(self._free.get_nowait())
                free[-1].release()
        except queue.Empty:
            for worker in free:
                self._free.put(worker)


def launches_of(problem: Problem, code: GeneratedCode, device: DeviceInfo) -> list[Launch]:
    """At the problem's example values, with only the tensors left for a call to give."""
    pairs = zip(code.parameters, problem.args, strict=True)
    facts = [
        problem.shape(arg.buffer) if isinstance(own, Buffer) else problem.values[arg.node]
        for own, arg in pairs
    ]
    with ir_lock:
        geometry = LaunchPlanner(code, limits_of(device), device.units)(facts)
    scalars = [
        converted(problem.values[arg.node], own.dtype.replace("uint64", "int64"))
        for own, arg in zip(code.parameters, problem.args, strict=True)
        if isinstance(own, Var) and own.dtype != INDEX
    ]
    # Made-up indices may be out of bounds. The reference then has the same stand-in, so nothing reads this.
    status = [Scratch(8 * code.status_words)] if code.faults else []
    return [
        replace(each, args=(*each.args, *geometry.sizes, *status, *scalars))
        for each in geometry.launches(code, ())
    ]
