"""`tvm.autotvm.task`: templates, and the tasks made of them."""

import functools
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.autotvm.space import Config, ConfigSpace
from tilewright.compat.tvm.target import Target
from tilewright.core.errors import InputError
from tilewright.ir import expr as ir
from tilewright.te.targets import device_of
from tilewright.te.tensor.operations import ComputeOp

__getattr__ = missing_names("tvm.autotvm.task")

T = TypeVar("T")
Workload = tuple[str, str, str]
"""A kind of device, a template's name, and its arguments as JSON."""
logger = logging.getLogger("autotvm")
histories: ContextVar[tuple[Mapping[Workload, Config], ...]] = ContextVar("histories", default=())
_current: ContextVar[Config | None] = ContextVar("current", default=None)
_fallbacks: dict[str, Config] = {}
_templates: dict[str, Callable[..., Any]] = {}


def workload(target: object, name: str, args: Sequence[Any]) -> Workload:
    return device_of(target)[0], name, json.dumps(args, default=str)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def template(task_name: str, func: Callable[..., Any] | None = None) -> Any:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _templates[task_name] = function

        @functools.wraps(function)
        def configured(*args: Any) -> Any:
            key = workload(Target.current() or "llvm", task_name, args)
            best = next((history[key] for history in reversed(histories.get()) if key in history), None)
            if best is None:
                logger.warning(
                    "No log has %s%s for %s, so each knob has its first value", task_name, args, key[0]
                )
            with setting(_current, Config(None if best is None else best.chosen)):
                return function(*args)

        return configured

    if not isinstance(task_name, str):
        raise InputError('a template needs a name, as in @autotvm.template("matmul")')
    return register(func) if func else register


def get_config() -> Config:
    """Outside a template, it is the current target's fallback, in which each knob has its first value."""
    return _current.get() or _fallbacks.setdefault(str(Target.current()), Config())


class Task:
    def __init__(self, name: str, args: Sequence[Any], target: Any) -> None:
        if name not in _templates:
            raise InputError(f"there is no template {name!r}; there are {', '.join(_templates) or 'none'}")
        self.name, self.args, self.func, self.target = name, tuple(args), _templates[name], Target(target)
        schedule, _ = self.instantiate(first := Config())
        self.config_space = ConfigSpace(first.space_map)
        self.flop = first.flop or _operations(schedule)

    @property
    def workload(self) -> tuple[Any, ...]:
        return self.name, *self.args

    def instantiate(self, config: Config) -> Any:
        with self.target, setting(_current, config):
            return self.func(*self.args)

    def __repr__(self) -> str:
        return f"Task(func_name={self.name}, args={self.args})"


def create(task_name: str, args: Sequence[Any], target: Any, target_host: Any = None) -> Task:
    return Task(task_name, args, target)


def _operations(schedule: Any) -> float:
    """The arithmetic of the program as it was written, leaving out that on indices."""
    total = 0
    for op in (op for op in getattr(schedule, "written", ()) if isinstance(op, ComputeOp)):
        steps = [node for node in ir.nodes(op.values) if isinstance(node, ir.Binary | ir.Call)]
        count = sum(bool(ir.loads([step])) for step in steps) + (len(op.values) if op.fold else 0)
        total += count * math.prod(ir.constant(extent) or 0 for _, _, extent in op.ranges)
    return float(total)
