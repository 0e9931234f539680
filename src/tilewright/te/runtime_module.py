"""The methods that TVM's built functions have."""

import os
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

from tilewright.core.errors import InputError, UnsupportedError
from tilewright.operators.operator import Operator
from tilewright.te.timing import BenchmarkResult, measure

_MAIN = "__tvm_main__"


class RuntimeModule(Operator):
    _noun = "the function"
    name: str
    entry_name: str
    type_key: str

    def _set_name(self, name: str, kind: str) -> None:
        self.name = self.entry_name = name
        self.type_key = "c" if kind == "cpu" else kind

    @property
    def entry_func(self) -> Self:
        return self

    def get_function(self, name: str, query_imports: bool = False) -> Self:
        if name not in (self.name, _MAIN):
            raise InputError(f"this module has no function {name!r}; its function is {self.name!r}")
        return self

    __getitem__ = get_function

    @property
    def imported_modules(self) -> list[Self]:
        """Where TVM keeps the GPU's source. Here that is the module's own."""
        return [] if self.type_key == "c" else [self]

    def get_source(self, fmt: str = "") -> str:
        """The C, CUDA or OpenCL, whatever `fmt` is."""
        return self.source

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
        if place is not None and str(place).partition(":")[0] != self.device.partition(":")[0]:
            raise InputError(f"cannot time {self.name} on {place}: it was built for {self.device}")
        if not all(isinstance(count, Integral) and count >= 1 for count in (number, repeat)):
            raise InputError(
                f"number and repeat must be whole numbers from 1 up, not {number!r} and {repeat!r}"
            )
        if not isinstance(min_repeat_ms, Real) or not 0 <= min_repeat_ms < float("inf"):
            raise InputError(f"min_repeat_ms must be a number from 0 up, not {min_repeat_ms!r}")

        def evaluator(*args: Any) -> BenchmarkResult:
            binding = self._bind(self._signature.in_order(self._noun, args, {}))
            work = self._dispatch(binding)
            with binding.queueing(work.monitor) as stream:
                return measure(work, binding.device, stream, number, repeat, min_repeat_ms / 1e3)

        return evaluator

    def export_library(self, file_name: str | os.PathLike[str], fcompile: Any = None) -> None:
        """Writes the source and its launches for `load_module`, as one archive whatever the name's suffix."""
        super().save(file_name)

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        super().save(file_name)

    def import_module(self, module: Any) -> None:
        """Every saved module is whole, so its own GPU part is all that can be imported."""
        if not isinstance(module, RuntimeModule) or module.get_source() != self.get_source():
            raise InputError(f"cannot import another module into {self.name}; call that one itself")
