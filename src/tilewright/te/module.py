"""What `build` returns."""

import os
from collections.abc import Callable
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from tilewright.codegen.archive import VERSION, to_records
from tilewright.codegen.plan import GeneratedCode
from tilewright.core.errors import InputError, UnsupportedError
from tilewright.operators import saving
from tilewright.runtime.registry import open_device
from tilewright.te.calling import Arguments, Route, route_for
from tilewright.te.programs import Programs
from tilewright.te.timing import BenchmarkResult, measure

_MAIN = "__tvm_main__"


class Module:
    """A function of the arrays and scalars that it was built with, outputs among them. It returns nothing."""

    def __init__(self, plan: GeneratedCode, device: str, threads: int | None) -> None:
        self._plan, self._device, self._threads = plan, device, threads
        self._routes: dict[tuple[type, ...], Route] = {}
        self.name = self.entry_name = plan.name
        self.type_key = "c" if plan.kind == "cpu" else plan.kind

    @cached_property
    def _programs(self) -> Programs:
        return Programs(self._plan, open_device(self._device, self._threads))

    def __call__(self, *args: Any) -> None:
        (self._routes.get(tuple(map(type, args))) or self._route(args))(args)

    def _route(self, args: Arguments) -> Route:
        if (types := tuple(map(type, args))) not in self._routes:
            self._routes[types] = route_for(self._programs, args, self._route)
        return self._routes[types]

    def synchronize(self) -> None:
        """Waits for this thread's calls on a GPU, and raises `InputError` if one failed a bounds check."""
        for status in self._programs.own_statuses():
            status.wait()
        self._programs.device.synchronize()

    @property
    def entry_func(self) -> "Module":
        return self

    def get_function(self, name: str, query_imports: bool = False) -> "Module":
        if name not in (self.name, _MAIN):
            raise InputError(f"this module has no function {name!r}; its function is {self.name!r}")
        return self

    __getitem__ = get_function

    @property
    def imported_modules(self) -> list["Module"]:
        """Where TVM keeps the GPU's source. Here that is the module's own."""
        return [] if self._plan.kind == "cpu" else [self]

    def get_source(self, fmt: str = "") -> str:
        """The C, CUDA or OpenCL, whatever `fmt` is."""
        return self._plan.source

    def time_evaluator(
        self,
        func_name: str | None = None,
        dev: Any = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        ctx: Any = None,
        **others: Any,
    ) -> Callable[..., BenchmarkResult]:
        """A function of the same arguments that warms up, then times `repeat` runs of `number` calls."""
        self.get_function(func_name or self.name)
        if asked := [option for option, value in others.items() if value]:
            raise UnsupportedError(f"time_evaluator's option {asked[0]} is not supported by Tilewright")
        place = dev or ctx
        if place is not None and str(place).partition(":")[0] != self._plan.kind:
            raise InputError(f"cannot time {self.name} on {place}: it was built for {self._device}")
        if not all(isinstance(count, Integral) and count >= 1 for count in (number, repeat)):
            raise InputError(
                f"number and repeat must be whole numbers from 1 up, not {number!r} and {repeat!r}"
            )
        if not isinstance(min_repeat_ms, Real) or not 0 <= min_repeat_ms < float("inf"):
            raise InputError(f"min_repeat_ms must be a number from 0 up, not {min_repeat_ms!r}")

        def evaluator(*args: Any) -> BenchmarkResult:
            with self._route(args).resolved(args) as call:
                return measure(call, number, repeat, min_repeat_ms / 1e3)

        return evaluator

    def export_library(self, file_name: str | os.PathLike[str], fcompile: Any = None) -> None:
        """Writes the source and its plan for `load_module`, as one archive whatever the name's suffix."""
        facts = {"plan": to_records(self._plan)}
        saving.write(file_name, saving.Saved(saving.LIBRARY, facts, {}, version=VERSION))

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        self.export_library(file_name)

    def import_module(self, module: "Module") -> None:
        """Every saved module is whole, so its own GPU part is all that can be imported."""
        if not isinstance(module, Module) or module.get_source() != self.get_source():
            raise InputError(f"cannot import another module into {self.name}; call that one itself")

    def __repr__(self) -> str:
        return f"Module({self.name}, {self._device})"
