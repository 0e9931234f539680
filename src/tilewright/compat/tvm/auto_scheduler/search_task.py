"""Workloads, and the task of scheduling one."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tilewright.compat.tvm.auto_scheduler import log
from tilewright.compat.tvm.auto_scheduler.options import TuningOptions
from tilewright.compat.tvm.autotvm.record import append_lines
from tilewright.compat.tvm.target import Target
from tilewright.core.errors import FileError, InputError, UnsupportedError
from tilewright.core.units import duration
from tilewright.ir.text import expr_text
from tilewright.runtime.registry import open_device
from tilewright.te.auto.examples import problem_of
from tilewright.te.auto.task import ExpressionTask
from tilewright.te.auto.trace import Trace
from tilewright.te.building import build
from tilewright.te.schedule.schedule import Schedule
from tilewright.te.targets import device_of
from tilewright.te.tensor.operations import ComputeOp
from tilewright.tuning.records import attempts
from tilewright.tuning.search import search
from tilewright.tuning.settings import Settings
from tilewright.tuning.space import config_key

_workloads: dict[str, Callable[..., Any]] = {}


def register_workload(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Decorates a function that returns a computation's tensors, so that a task can name it."""
    if callable(func_name):
        return register_workload(func_name.__name__, func_name, override=True)
    if f is None:
        return lambda function: register_workload(func_name, function, override)
    if _workloads.get(func_name, f) is not f and not override:
        raise InputError(
            f"a workload is already registered as {func_name!r}; pass override=True to replace it"
        )
    _workloads[func_name] = f
    return f


class ComputeDAG:
    """It prints as a line for each stage."""

    def __init__(self, compute_or_sche: Sequence[Any]) -> None:
        self.tensors, self._problem = list(compute_or_sche), problem_of(compute_or_sche, None)
        self.ops = self._problem.ops

    def __repr__(self) -> str:
        lines = []
        for op in self.ops:
            if isinstance(op, ComputeOp):
                values = op.body[:1] if op.fold else op.body
                lines.append(
                    f"{op.name}({', '.join(axis.name for axis in op.axis)}) = {', '.join(map(repr, values))}"
                )
            else:
                lines.append(f"{op.name} = {op!r} [{', '.join(map(expr_text, op.buffers[0].shape))}]")
        return "\n".join(lines)


class SearchTask:
    """`func(*args)` gives the tensors. `hardware_params` and the options of layout change nothing."""

    def __init__(
        self,
        func: Any = None,
        args: Sequence[Any] = (),
        compute_dag: ComputeDAG | None = None,
        workload_key: str | None = None,
        target: Any = None,
        target_host: Any = None,
        hardware_params: Any = None,
        layout_rewrite_option: Any = None,
        task_inputs: Any = None,
        **ignored: Any,
    ) -> None:
        function = _workloads.get(func) if isinstance(func, str) else func
        if target is None or not (callable(function) or compute_dag):
            raise InputError(
                "a SearchTask needs a target, and as func a function or a registered workload's name"
            )
        if task_inputs:
            raise UnsupportedError("task_inputs is not supported by Tilewright; pass tw.compile an example")
        self.compute_dag = compute_dag or ComputeDAG(function(*args))  # type: ignore[misc]
        self.workload_key = workload_key or f"{getattr(func, '__name__', func)}{tuple(args)!r}"
        self.target, (self._kind, self._index) = Target(target), device_of(target)
        self._tried = 0
        self._logged: set[tuple[str, str]] = set()

    @cached_property
    def _task(self) -> ExpressionTask:
        device = open_device(self._kind if self._index is None else f"{self._kind}:{self._index}")
        task = ExpressionTask(self.compute_dag._problem, device.info, 0, "default_function")
        task.check()
        return task

    def tune(
        self, tuning_options: TuningOptions, search_policy: Any = None, adaptive_training: bool = False
    ) -> None:
        """Runs so many more trials. Those that an earlier run left in the trial store count among them."""
        task = self._task
        problem = task.problem
        result = search(
            task, task.device, Settings(math.inf, self._tried + max(tuning_options.num_measure_trials, 1))
        )
        self._tried = attempts(result.trials)
        for path in (os.fspath(each.filename) for each in tuning_options.measure_callbacks or ()):
            new = [
                each
                for each in result.trials
                if each.time and (path, config_key(each.config)) not in self._logged
            ]
            records = (
                log.Record(problem.identity, self._kind, each.seconds, task.trace(each.config))
                for each in new
            )
            append_lines(path, [log.encode(each, self.workload_key) for each in records])
            self._logged.update((path, config_key(each.config)) for each in new)
        if tuning_options.verbose and result.best:
            print(f"{self.workload_key}: {duration(result.best.seconds)} after {self._tried} trials")
        if result.interrupted:
            raise KeyboardInterrupt

    def _best(self, log_file: Any) -> tuple[Trace, Schedule]:
        trace = log.best_trace(log_file, self.compute_dag._problem.identity, self._kind)
        if trace is None:
            warnings.warn(
                f"{log_file} has no schedule that Tilewright found for {self.workload_key} on {self._kind}, "
                "so this one is its first guess; tune the task with RecordToFile for a faster one",
                stacklevel=3,
            )
            trace = self._task.trace(self._task.heuristic())
        try:
            return trace, trace(*self.compute_dag.tensors)
        except (InputError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FileError(
                f"the log {log_file} has a damaged schedule for {self.workload_key}: {error}"
            ) from error

    def apply_best(
        self, log_file: Any, include_compatible: bool = False, layout_rewrite_option: Any = None
    ) -> tuple[Schedule, list[Any]]:
        """The log's fastest schedule, and the arguments to build it with."""
        return self._best(log_file)[1], self.compute_dag.tensors

    def print_best(self, log_file: Any, print_mode: str = "schedule") -> str:
        """That schedule as Python, or with `cuda` the source that it builds to."""
        if print_mode not in ("schedule", "cuda"):
            raise InputError(f'print_mode must be "schedule" or "cuda", not {print_mode!r}')
        trace, schedule = self._best(log_file)
        return (
            str(trace)
            if print_mode == "schedule"
            else build(schedule, self.compute_dag.tensors, "cuda").source
        )
