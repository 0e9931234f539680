"""What `build` returns."""

import os
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import Any

from tilewright.codegen.archive import VERSION, to_records
from tilewright.codegen.plan import GeneratedCode
from tilewright.core.dtypes import DTYPES
from tilewright.core.errors import InputError, UnsupportedError
from tilewright.core.program import Program
from tilewright.core.signature import Access, ArrayParameter, Parameter, ScalarParameter, Signature
from tilewright.ir.arithmetic import evaluate
from tilewright.ir.dtypes import HALVES, INDEX, converted
from tilewright.ir.expr import Buffer
from tilewright.operators import saving
from tilewright.operators.binding import CallShape
from tilewright.operators.deferred import DeferredOperator
from tilewright.operators.dispatch import Argument, Specialization
from tilewright.operators.operator import MAX_SCRATCH_BYTES
from tilewright.runtime import host
from tilewright.runtime.device import Device
from tilewright.te.launches import LaunchGeometry, LaunchPlanner, limits_of
from tilewright.te.status import Status, new_status, wait_for_checks
from tilewright.te.timing import BenchmarkResult, measure

_MAIN = "__tvm_main__"
_GEOMETRIES_KEPT = 256


class Module(DeferredOperator):
    """A function of the arrays and scalars that it was built with, outputs among them. It returns nothing."""

    _noun = "the function"
    _drops_programs = True

    def __init__(self, code: GeneratedCode, device: str, threads: int | None) -> None:
        super().__init__(_signature_of(code), device, threads)
        self._code = code
        self._pickled_device = device, threads
        self._statuses: dict[tuple[int, Device], Status] = {}
        self.name = self.entry_name = code.name
        self.type_key = "c" if code.kind == "cpu" else code.kind

    @property
    def source(self) -> str:
        return self._code.source

    @cached_property
    def _geometry(self) -> Callable[[tuple[Any, ...]], LaunchGeometry]:
        info = self._device.info
        return lru_cache(_GEOMETRIES_KEPT)(LaunchPlanner(self._code, limits_of(info), info.units))

    def _specialize(self, shape: CallShape) -> Specialization:
        """`GeneratedCode.trailing` has the kernels' arguments."""
        facts, depends_on, scalars, arrays = list[Any](shape.shapes), [], list[Any](), []
        for position, parameter in enumerate(self._code.parameters):
            if isinstance(parameter, Buffer):
                arrays.append(Argument(position))
            elif parameter.dtype == INDEX:
                facts[position] = shape.numbers[position]
                depends_on.append(position)
            elif parameter.dtype in (*HALVES, "uint64"):
                # The kernels take these in another type, which must first round or wrap them.
                scalars.append(converted(shape.numbers[position], parameter.dtype.removeprefix("u")))
                depends_on.append(position)
            else:
                scalars.append(Argument(position))
        geometry, status = self._geometry(tuple(facts)), self._status(shape.device)
        call = [*geometry.sizes, *([status] if status else []), *scalars, *arrays]
        is_unaligned = shape.alignment % self._code.alignment != 0
        return Specialization((geometry, is_unaligned), [call], depends_on, status)

    def _build(self, key: tuple[LaunchGeometry, bool]) -> Program:
        geometry, is_unaligned = key
        if (nbytes := sum(geometry.temporaries.values())) > MAX_SCRATCH_BYTES:
            host.require_memory(nbytes, f"the temporaries of {self.name}")
        macros = (("TW_UNALIGNED", 1),) if is_unaligned else ()
        return Program(self._signature, geometry.launches(self._code, macros))

    def _status(self, device: Device) -> Status | None:
        """The calling thread's, so that it gets only its own errors. None if the kernels have no checks."""
        if not self._code.faults:
            return None
        if (key := (threading.get_ident(), device)) not in self._statuses:
            self._statuses[key] = new_status(self._code, device)
        return self._statuses[key]

    def synchronize(self) -> None:
        """Waits for this thread's calls on a GPU, and raises `InputError` if one failed a bounds check."""
        for (thread, _), status in list(self._statuses.items()):
            if thread == threading.get_ident():
                status.wait()
        wait_for_checks(self._device, of=self._code)
        self._device.synchronize()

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
        return [] if self._code.kind == "cpu" else [self]

    def get_source(self, fmt: str = "") -> str:
        """The C, CUDA or OpenCL, whatever `fmt` is."""
        return self._code.source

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
        if place is not None and str(place).partition(":")[0] != self._code.kind:
            raise InputError(f"cannot time {self.name} on {place}: it was built for {self._device_name}")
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

    def _saved(self) -> saving.Saved:
        return saving.Saved("library", {"plan": to_records(self._code)}, {}, version=VERSION)

    def export_library(self, file_name: str | os.PathLike[str], fcompile: Any = None) -> None:
        """Writes the source and its launches for `load_module`, as one archive whatever the name's suffix."""
        super().save(file_name)

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        super().save(file_name)

    def import_module(self, module: "Module") -> None:
        """Every saved module is whole, so its own GPU part is all that can be imported."""
        if not isinstance(module, Module) or module.get_source() != self.get_source():
            raise InputError(f"cannot import another module into {self.name}; call that one itself")

    def __repr__(self) -> str:
        return f"Module({self.name}, {self._device_name})"


def _signature_of(code: GeneratedCode) -> Signature:
    """A shape that has sizes in it is left to `LaunchPlanner`, which can solve for them."""
    parameters: list[Parameter] = []
    for position, each in enumerate(code.parameters):
        name = each.name
        if name in (earlier.name for earlier in parameters):
            name = f"{name} (argument {position})"
        dtype = DTYPES["int64" if each.dtype == INDEX else each.dtype]
        if not isinstance(each, Buffer):
            parameters.append(ScalarParameter(name, dtype))
            continue
        is_fixed = not any(extent.variables for extent in each.shape)
        shape = tuple(int(evaluate(extent, {})) for extent in each.shape) if is_fixed else None
        parameters.append(
            ArrayParameter(name, dtype, shape, Access.WRITE if each in code.written else Access.READ)
        )
    return Signature(tuple(parameters))
