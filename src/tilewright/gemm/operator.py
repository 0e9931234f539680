"""What the tuned products of every kind share."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy import empty, ndarray

from tilewright.core.errors import InputError
from tilewright.gemm.arguments import Libraries, matrices, reach, target_for
from tilewright.gemm.bucket import Bucket
from tilewright.gemm.direct import Direct
from tilewright.gemm.problem import TYPE_CODES, Form
from tilewright.gemm.spelling import description_of
from tilewright.gemm.summary import summarize
from tilewright.operators import saving
from tilewright.operators.routes import Staging, queue_program
from tilewright.operators.tracing import enrol, is_tracing
from tilewright.report.summary import KernelSummary
from tilewright.runtime.arrays import GradientNeeded, NumpyArrays, OpenclArrays, adopt, kind_of
from tilewright.runtime.cpu import CpuProgram
from tilewright.runtime.device import Executable
from tilewright.tuning.records import Result

if TYPE_CHECKING:
    from tilewright.operators.export.package import Package

FAMILY = "gemm"
FORMAT_VERSION = 3
_NUMPY_OR_NONE = ndarray, type(None)
_ITEMSIZES = {0: 0} | {code: np.dtype(name).itemsize for name, code in TYPE_CODES.items()}


class Route(NamedTuple):
    libraries: Libraries
    staged: bool
    """Whether the arrays are on the host, and the device is not."""
    programs: dict[Bucket, Executable]


class GemmOperator:
    """A product for one n and k, one m or a range of them, one set of types and one device."""

    tuning: Result | None = None
    """The search that chose it, or its last bucket; None once saved and loaded."""
    _vector_names: ClassVar[tuple[str, ...]] = ()
    """Of the programs' `first` and `second`."""
    _differentiable: tuple[str, ...] = ()
    """The arguments that have a gradient."""

    def __init__(self, buckets: Sequence[Bucket], least: int | None = None) -> None:
        """With `least`, each bucket serves the m up to its own that no earlier one does."""
        self._buckets, self._least = buckets, least
        self._ends = [bucket.problem.m for bucket in buckets]
        self._problem, self._device = problem, _ = buckets[-1].problem, buckets[-1].device
        if least is not None:
            for bucket, before in zip(buckets, [max(least, 1) - 1, *self._ends], strict=False):
                bucket.verify_at(before + 1)
        self._matrices = lru_cache(1024)(partial(matrices, problem))
        self._m, self._first_length = problem.m, problem.groups if problem.grouped else problem.n
        self._routes: dict[type, Route] = {}
        self._staging = Staging(self._device)
        self._key = enrol(self)
        # Plain values, which torch.compile can read.
        c = self._matrices(problem.m)[2]
        self._result = c.shape, problem.c.numpy.name, c.turned
        self._new: tuple[Any, Any] = problem.c.numpy, "F" if c.turned else "C"
        self._stack_turned = problem.form == Form.SLICED and self._matrices(problem.m)[1].turned
        self._directs = {
            each: Direct(each.program, each.problem, least is not None)
            for each in buckets
            if isinstance(each.program, CpuProgram) and problem.form != Form.LISTED
        }
        if any(operand.blocked for operand in problem.operands):
            self._differentiable = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        """m, n and k, or the largest of them."""
        return self._problem.m, self._problem.n, self._problem.k

    @property
    def description(self) -> str:
        return description_of(self._buckets[-1].case)

    @property
    def buckets(self) -> dict[range, str]:
        """The description that serves each range of m."""
        starts = [self._m if self._least is None else self._least, *(end + 1 for end in self._ends)]
        return {
            range(start, bucket.problem.m + 1): description_of(bucket.case)
            for start, bucket in zip(starts, self._buckets, strict=False)
        }

    @property
    def group_count(self) -> int | None:
        return self._problem.groups if self._problem.grouped else None

    @property
    def device(self) -> str:
        """Its name, such as `cuda:0`."""
        return self._device.info.name

    def _summary(self) -> KernelSummary:
        return summarize(self._buckets[-1], self.buckets)

    def _repr_html_(self) -> str:
        from tilewright.report.html import card

        return card(self._summary(), self.tuning)

    def __repr__(self) -> str:
        rows = "" if self._least is None else f"{self._least} to "
        return f"<GEMM {rows}{self._problem} on {self.device}: {self.description}>"

    def __deepcopy__(self, memo: object) -> "GemmOperator":
        """Nothing in it changes, so the copies of a model can share it."""
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the problem and the chosen cases, for `tilewright.load`."""
        info = self._device.info
        facts = {
            "shape": self.shape,
            "description": self.description,
            "group_count": self._problem.groups,
            "least_m": self._least,
            "smaller_buckets": [
                (bucket.problem.m, description_of(bucket.case)) for bucket in self._buckets[:-1]
            ],
            "device": info.name,
            "threads": info.threads,
        }
        arrays = {"listed": np.array(self._problem.listed, np.int64)} if self._problem.listed else {}
        saving.write(path, saving.Saved(FAMILY, facts, arrays, version=FORMAT_VERSION))

    def export(self, folder: str | os.PathLike[str], name: str = "gemm") -> None:
        """Writes it as C or CUDA that needs no Python: `name`.h, sources, data, an example and a Makefile."""
        from tilewright.operators import export

        export.check(folder, name, self._device.info)
        export.write(folder, name, self._package())

    def _package(self) -> "Package":
        from tilewright.gemm.exporting import package

        return package(self._buckets, self._least, self._vector_names)

    def _product(self, a: Any, b: Any, out: Any, first: Any = None, second: Any = None) -> Any:
        """In `out` if given, else in a new array of a's kind, in C's layout.

        An array that is not contiguous in the layout that was tuned for is copied, or if PyOpenCL's refused.
        """
        if type(a) is type(b) is ndarray and self._directs:
            m, bucket = (self._m, self._buckets[0]) if self._least is None else self._bucket_for(a)
            direct, shape = self._directs[bucket], self._matrices(m)[2].shape
            c = empty(shape, *self._new) if out is None else out
            if (
                m
                and type(c) is ndarray
                and type(first) in _NUMPY_OR_NONE
                and type(second) in _NUMPY_OR_NONE
                and direct.product(a, b.mT if self._stack_turned and b.ndim == 3 else b, c, first, second, m)
            ):
                return c
        if type(a) is ndarray or not is_tracing():
            try:
                return self._launch(a, b, out, first, second)
            except GradientNeeded:
                if out is not None:
                    raise
        from tilewright.gemm.pytorch import call

        return call(self, a, b, out, first, second)

    def _launch(self, a: Any, b: Any, out: Any, first: Any, second: Any) -> Any:
        route = self._routes.get(type(a)) or self._route(a)
        if route is None:
            view, restore = adopt(a, "a")
            result = self._launch(view, b, out, first, second)
            return restore(result) if out is None else out
        libraries, staged, programs = route
        of_a, of_b, of_c, _, alignment = libraries
        m, bucket = (self._m, self._buckets[0]) if self._least is None else self._bucket_for(a)
        a_form, b_form, c_form = self._matrices(m)
        left, a_at = reach(of_a, a, a_form, alignment)
        right, b_at = reach(
            of_b, b if type(b) is type(a) else self._like(route, a, b, "b"), b_form, alignment
        )
        inputs, pointers, codes = [left, right], [0, 0], 0
        if first is not None or second is not None:
            for place, (given, length) in enumerate(((first, self._first_length), (second, m))):
                if given is not None:
                    name = self._vector_names[place]
                    vector, pointers[place], code = libraries.vector(
                        self._like(route, a, given, name), name, length
                    )
                    inputs.append(vector)
                    codes |= code << 4 * place

        if out is None:
            target, c_at = of_c.empty(a, c_form.stored)
            view, out = target, target.T if c_form.turned else target
        else:
            given = out if type(out) is type(a) else self._like(route, a, out, "out")
            view, target, c_at = target_for(of_c, given, c_form, alignment)
            apart = type(c_at) is int and not (
                -c_form.nbytes < c_at - a_at < a_form.nbytes or -c_form.nbytes < c_at - b_at < b_form.nbytes
            )
            if codes:
                apart = apart and not any(
                    -c_form.nbytes < c_at - at < each.nbytes
                    for at, each in zip(filter(None, pointers), inputs[2:], strict=False)
                )
            if not apart and m and any(of_c.overlap(each, target) for each in inputs):
                raise InputError(
                    f"out overlaps {' or '.join(('a', 'b', *self._vector_names))}, which would be "
                    "overwritten while it is read; use another array"
                )
        if not m:
            return out
        program = programs.get(bucket) or self._program_for(route, bucket)
        if staged:
            vectors = _ITEMSIZES[codes & 15] * self._first_length, _ITEMSIZES[codes >> 4] * m
            sizes = a_form.nbytes, b_form.nbytes, c_form.nbytes, *vectors
            self._staging.run(program, (a_at, b_at, c_at, *pointers, codes, m), sizes, 2)
        else:
            program(libraries.stream(inputs, target), a_at, b_at, c_at, *pointers, codes, m)
        if target is not view:
            of_c.assign(view, target)
        return out

    def _bucket_for(self, a: Any) -> tuple[int, Bucket]:
        if a.ndim != 2 or not (self._least or 0) <= (m := a.shape[0]) <= self._m:
            raise InputError(
                f"a has shape {tuple(a.shape)}, and the operator needs (m, {self._problem.k}) "
                f"with m from {self._least} to {self._m}"
            )
        return m, self._bucket_of(m)

    def _bucket_of(self, m: int) -> Bucket:
        return self._buckets[bisect_left(self._ends, m)]

    def _like(self, route: Route, a: Any, other: Any, name: str) -> Any:
        """The other argument as an array of a's library."""
        found = self._routes.get(type(other)) or self._route(other)
        if found is route:
            return other
        view = other if found else adopt(other, name, written=name.startswith("out"))[0]
        if found or self._route(view) is not route:
            raise InputError(f"a is a {kind_of(a)} and {name} is a {kind_of(other)}; use one kind for all")
        return view

    def _route(self, array: Any) -> Route | None:
        if (libraries := Libraries.of(array, self._problem, self._device.info)) is None:
            return None
        staged = isinstance(libraries.a, NumpyArrays) and self._device.info.kind != "cpu"
        # Subclasses share their library's route.
        route = self._routes[type(array)] = self._routes.setdefault(
            libraries.a.kind, Route(libraries, staged, {})
        )
        return route

    def _program_for(self, route: Route, bucket: Bucket) -> Executable:
        on_queue = isinstance(route.libraries.a, OpenclArrays)
        program = queue_program(self._device, bucket.prepare, None) if on_queue else bucket.program
        return route.programs.setdefault(bucket, program)
