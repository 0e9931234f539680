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
    """Only the chosen side is evaluated, so the other may read out of bounds."""
    a, b, dtype = matched(t, f)
    return Expr(checked_depth(ir.Select(condition_of(cond, "the condition of if_then_else"), a, b)), dtype)


def _joined(op: str, name: str, conditions: tuple[Any, ...]) -> Expr:
    if not conditions:
        raise InputError(f"te.{name} needs at least one condition")
    nodes = [condition_of(condition, f"each argument of te.{name}") for condition in conditions]
    return Expr(checked_depth(reduce(lambda a, b: ir.Binary(op, a, b), nodes)))


def all(*conditions: Any) -> Expr:
    return _joined("and", "all", conditions)


def any(*conditions: Any) -> Expr:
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
    return power(10, x)


def rsqrt(x: Any) -> Expr:
    return 1 / sqrt(x)


def sigmoid(x: Any) -> Expr:
    value = expr_of(x)
    return 1 / (1 + exp(-(value if value.dtype in FLOATS else value.astype("float32"))))


def abs(x: Any) -> Expr:
    value = expr_of(x)
    if value.dtype in FLOATS:
        return _floats("fabs", value)
    return operation("max", value, -value) if value.dtype.startswith("int") else value


def isnan(x: Any) -> Expr:
    return operation("!=", x, x)


def isinf(x: Any) -> Expr:
    value = expr_of(x)
    return abs(value).equal(const(math.inf, value.dtype)) if value.dtype in FLOATS else const(False)


def isfinite(x: Any) -> Expr:
    return all(~isnan(x), ~isinf(x))


def popcount(x: Any) -> Expr:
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
