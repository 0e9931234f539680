"""Formulas of NumPy arrays, such as a job's `expected`.

Broadcasting can make a huge array out of small ones, so each step is sized before it runs.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.core.program import Array
from tilewright.custom.arguments import HostArgument
from tilewright.custom.expectation import is_inexact
from tilewright.runtime.host import require_memory
from tilewright.tuning.space.formulas import BOUNDED_OPERATORS, Operators, formula

# Of all the arrays that one formula makes: this many, and some more for each element of the arguments.
MAX_ELEMENTS = 1 << 28
MAX_ELEMENTS_PER_INPUT = 100

Shape = tuple[int, ...]

_ELEMENTWISE_FUNCTIONS = "abs cos exp log maximum minimum sin sqrt tanh where"
_FUNCTIONS_OF_ONE_ARRAY = "cumsum max min reshape sort sum transpose"
_ELEMENTWISE_OPERATORS: Operators = {
    **BOUNDED_OPERATORS,
    ast.Sub: operator.sub,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_NUMPY = np.ndarray, np.generic


def evaluated(given: object, what: str, args: Mapping[str, HostArgument]) -> Array:
    """The value of a formula of `args`, worked out in 64 bits."""
    budget = _Budget(MAX_ELEMENTS + MAX_ELEMENTS_PER_INPUT * sum(arg.size for arg in args.values()))
    functions = {
        name: partial(budget.call, getattr(np, name), size)
        for names, size in [(_ELEMENTWISE_FUNCTIONS, _broadcast_size), (_FUNCTIONS_OF_ONE_ARRAY, _first_size)]
        for name in names.split()
    }
    operators: Operators = {
        **{
            kind: partial(budget.apply, each, _broadcast_size)
            for kind, each in _ELEMENTWISE_OPERATORS.items()
        },
        ast.MatMult: partial(budget.apply, operator.matmul, _product_size),
        ast.Subscript: budget.index,
    }
    expression = formula(given, what, args, dict(sorted(functions.items())), operators)
    value = expression({name: _widened(args[name]) for name in expression.names})
    try:
        return budget.numbers(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise expression.failure(error, {}) from error


class _Budget:
    """Runs a formula's steps, and counts the elements that they make."""

    def __init__(self, limit: int) -> None:
        self._limit, self._spent = limit, 0

    def call(self, function: Callable[..., Any], size: Callable[..., int], *args: Any, **options: Any) -> Any:
        """`size` gives the number of elements in the result from the shapes of the arguments."""
        if "dtype" in options:
            _require_numbers(np.dtype(options["dtype"]))
        operands = [*args, *(value for name, value in options.items() if name in ("a", "initial", "where"))]
        self._spend(size(*(self.numbers(each).shape for each in operands if each is not None)))
        return function(*args, **options)

    def apply(self, function: Callable[..., Any], size: Callable[..., int], a: Any, b: Any) -> Any:
        if isinstance(a, _NUMPY) or isinstance(b, _NUMPY):
            return self.call(function, size, a, b)
        return function(a, b)

    def index(self, array: Any, index: Any) -> Any:
        """Slices copy nothing. Arrays of indices are broadcast, and each picks along one axis."""
        parts = list(index) if isinstance(index, tuple) else [index]
        picking = [isinstance(part, np.ndarray | list | tuple) for part in parts]
        if isinstance(array, _NUMPY) and any(picking):
            shapes, plain = list[Shape](), []
            for part, picks in zip(parts, picking, strict=True):
                if not picks:
                    plain.append(part)
                elif (indices := self.numbers(part)).dtype == bool:
                    shapes.append((int(np.count_nonzero(indices)),))
                    plain += [slice(1)] * indices.ndim
                else:
                    shapes.append(indices.shape)
                    plain.append(slice(1))
            self._spend(np.asarray(array)[tuple(plain)].size * _broadcast_size(*shapes))
        return array[index]

    def numbers(self, value: Any) -> Array:
        """As an array. One of objects or of texts has no bound on the size of an element."""
        if isinstance(value, list | tuple):
            self._spend(_count(value))
        array = np.asarray(value)
        _require_numbers(array.dtype)
        return array

    def _spend(self, elements: int) -> None:
        self._spent += elements
        if self._spent > self._limit:
            raise OverflowError(
                f"its steps make more than {self._limit:,} elements; give the values in a .npy file"
            )
        require_memory(elements * np.dtype(np.float64).itemsize, "one of its steps")


def _require_numbers(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biu" and not is_inexact(dtype):
        raise TypeError("it must work on numbers, of 64 bits or fewer")


def _count(items: Sequence[Any]) -> int:
    return sum(_count(item) if isinstance(item, list | tuple) else getattr(item, "size", 1) for item in items)


def _first_size(first: Shape = (), *others: Shape) -> int:
    return math.prod(first)


def _broadcast_size(*shapes: Shape) -> int:
    try:
        return math.prod(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(f"the shapes {', '.join(map(str, shapes))} cannot be broadcast together") from None


def _product_size(a: Shape, b: Shape) -> int:
    rows, columns = a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1
    return _broadcast_size(a[:-2], b[:-2]) * rows * columns


def _widened(arg: HostArgument) -> HostArgument:
    """A copy in which the kernel's rounding alone counts. What wraps round in C still does."""
    if is_inexact(arg.dtype):
        return arg.astype(np.complex128 if arg.dtype.kind == "c" else np.float64)
    is_narrow = arg.dtype.name in ("int8", "int16", "int32", "uint8", "uint16")
    return arg.astype(np.int64 if is_narrow else arg.dtype)
