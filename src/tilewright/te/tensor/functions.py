"""Conditions, division and mathematics."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from tilewright.core.errors import InputError
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS, INTEGERS, LIMITS, float_limits
from tilewright.te.tensor.expr import (
    Expr,
    checked_depth,
    condition_of,
    const,
    dtype_name,
    expr_of,
    matched,
    operation,
)


def if_then_else(cond: Any, t: Any, f: Any) -> Expr:
    """Chooses between two values. Only the chosen one is evaluated, so the other may read out of bounds.

    Args:
        cond: A condition, such as a comparison.
        t, f: The value where it holds, and the value where it does not.

    Returns:
        An expression of the two values' common type.

    Example:
        shifted = te.compute((n,), lambda i: te.if_then_else(i > 0, A[i - 1], 0.0))
    """
    a, b, dtype = matched(t, f)
    return Expr(checked_depth(ir.Select(condition_of(cond, "the condition of if_then_else"), a, b)), dtype)


def _joined(op: str, name: str, conditions: tuple[Any, ...]) -> Expr:
    if not conditions:
        raise InputError(f"te.{name} needs at least one condition")
    nodes = [condition_of(condition, f"each argument of te.{name}") for condition in conditions]
    return Expr(checked_depth(reduce(lambda a, b: ir.Binary(op, a, b), nodes)))


def all(*conditions: Any) -> Expr:
    """The `and` of conditions, which Python's own `and` cannot express.

    Args:
        conditions: One or more. Each is evaluated only if those before it hold, so they can guard its reads.

    Returns:
        A condition.

    Example:
        padded = te.compute((n + 2,), lambda i: te.if_then_else(te.all(i >= 1, i <= n), A[i - 1], 0.0))
    """
    return _joined("and", "all", conditions)


def any(*conditions: Any) -> Expr:
    """The `or` of conditions, which Python's own `or` cannot express.

    Args:
        conditions: One or more. Each is evaluated only if those before it are false.

    Returns:
        A condition.

    Example:
        padded = te.compute((n + 2,), lambda i: te.if_then_else(te.any(i < 1, i > n), 0.0, A[i - 1]))
    """
    return _joined("or", "any", conditions)


def _binary(op: str) -> Callable[[Any, Any], Expr]:
    return lambda a, b: operation(op, a, b)


add, subtract, multiply = _binary("+"), _binary("-"), _binary("*")
floordiv = indexdiv = _binary("//")
floormod = indexmod = _binary("%")
truncdiv, truncmod = _binary("div"), _binary("rem")


def div(a: Any, b: Any) -> Expr:
    """C's division: integers are truncated."""
    return operation("/" if matched(a, b)[2] in FLOATS else "div", a, b)


def ceildiv(a: Any, b: Any) -> Expr:
    """`a / b` rounded up, for integers with a positive `b`."""
    return operation("//", expr_of(a) + b - 1, b)


def _floats(name: str, *args: Any) -> Expr:
    dtype = matched(args[0], args[-1])[2]
    nodes = tuple(expr_of(arg).as_type(dtype if dtype in FLOATS else "float32") for arg in args)
    return Expr(checked_depth(ir.Call(name, nodes)))


def _unary(name: str) -> Callable[[Any], Expr]:
    return lambda x: _floats(name, x)


def _of_two(name: str) -> Callable[[Any, Any], Expr]:
    return lambda x, y: _floats(name, x, y)


def _rounding(name: str) -> Callable[[Any], Expr]:
    return lambda x: _floats(name, x) if expr_of(x).dtype in FLOATS else expr_of(x)


exp, exp2, log, log2, log10, log1p = map(_unary, ["exp", "exp2", "log", "log2", "log10", "log1p"])
sin, cos, tan, asin, acos, atan = map(_unary, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
sqrt, erf = _unary("sqrt"), _unary("erf")
power, fmod, atan2, hypot, copysign = map(_of_two, ["pow", "fmod", "atan2", "hypot", "copysign"])
floor, ceil, trunc, round, nearbyint = map(_rounding, ["floor", "ceil", "trunc", "round", "rint"])


def exp10(x: Any) -> Expr:
    """10 to the power `x`."""
    return power(10, x)


def rsqrt(x: Any) -> Expr:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def sigmoid(x: Any) -> Expr:
    """`1 / (1 + exp(-x))`."""
    value = expr_of(x)
    return 1 / (1 + exp(-(value if value.dtype in FLOATS else value.astype("float32"))))


def abs(x: Any) -> Expr:
    """The absolute value, in the type of `x`."""
    value = expr_of(x)
    if value.dtype in FLOATS:
        return _floats("fabs", value)
    return operation("max", value, -value) if value.dtype.startswith("int") else value


def isnan(x: Any) -> Expr:
    """Whether `x` is a NaN."""
    return operation("!=", x, x)


def isinf(x: Any) -> Expr:
    """Whether `x` is an infinity of either sign."""
    value = expr_of(x)
    return abs(value).equal(const(math.inf, value.dtype)) if value.dtype in FLOATS else const(False)


def isfinite(x: Any) -> Expr:
    """Whether `x` is neither a NaN nor an infinity."""
    return all(~isnan(x), ~isinf(x))


def popcount(x: Any) -> Expr:
    """The number of bits that are set in an integer."""
    value = expr_of(x)
    if value.dtype not in INTEGERS:
        raise InputError(f"popcount takes an integer, and was given {value.dtype}")
    return Expr(ir.Call("popcount", (value.stored,)))


def min_value(dtype: Any) -> Expr:
    """The least finite value."""
    name = dtype_name(dtype)
    return const(float(float_limits(name).min) if name in FLOATS else LIMITS[name][0], name)


def max_value(dtype: Any) -> Expr:
    """The greatest finite value."""
    name = dtype_name(dtype)
    return const(float(float_limits(name).max) if name in FLOATS else LIMITS[name][1], name)
