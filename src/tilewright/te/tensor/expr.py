"""Expressions as users write them: Python's operators, with TVM's rules for types, over the IR's nodes."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.core.errors import InputError, UnsupportedError
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import BOOL, FLOATS, HALVES, INDEX, INTEGERS, ITEM_BYTES, LIMITS, STORED
from tilewright.ir.simplify import Simplifier
from tilewright.ir.text import expr_text

_SPELLINGS = {"float": "float32", "int": "int32", "uint": "uint32", "uint1": BOOL}
_INDEX_TYPES = ("int32", "int64")
_WHOLE_ONLY = ("&", "|", "^", "<<", ">>", "div", "rem")
_DEEPEST = 2000
_LARGEST_ADDRESS = 200
_FRAMES_PER_LEVEL = 6


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if (name := _SPELLINGS.get(name, name)) not in STORED:
        raise UnsupportedError(f"the dtype {name!r} is not supported; use one of {', '.join(STORED)}")
    return name


def _operator(op: str, swapped: bool = False) -> Callable[[Any, Any], "Expr"]:
    def apply(a: "Operand", b: Any) -> "Expr":
        leader = b if isinstance(b, Operand) and b.is_whole else a
        return leader.combine(op, b, a) if swapped else leader.combine(op, a, b)

    return apply


class Operand(ABC):
    """Anything that can stand in an expression."""

    # Makes NumPy's scalars leave `np.float32(2) * x` to us.
    __array_ufunc__ = None

    @abstractmethod
    def as_expr(self) -> "Expr": ...

    @property
    def is_whole(self) -> bool:
        """Whether it is a tensor that operators apply to as a whole, giving another."""
        return False

    def combine(self, op: str, left: Any, right: Any) -> "Expr":
        """A binary operator, of which this is one operand."""
        return operation(op, left, right)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __gt__ = _operator("<"), _operator("<", True)
    __le__, __ge__ = _operator("<="), _operator("<=", True)
    equal = _operator("==")

    def __neg__(self) -> "Expr":
        value = self.as_expr()
        return operation("*", value, _all_ones(value))

    def __pow__(self, exponent: Any) -> "Expr":
        raise InputError("** does not apply to expressions; use te.power, or multiply")

    def __abs__(self) -> "Expr":
        raise InputError("abs() does not apply to expressions; use te.abs")

    def __invert__(self) -> "Expr":
        return operation("^", self, _all_ones(self.as_expr()))

    def astype(self, dtype: Any) -> "Expr":
        name = dtype_name(dtype)
        return Expr(self.as_expr().as_type(name), name)


class Expr(Operand):
    """Arithmetic on axes, sizes and integer literals has a `dtype`, but is exact until combined with data."""

    def __init__(self, node: ir.Expr, dtype: str | None = None) -> None:
        self.node = node
        self.dtype = dtype or ("int32" if node.dtype == INDEX else node.dtype)

    def as_expr(self) -> "Expr":
        return self

    def as_type(self, dtype: str) -> ir.Expr:
        if self.node.dtype == dtype:
            return self.node
        return Simplifier()(ir.Cast(self.node, dtype)) if self.node.size == 1 else ir.Cast(self.node, dtype)

    @property
    def stored(self) -> ir.Expr:
        return self.as_type(self.dtype)

    @property
    def value(self) -> Any:
        node = Simplifier()(self.node)
        if not isinstance(node, ir.Const):
            raise _NotConstantError(f"{self} is not a constant; its value is known only when it runs")
        return node.value

    def same_as(self, other: object) -> bool:
        return isinstance(other, Expr) and self.node is other.node

    def _compared(self, op: str, other: object) -> "Expr":
        if not isinstance(other, Operand | Real | np.bool_):
            return NotImplemented  # type: ignore[no-any-return]
        result = operation(op, self, other)
        both_axes = isinstance(self, IterVar) and isinstance(other, IterVar)
        if both_axes or result.node.fixed:
            # `axis in axes` and `A.shape == B.shape` ask whether two things are the same thing.
            decided = Simplifier()(result.node)
            return _Sameness(result.node, decided is ir.TRUE if isinstance(decided, ir.Const) else op == "!=")
        return result

    def __eq__(self, other: object) -> "Expr":  # type: ignore[override]
        return self._compared("==", other)

    def __ne__(self, other: object) -> "Expr":  # type: ignore[override]
        return self._compared("!=", other)

    def __hash__(self) -> int:
        return hash(self.node.value if isinstance(self.node, ir.Const) else self.node)

    def __bool__(self) -> bool:
        node = Simplifier()(self.node)
        if not isinstance(node, ir.Const):
            raise InputError(
                f"Python cannot decide {self}, so `if`, `and`, `or`, `not`, max() and a < b < c do "
                "not apply; use te.if_then_else, te.all, te.any or te.max"
            )
        return bool(node.value)

    def __index__(self) -> int:
        return int(self.value.__index__())

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return expr_text(self.node)


class _NotConstantError(InputError, AttributeError):
    """An AttributeError, so that `hasattr(x, "value")` tells whether x is a constant."""


class _Sameness(Expr):
    def __init__(self, node: ir.Expr, same: bool) -> None:
        super().__init__(node)
        self._same = same

    def __bool__(self) -> bool:
        return self._same


class _Literal(Expr):
    """A Python number. A float counts as float32, but keeps all its digits when it meets a float64."""

    def __init__(self, number: float) -> None:
        whole = isinstance(number, int)
        fitting = (name for name in (*_INDEX_TYPES, "uint64") if LIMITS[name][0] <= number <= LIMITS[name][1])
        dtype = next(fitting, None) if whole else "float32"
        if dtype is None:
            raise InputError(f"{number} does not fit in 64 bits")
        super().__init__(ir.const(number, INDEX if dtype in _INDEX_TYPES else dtype), dtype)
        self._number = number

    def as_type(self, dtype: str) -> ir.Expr:
        return const(self._number, dtype).node if dtype in FLOATS else super().as_type(dtype)


class Var(Expr):
    node: ir.Var

    @property
    def name(self) -> str:
        return self.node.name


@dataclass(frozen=True)
class Range:
    min: Expr
    extent: Expr


class IterVar(Expr):
    """An axis: spatial, reduce, scan or thread. Only those that a program was written with have a `dom`."""

    node: ir.Var

    def __init__(self, name: str, role: str, dom: Range | None = None, thread_tag: str = "") -> None:
        super().__init__(ir.Var(name, loop=True))
        self.name, self.role, self.dom, self.thread_tag = name, role, dom, thread_tag
        self.var = Var(self.node)

    def __repr__(self) -> str:
        return f"{self.role}_axis({self.name}{f', {self.dom.min}, {self.dom.extent}' if self.dom else ''})"


def expr_of(value: Any) -> Expr:
    match value:
        case Operand():
            return value.as_expr()
        case bool() | np.bool_():
            return Expr(ir.const(bool(value), BOOL))
        case Integral():
            return _Literal(int(value))
        case Real():
            return _Literal(float(value))
    raise InputError(f"expected an expression or a number, not {type(value).__name__}")


def listed(value: Any) -> list[Any]:
    """TVM takes one thing wherever it takes a list of them."""
    return list(value) if isinstance(value, list | tuple) else [value]


def const(value: Any, dtype: Any = None) -> Expr:
    """A constant of a given type.

    Args:
        value: A number, which must fit the type.
        dtype: By default int32 for a whole number, and float32 for any other.

    Returns:
        An expression.

    Example:
        half = te.const(0.5, "float16")
    """
    name = dtype_name(dtype or expr_of(value).dtype)
    number = value.value if isinstance(value, Expr) else value
    if not isinstance(number, Real | np.bool_):
        raise InputError(f"a constant must be a number, not {type(value).__name__}")
    number = int(number) if isinstance(number, Integral | np.bool_) else float(number)
    if name in FLOATS:
        fits = math.isfinite(ir.const(number, name).value) or not math.isfinite(number)
    else:
        fits = LIMITS[name][0] - 1 < number < LIMITS[name][1] + 1
    if not fits:
        raise InputError(f"the constant {number} does not fit in {name}; use a wider dtype")
    return Expr(ir.const(number, INDEX if name in _INDEX_TYPES else name), name)


def _all_ones(like: Expr) -> Expr:
    """Or -1, for a float."""
    return const(LIMITS[like.dtype][1] if like.dtype[0] == "u" or like.dtype == BOOL else -1, like.dtype)


def _common_type(a: str, b: str) -> str:
    if {a, b} == set(HALVES):
        return "float32"
    return max(a, b, key=lambda name: (name in FLOATS, name != BOOL, ITEM_BYTES[name], name[0] == "u"))


def matched(left: Any, right: Any) -> tuple[ir.Expr, ir.Expr, str]:
    """Both operands in one type, and its name."""
    a, b = expr_of(left), expr_of(right)
    dtype = _common_type(a.dtype, b.dtype)
    if a.node.dtype == b.node.dtype == INDEX:
        return a.node, b.node, dtype
    return a.as_type(dtype), b.as_type(dtype), dtype


def operation(op: str, left: Any, right: Any) -> Expr:
    a, b, dtype = matched(left, right)
    if op == "/" and dtype not in FLOATS:
        raise InputError(
            f"{left} / {right} divides integers, which can round either way; "
            "use // to floor, te.truncdiv to truncate, or astype for a fraction"
        )
    if dtype in FLOATS and op in _WHOLE_ONLY:
        raise InputError(f"{op} takes integers, and was given {dtype}; convert with astype")
    if dtype in FLOATS and op in ("//", "%"):
        return Expr(_floored(op, a, b))
    if dtype == BOOL and op not in (*ir.COMPARISONS, "&", "|", "^", "*", "min", "max"):
        raise InputError(f'{op} does not apply to two booleans; use astype("int32") to count them')
    if dtype == BOOL:
        op = {"&": "and", "*": "and", "min": "and", "|": "or", "max": "or", "^": "!="}.get(op, op)
    if op in ("//", "%", "div", "rem") and isinstance(b, ir.Const) and b.value == 0:
        raise InputError(f"{left} is divided by zero")
    node = checked_depth(ir.Binary(op, a, b))
    node = Simplifier()(node) if isinstance(a, ir.Const) and isinstance(b, ir.Const) else node
    return Expr(node, BOOL if op in ir.COMPARISONS else dtype)


def _floored(op: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """As NumPy's divmod, to the bit: by way of the exact remainder, and in float32 at least."""
    if a.dtype in HALVES:
        return ir.Cast(_floored(op, ir.Cast(a, "float32"), ir.Cast(b, "float32")), a.dtype)
    zero, rest = ir.const(0, a.dtype), ir.Call("fmod", (a, b))
    opposed = ir.Binary("!=", ir.Binary("<", rest, zero), ir.Binary("<", b, zero))
    rounded_up = ir.Binary("and", ir.Binary("!=", rest, zero), opposed)
    if op == "%":
        return ir.Call("copysign", (ir.Select(rounded_up, ir.Binary("+", rest, b), rest), b))
    near = ir.Binary("-", ir.Binary("/", ir.Binary("-", a, rest), b), ir.Cast(rounded_up, a.dtype))
    floor, quotient = ir.Call("floor", (near,)), ir.Binary("/", a, b)
    whole = ir.Binary(
        "+", floor, ir.Cast(ir.Binary("<", ir.const(0.5, a.dtype), ir.Binary("-", near, floor)), a.dtype)
    )
    return ir.Select(ir.Binary("==", b, zero), quotient, ir.Call("copysign", (whole, quotient)))


def checked_depth(node: ir.Expr) -> ir.Expr:
    if node.depth > _DEEPEST:
        raise InputError(
            f"an expression is nested more than {_DEEPEST:,} deep; "
            "use a reduction, or more stages, in its place"
        )
    allow_depth(node.depth)
    return node


def allow_depth(levels: int) -> None:
    """The passes recurse, so Python's limit has to grow with the program."""
    if (needed := levels * _FRAMES_PER_LEVEL + 500) > sys.getrecursionlimit():
        sys.setrecursionlimit(2 * needed)


def index_of(value: Any, what: str) -> ir.Expr:
    """A subscript or an extent. A float will do if it is whole, since `N / 32` is often written for one."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    given = expr_of(value)
    if given.dtype not in INTEGERS:
        raise InputError(f"{what} must be an integer, and {value} is {given.dtype}")
    return _exact(given.node)


def _exact(node: ir.Expr) -> ir.Expr:
    """An address does not wrap at 32 bits, even where data takes part in it."""
    if node.dtype in _INDEX_TYPES and node.size < _LARGEST_ADDRESS:
        if isinstance(node, ir.Binary) and node.op in ("+", "-", "*"):
            return ir.Binary(node.op, _exact(node.a), _exact(node.b))
        if isinstance(node, ir.Cast) and node.value.dtype == INDEX:
            return node.value
    return Expr(node).as_type(INDEX)


def condition_of(value: Any, what: str) -> ir.Expr:
    given = expr_of(value)
    if given.dtype != BOOL:
        raise InputError(f"{what} must be a comparison or a bool, and {value} is {given.dtype}")
    return given.node


def var(name: str = "tindex", dtype: Any = "int32") -> Var:
    """A value that is known only when the function is called: a size, or a scalar argument.

    Args:
        name: What printed loops and messages call it.
        dtype: Its type.

    Returns:
        An expression. In a shape, it takes its value from the call's arrays. Otherwise list it among the
        function's arguments.

    Example:
        n = te.var("n")
        A = te.placeholder((n,), name="A")
    """
    kind = dtype_name(dtype)
    return Var(ir.Var(str(name), INDEX if kind in _INDEX_TYPES else kind), kind)


def size_var(name: str = "size", dtype: Any = "int32") -> Var:
    """TVM's name for a `var` that is a size.

    Args:
        name, dtype: As for `var`.

    Returns:
        An expression.

    Example:
        A = te.placeholder((te.size_var("n"),), name="A")
    """
    return var(name, dtype)
