"""The tuned product that users call."""

import os
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from numpy import empty, ndarray

from tilewright.errors import InputError
from tilewright.gemm import reference
from tilewright.gemm.case import Case
from tilewright.gemm.direct import Direct
from tilewright.gemm.engines import Engines
from tilewright.gemm.problem import Problem
from tilewright.operators import saving
from tilewright.operators.routes import queue_program, staged_program
from tilewright.runtime.arrays import Library, NumpyArrays, OpenclArrays, adopt, kind_of, library_of
from tilewright.runtime.cpu import CpuProgram
from tilewright.runtime.device import Device, Program
from tilewright.tuning.records import Result
from tilewright.tuning.verify import Verifier

FAMILY = "gemm"
# What the GPU kernels' widest loads and stores ask of an address.
_ALIGNED = 16


class _Route(NamedTuple):
    inputs: Library
    output: Library
    program: Program
    alignment: int


class GemmOperator:
    """`mm(a, b)` is `a @ b` for one shape, one set of types and one device."""

    tuning: Result | None = None
    """The search that chose it; None once saved and loaded."""

    def __init__(self, problem: Problem, case: Case, device: Device) -> None:
        self._problem, self._case, self._device = problem, case, device
        self._launches = Engines(problem, device.info).of(case).launches(case)
        self._program = program = self._prepare(device, None)
        checks = reference.checks(problem, 0)
        Verifier(device, checks).run(program, checks)
        self._direct = Direct(program, problem) if isinstance(program, CpuProgram) else None
        self._forms = [
            (name, shape, stored, operand.by_row)
            for name, shape, stored, operand in zip(
                ("a", "b", "out"), problem.shapes, problem.stored_shapes, problem.operands, strict=True
            )
        ]
        self._nbytes = problem.nbytes
        self._new: tuple[Any, Any, Any] = problem.shapes[2], problem.c.numpy, "C" if problem.c.by_row else "F"
        self._routes: dict[type, _Route] = {}
        self._lock = threading.Lock()

    @property
    def shape(self) -> tuple[int, int, int]:
        """m, n and k."""
        return self._problem.m, self._problem.n, self._problem.k

    @property
    def description(self) -> str:
        return self._case.description

    @property
    def device(self) -> str:
        """Its name, such as `cuda:0`."""
        return self._device.info.name

    def __repr__(self) -> str:
        return f"<GEMM {self._problem} on {self.device}: {self.description}>"

    def __deepcopy__(self, memo: object) -> "GemmOperator":
        """Nothing in it changes, so the copies of a model can share it."""
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the problem and the chosen case, for `tilewright.load`."""
        info = self._device.info
        threads = info.units if info.kind == "cpu" else None
        facts = {
            "shape": self.shape,
            "description": self.description,
            "device": info.name,
            "threads": threads,
        }
        saving.write(path, saving.Saved(FAMILY, facts, {}))

    def __call__(self, a: Any, b: Any, out: Any = None) -> Any:
        """Returns `a @ b`: in `out` if given, else in a new array of a's kind, in C's layout.

        An array that is not contiguous in the layout that was tuned for is copied, or if PyOpenCL's refused.
        """
        if (direct := self._direct) is not None and type(a) is type(b) is ndarray:
            c = empty(*self._new) if out is None else out
            if type(c) is ndarray and direct.product(a, b, c):
                return c

        route = self._routes.get(type(a)) or self._route(a)
        if route is None:
            view, restore = adopt(a, "a")
            result = self(view, b, out)
            return restore(result) if out is None else out
        inputs, output, program, alignment = route
        if type(b) is not type(a):
            b = self._like(route, a, b, "b")
        a_form, b_form, c_form = self._forms
        left, a_at = _reach(inputs, a, a_form, alignment)
        right, b_at = _reach(inputs, b, b_form, alignment)
        if out is None:
            target, c_at = output.empty(a, c_form[2])
            program(self._stream(inputs, left, right, target), a_at, b_at, c_at)
            return target if c_form[3] else target.T

        given = out if type(out) is type(a) else self._like(route, a, out, "out")
        view, c_at = _locate(output, given, c_form, True)
        target = view
        if c_at is None or (alignment and c_at % alignment):
            output.refuse_broadcast(view, "out")
            target, c_at = output.empty(a, c_form[2])
        a_bytes, b_bytes, c_bytes = self._nbytes
        apart = type(c_at) is int and not (
            -c_bytes < c_at - a_at < a_bytes or -c_bytes < c_at - b_at < b_bytes
        )
        if not apart and (output.overlap(left, target) or output.overlap(right, target)):
            raise InputError(
                "out overlaps a or b, which would be overwritten while it is read; use another array"
            )
        program(self._stream(inputs, left, right, target), a_at, b_at, c_at)
        if target is not view:
            output.assign(view, target)
        return out

    def _stream(self, library: Library, a: Any, b: Any, c: Any) -> Any:
        if type(library) is OpenclArrays:
            library.stream(b, c)
        return library.stream(a, c)

    def _like(self, route: _Route, a: Any, other: Any, name: str) -> Any:
        """The other argument as an array of a's library."""
        found = self._routes.get(type(other)) or self._route(other)
        if found is None:
            return self._like(route, a, adopt(other, name, written=name == "out")[0], name)
        if found is not route:
            raise InputError(f"a is a {kind_of(a)} and {name} is a {kind_of(other)}; use one kind for all")
        return other

    def _route(self, array: Any) -> _Route | None:
        info, problem = self._device.info, self._problem
        inputs, output = (library_of(array, info, operand.numpy) for operand in (problem.a, problem.c))
        if inputs is None or output is None:
            return None
        with self._lock:
            # Subclasses share their library's route, and with it its buffers.
            if (route := self._routes.get(inputs.kind)) is None:
                program, alignment = self._program, _ALIGNED * (info.kind == "cuda")
                if isinstance(inputs, OpenclArrays):
                    program, alignment = queue_program(self._device, self._prepare, None), 0
                elif isinstance(inputs, NumpyArrays) and info.kind != "cpu":
                    program, alignment = staged_program(self._device, program, *self._nbytes), 0
                route = _Route(inputs, output, program, alignment)
            self._routes[inputs.kind] = self._routes[type(array)] = route
        return route

    def _prepare(self, device: Device, holding: None) -> Program:
        return device.prepare(self._launches)


_Form = tuple[str, tuple[int, int], tuple[int, int], bool]
"""An argument's name, its shape, its shape in memory, and whether those are the same way round."""


def _locate(library: Library, array: Any, form: _Form, written: bool = False) -> tuple[Any, Any]:
    """The array as it should lie in memory, and its address if it does."""
    name, shape, stored, by_row = form
    if not by_row:
        if array.shape != shape:
            raise library.refuse(array, name, shape)
        # A sparse tensor has no transpose, and `locate` says what is wrong with it.
        with suppress(NotImplementedError, RuntimeError):
            array = array.T
    return array, library.locate(array, name, stored, written)


def _reach(library: Library, array: Any, form: _Form, alignment: int) -> tuple[Any, Any]:
    """An input or a copy of it that the kernel can read, and its address."""
    array, at = _locate(library, array, form)
    if at is None or (alignment and at % alignment):
        array = library.dense(array)
        at = library.locate(array, form[0], form[2])
    return array, at
