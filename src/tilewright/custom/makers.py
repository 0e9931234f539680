"""A function that makes a schedule, as a maker of candidates."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.codegen.plan import GeneratedCode, trailing, wire_type
from tilewright.core.errors import CompileError, DeviceMissingError, InputError, ScheduleError, TuningError
from tilewright.core.program import Launch, Scratch
from tilewright.custom.arguments import HostArgument, taken
from tilewright.custom.constraints import ArgumentConstraints
from tilewright.custom.declaration import Parameter
from tilewright.custom.expectation import is_inexact
from tilewright.custom.task import Maker, first_configs
from tilewright.ir.arithmetic import evaluate
from tilewright.ir.dtypes import INDEX, ITEM_BYTES
from tilewright.ir.expr import STATUS, Buffer
from tilewright.runtime.cache import digest
from tilewright.runtime.device import DeviceInfo
from tilewright.te.building import plan_for
from tilewright.te.launches import LaunchPlanner, limits_of
from tilewright.te.lowering.lower import loops_of
from tilewright.te.operator import Module
from tilewright.te.schedule.schedule import Schedule
from tilewright.tuning.causes import explained
from tilewright.tuning.records import Trial
from tilewright.tuning.space import Config, Space, config_key, config_of, config_text
from tilewright.tuning.space.formulas import names_taken

_PLANS_KEPT = 160


class ScheduleMaker(Maker):
    design_is_cheap = False

    def __init__(self, function: Callable[..., Any], space: Space, args: Any, device: DeviceInfo) -> None:
        self._function, self._space, self._device = function, space, device
        self.title = getattr(function, "__name__", "schedule")
        own = [
            n for n, each in inspect.signature(function).parameters.items() if each.kind != each.VAR_KEYWORD
        ]
        whole = len(own) == 1 and own[0] in ("config", "cfg") and own[0] not in space.parameters
        self._takes = None if whole else names_taken(function, f"the function {self.title}", space.parameters)
        self._planned = lru_cache(_PLANS_KEPT)(self._make)
        plan = self._first = self._first_plan()
        self.names = [each.name for each in plan.parameters]
        self.written = [place for place, each in enumerate(plan.parameters) if each in plan.written]
        declared = [
            Parameter(each.name, is_array, False, np.dtype(each.dtype if is_array else wire_type(each)))  # type: ignore[arg-type]
            for each in plan.parameters
            for is_array in [isinstance(each, Buffer)]
        ]
        self.args = taken(_random_arguments(plan) if args is None else args, declared, self.title)
        for arg, parameter in zip(self.args, declared, strict=True):
            if arg.dtype != parameter.dtype:
                raise InputError(f"{parameter.name} is {arg.dtype}, and the schedule needs {parameter.dtype}")
        if any(
            arg is self.args[place]
            for place in self.written
            for arg in self.args[:place] + self.args[place + 1 :]
        ):
            raise InputError("an output is given twice; give each its own array")

    def _first_plan(self) -> GeneratedCode:
        refused = []
        for config in first_configs(self._space):
            if not isinstance(plan := self._planned(config_key(config)), str):
                return plan
            refused.append(Trial(config, "compile_error", detail=plan))
        raise TuningError(f"no schedule of {self.title} can be built:\n{explained(refused)}")

    def _make(self, key: str) -> GeneratedCode | str:
        """The code for a configuration, or the reason that it has none."""
        config = self._space.own(config_of(key))
        try:
            made = (
                self._function(config)
                if self._takes is None
                else self._function(**{name: config[name] for name in self._takes})
            )
            if not (isinstance(made, list | tuple) and len(made) == 2 and isinstance(made[0], Schedule)):
                raise InputError(
                    f"{self.title} must return a schedule and a list of its arguments, not {made!r:.60}; "
                    "to tune a function that does the work itself, pass tw.PythonKernel of it"
                )
            function, build_errors = loops_of(made[0], made[1], "default_function", None)
            return build_errors[0] if build_errors else plan_for(function, self._device)
        except ScheduleError as error:
            return str(error)

    def _plan(self, config: Config) -> GeneratedCode:
        if isinstance(plan := self._planned(config_key(config)), str):
            raise CompileError(plan)
        if _outline(plan) != _outline(self._first):
            raise InputError(
                f"{self.title} must give every configuration the same arguments, unlike {config}"
            )
        return plan

    def identity(self) -> object:
        return "schedule", self.title

    def named_arguments(self) -> dict[str, int]:
        """None, since a built schedule could not hold its calls to a constraint."""
        return {}

    def passed(self) -> Sequence[int]:
        plan = self._first
        return [plan.parameters.index(each) for each in trailing(plan.parameters, (), ())]

    def launches(self, config: Config) -> Sequence[Launch]:
        plan, info = self._plan(config), self._device
        facts = [
            arg.shape if isinstance(each, Buffer) else arg.item() if each.dtype == INDEX else None
            for each, arg in zip(plan.parameters, self.args, strict=True)
        ]
        try:
            geometry = LaunchPlanner(plan, limits_of(info), info.units)(facts)
        except ScheduleError as error:
            raise CompileError(str(error)) from error
        status = [Scratch(plan.status_words * ITEM_BYTES[STATUS.dtype])] if plan.faults else []
        return [
            replace(each, args=(*each.args, *geometry.sizes, *status)) for each in geometry.launches(plan, ())
        ]

    def design(self, config: Config) -> str:
        settings = config_text(config, " ")
        launches = [(each.kernel.source, each.grid, each.block) for each in self.launches(config)[:16]]
        return f"{settings} (source {digest(launches)[:12]})"

    def callable(self, config: Config, outputs: Collection[int], where: ArgumentConstraints) -> Module:
        plan = self._plan(config)
        module = Module(plan, self._device.name, None)
        if plan.faults:
            self._check_bounds(module)
        return module

    def _check_bounds(self, module: Module) -> None:
        """A trial goes on past a failed bounds check, so the winner is run once as its user would run it."""
        try:
            with suppress(DeviceMissingError):
                module(*[arg.copy() for arg in self.args])
        except InputError as error:
            raise InputError(f"cannot tune {self.title}: {error}; pass args that are in bounds") from error


def _outline(plan: GeneratedCode) -> list[tuple[bool, str]]:
    return [(isinstance(each, Buffer), each.dtype) for each in plan.parameters]


def _random_arguments(plan: GeneratedCode) -> list[HostArgument]:
    """Floats from 0.5 to 1.5, at which most functions are defined, and integers that may be indices."""
    rng, found = np.random.default_rng(0), list[HostArgument]()
    for each in plan.parameters:
        if not isinstance(each, Buffer) or any(extent.variables for extent in each.shape):
            raise InputError(f"{each.name} has a size or a value that only a call can give; pass args")
        shape, dtype = [evaluate(extent, {}) for extent in each.shape], np.dtype(each.dtype)
        if each in plan.written:
            found.append(np.full(shape, np.nan if is_inexact(dtype) else 101).astype(dtype))
        else:
            found.append(np.asarray(rng.uniform(0.5, 1.5, shape)).astype(dtype))
    return found
