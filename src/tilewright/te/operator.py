"""What `build` returns."""

import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from tilewright.codegen.archive import VERSION, to_records
from tilewright.codegen.plan import GeneratedCode
from tilewright.core.dtypes import DTYPES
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
from tilewright.te.runtime_module import RuntimeModule
from tilewright.te.status import Status, new_status, wait_for_checks

_GEOMETRIES_KEPT = 256


class Module(RuntimeModule, DeferredOperator):
    """What `build` returns: a function that takes arrays and scalars, and fills the outputs among them."""

    _drops_programs = True

    def __init__(self, code: GeneratedCode, device: str, threads: int | None) -> None:
        super().__init__(_signature_of(code), device, threads)
        self._code = code
        self._pickled_device = device, threads
        self._statuses: dict[tuple[int, Device], Status] = {}
        self._set_name(code.name, code.kind)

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

    def _saved(self) -> saving.Saved:
        return saving.Saved("library", {"plan": to_records(self._code)}, {}, version=VERSION)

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
