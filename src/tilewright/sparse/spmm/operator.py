"""The operator behind each form of call that a sparse operator hands to its library."""

import math
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from tilewright.core.dtypes import DTYPES
from tilewright.core.program import Launch, Program
from tilewright.core.signature import Access, ArrayParameter, Parameter, ScalarParameter, Signature
from tilewright.operators.binding import CallShape
from tilewright.operators.dispatch import Argument, Specialization
from tilewright.operators.operator import Operator
from tilewright.runtime.device import Device, Executable
from tilewright.sparse.scattering import Mirror
from tilewright.sparse.spmm.library import Library
from tilewright.sparse.spmm.problem import Problem, Variant

MAX_COLUMNS = 1 << 27


class Form(NamedTuple):
    """What a signature goes by. Pickled sequences hold its fields, so they must keep their order."""

    operation: Any
    dtype: str
    leading_axes: int
    value_dtype: str
    """Empty for a product with the matrix's own values."""
    has_own_values: bool = False
    """Whether the values have the leading axes too."""
    is_transposed: bool = False
    """Whether it multiplies by the transpose, with values in the order of the matrix itself."""
    is_interleaved: bool = False
    """Whether the blocks have their leading axes after the rows."""


class BlockOperator(Operator):
    """A product takes x, out, alpha, beta and any values. A sampled product takes U, V and out."""

    _drops_programs = True

    def __init__(self, form: Form, library: Library, values: Mirror | None, owner: Any = None) -> None:
        """One that is bound has the sparse operator as its `owner`. One that the owner keeps does not."""
        self._form, self._values, self._owner = form, values, owner
        self._library = library.T if form.is_transposed else library
        super().__init__(self._signature_of(form), library.device)

    @property
    def _public(self) -> Any:
        return self._owner

    def _signature_of(self, form: Form) -> Signature:
        pattern, dtype = self._library.pattern, DTYPES[form.dtype]
        leading: Any = tuple(f"batch{axis or ''}" for axis in range(form.leading_axes))
        tall, wide = (
            (size, *leading, "k") if form.is_interleaved else (*leading, size, "k")
            for size in (pattern.rows, pattern.columns)
        )
        entries = *(leading if form.has_own_values else ()), pattern.nnz
        parameters: list[Parameter]
        if form.operation == "sddmm":
            out = ArrayParameter("out", DTYPES[form.value_dtype], entries, Access.WRITE, optional=True)
            parameters = [ArrayParameter("U", dtype, tall), ArrayParameter("V", dtype, wide), out]
        else:
            real, out = (
                Problem("product", dtype, 0).real,
                ArrayParameter("out", dtype, tall, Access.UPDATE, optional=True),
            )
            factors = ScalarParameter("alpha", real, 1.0), ScalarParameter("beta", real, 0.0)
            parameters = [ArrayParameter("x", dtype, wide), out, *factors]
            if form.value_dtype:
                parameters.append(ArrayParameter("values", DTYPES[form.value_dtype], entries))
        limits = {"k": range(MAX_COLUMNS + 1)}
        return Signature(tuple(parameters), limits=limits, optional_axis="" if leading else "k")

    def _specialize(self, shape: CallShape) -> Specialization:
        form, pattern, sizes = self._form, self._library.pattern, dict(shape.sizes)
        problem = Problem(form.operation, DTYPES[form.dtype], 1 if (k := sizes.pop("k")) is None else k)
        batch, value_dtype = (
            math.prod(each or 0 for each in sizes.values()),
            DTYPES.get(form.value_dtype, problem.real),
        )
        layout = shape.alignment, form.is_transposed, form.is_interleaved and batch > 1
        variant = Variant(value_dtype, batch, form.has_own_values, *layout)
        arguments = self._arguments()
        if form.operation == "sddmm":
            return Specialization((problem, variant), [arguments] if batch * pattern.nnz else [])
        arguments = [Argument(4), *arguments[:4]] if form.value_dtype else arguments
        return Specialization((problem, variant), [arguments] if batch * pattern.rows * problem.k else [])

    def _launches(self, key: tuple[Problem, Variant], device: Device) -> list[Launch]:
        launches = self._library.launches(*key, device)
        if self._values is None:
            return launches
        values = self._values.buffer if device is self._device else self._values.read()
        return [replace(each, args=(*each.args, values)) for each in launches]

    def _build(self, key: tuple[Problem, Variant]) -> Program:
        return Program(self._signature, self._launches(key, self._device))

    def _load(self, key: tuple[Problem, Variant], device: Device) -> Executable:
        program = Program(self._signature, self._launches(key, device))
        self._make_room(program.scratch_bytes)
        self._scratch_bytes[key, device] = program.scratch_bytes
        return device.prepare(program.launches)

    def _values_changed(self) -> None:
        """Programs in a caller's OpenCL context have copies of the values."""
        with self._lock:
            if stale := [key for key in self._programs if key[1] is not self._device]:
                for key in stale:
                    del self._programs[key], self._scratch_bytes[key]
                self._forget_calls()

    def _saved(self) -> NoReturn:
        raise TypeError("this belongs to a sparse operator; save that")

    def __reduce__(self) -> tuple[Any, ...]:
        return bound_form, (self._owner, tuple(self._form))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return bound_form(deepcopy(self._owner, memo), self._form)


def bound_form(owner: Any, fields: tuple[Any, ...]) -> Any:
    """Users' pickles name this function, so it must keep its name, its module and its parameters."""
    return owner._block_operator(Form(*fields), owner)
