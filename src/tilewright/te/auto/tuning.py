"""From a task to its function: searched, or by heuristic."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from tilewright.core.errors import CompileError
from tilewright.operators.tuning import tune_operator
from tilewright.report.summary import KernelSummary
from tilewright.runtime import host
from tilewright.runtime.device import Device
from tilewright.te.auto.task import ExpressionTask
from tilewright.te.auto.trace import Trace
from tilewright.te.operator import Module
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import Config
from tilewright.tuning.task import Pruned
from tilewright.tuning.verify import WrongResult

_log = logging.getLogger(__name__)
# The arguments, and the expected values with their bounds.
_MEMORY_FACTOR = 4


class ScheduledModule(Module):
    """What `compile` returns: a function as `build` makes them, which knows its schedule."""

    schedule: Trace
    """Prints as Python. Called with the tensors, it gives the schedule itself."""

    def __init__(self, task: ExpressionTask, config: Config) -> None:
        super().__init__(task.code(config), task.device.name, task.device.threads)
        self.schedule = task.trace(config)
        self._facts = {"title": task.title, "design": task.describe(config), "nbytes": task.problem.nbytes}

    def _summary(self) -> KernelSummary:
        return replace(super()._summary(), **self._facts)  # type: ignore[arg-type]


def tune_expressions(task: ExpressionTask, device: Device, settings: Settings) -> ScheduledModule:
    nbytes = task.problem.nbytes * (_MEMORY_FACTOR if device.reads_host_memory else 1)
    host.require_memory(nbytes, f"verifying {task.title}")
    make, fallback = partial(ScheduledModule, task), partial(_by_heuristic, task, device)
    return tune_operator(task, device.info, settings, make, fallback=fallback)


def _by_heuristic(task: ExpressionTask, device: Device) -> ScheduledModule:
    """A reduction in another order can overflow where the written one does not, which is then kept."""
    with ThreadPoolExecutor(1) as thread:
        compiling = thread.submit(lambda: list(map(device.compile, task.kernels(task.heuristic()))))
        verifier = task.verifier(device)
    try:
        compiling.result()
        verifier.run(task.load(config := task.heuristic(), device), verifier.checks)
    except (Pruned, CompileError, WrongResult) as error:
        _log.warning("using the plain schedule for %s, since the heuristic's failed: %s", task.title, error)
        verifier.run(task.load(config := task.plain(), device), verifier.checks)
    return ScheduledModule(task, config)
