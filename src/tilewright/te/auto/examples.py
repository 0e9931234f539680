"""From the arguments of `compile` to a problem, with a value for each size and scalar."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.core.program import Array
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS, Number, converted
from tilewright.ir.linear import linear
from tilewright.runtime.arrays import to_host
from tilewright.te.auto.problem import Problem, ops_of, outputs_among
from tilewright.te.lowering.lower import parameters_of
from tilewright.te.tensor.expr import Var
from tilewright.te.tensor.operations import ComputeOp, PlaceholderOp, Tensor

# Sizes that no example gives all take the first of these at which the problem is small enough.
_SIZES, _MAX_ITERATIONS, _MAX_BYTES = (1000, 500, 200, 100, 60, 28, 12, 6, 2), 1 << 30, 64 << 20
_LARGER_SIZES, _MAX_VARIED = (64, 1 << 13, 1 << 17), 6
_FLOAT_SCALAR, _WHOLE_SCALAR = 1.5, 1


def problem_of(tensors: Any, example: Any) -> Problem:
    return next(problems_of(tensors, example))


def problems_of(tensors: Any, example: Any) -> Iterator[Problem]:
    """First at the usual values for what the example leaves out, and then at others, should those not fit."""
    parameters = parameters_of(tensors)
    if not outputs_among(tensors):
        raise InputError(
            "compile needs the tensors to compute among its arguments, and has only placeholders"
        )
    if not isinstance(example, Mapping | None):
        raise InputError(
            f"example must be a dict from vars to numbers and inputs to arrays, not {example!r:.60}"
        )
    ops = ops_of(tensors)
    extents = [each for op in ops for buffer in op.buffers for each in buffer.shape]
    extents += [extent for op in ops if isinstance(op, ComputeOp) for *_, extent in op.ranges]
    sizes = [node for node in ir.nodes(extents) if isinstance(node, ir.Var) and not node.loop]
    known = list(dict.fromkeys([*sizes, *(each for each in parameters if isinstance(each, ir.Var))]))
    values: dict[ir.Var, Number] = {}
    arrays: dict[ir.Buffer, Array] = {}
    for key, value in (example or {}).items():
        if isinstance(found := _named(key, tensors, known), ir.Var):
            values[found] = _number(found, value)
            continue
        arrays[found] = array = np.array(to_host(value, found.name), order="C")
        for extent, size in zip(found.shape, array.shape, strict=False):
            if len(extent.variables) == 1:
                [variable], form = extent.variables, linear(extent)
                if stride := form.stride(variable):
                    values.setdefault(variable, (size - form.offset) // stride)
    if negative := [each.name for each in sizes if values.get(each, 0) < 0]:
        raise InputError(f"the example of {negative[0]} is a size, and must not be negative")
    scalars = {
        each: _FLOAT_SCALAR if each.dtype in FLOATS else _WHOLE_SCALAR for each in known if each not in sizes
    }
    for size in _SIZES:
        problem = Problem(tuple(tensors), scalars | dict.fromkeys(sizes, size) | values, arrays)
        iterations = (problem.iterations(op) for op in ops if isinstance(op, ComputeOp))
        if problem.nbytes <= _MAX_BYTES and max(iterations) <= _MAX_ITERATIONS:
            break
    for buffer, array in arrays.items():
        if (array.shape, array.dtype.name) != (problem.shape(buffer), buffer.dtype):
            raise InputError(
                f"the example of {buffer.name} is {array.dtype} of shape {array.shape}, and must be "
                f"{buffer.dtype} of shape {problem.shape(buffer)}"
            )
    yield problem
    free = [each for each in known if each not in values and each.dtype not in FLOATS][:_MAX_VARIED]
    changes = [{each: other} for other in (0, 10, 4 * size, size * size) for each in free]
    changes += [dict.fromkeys(set(free) & set(sizes), other) for other in _LARGER_SIZES if free]
    for change in changes:
        other = replace(problem, values={**problem.values, **change})
        is_empty = not all(other.count(each.buffer) for each in other.outputs)
        fits = all(array.shape == other.shape(buffer) for buffer, array in arrays.items())
        if fits and not is_empty and other.nbytes <= 8 * _MAX_BYTES:
            yield other


def _named(key: Any, tensors: Any, variables: list[ir.Var]) -> ir.Var | ir.Buffer:
    inputs = [
        each.buffer for each in tensors if isinstance(each, Tensor) and isinstance(each.op, PlaceholderOp)
    ]
    things: list[ir.Var | ir.Buffer] = [*variables, *inputs]
    meant = key.buffer if isinstance(key, Tensor) else key.node if isinstance(key, Var) else None
    found = [each for each in things if each is meant or (isinstance(key, str) and each.name == key)]
    if len(found) != 1:
        cause = "names several things; use the var or tensor itself" if found else "is no var and no input"
        raise InputError(f"{key!r} in example {cause}; there are {', '.join(each.name for each in things)}")
    return found[0]


def _number(variable: ir.Var, value: Any) -> Number:
    if variable.dtype in FLOATS and isinstance(value, Real):
        with suppress(OverflowError):
            return converted(float(value), variable.dtype)
    if variable.dtype not in FLOATS and isinstance(value, Integral):
        return converted(int(value), variable.dtype)
    kind = "a number that fits a float" if variable.dtype in FLOATS else "a whole number"
    raise InputError(f"the example of {variable.name} must be {kind}, not {value!r:.60}")
