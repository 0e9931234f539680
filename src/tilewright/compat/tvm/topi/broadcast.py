"""`topi.broadcast`. Each operand is a tensor or a scalar, and two scalars give an expression."""

import operator
from collections.abc import Callable
from typing import Any

from tilewright import te
from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi.arguments import check_equal, items, shape_of
from tilewright.core.errors import InputError
from tilewright.te.tensor.broadcasting import broadcast_indices, elementwise, known
from tilewright.te.tensor.expr import Expr

__getattr__ = missing_names("tvm.topi.broadcast")


def _binary(name: str, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda lhs, rhs: elementwise(function, lhs, rhs, name=f"T_{name}")


def _truth(value: Expr) -> Expr:
    return value if value.dtype == "bool" else value != 0


def _truncated_remainder(a: Expr, b: Expr) -> Expr:
    return te.fmod(a, b) if "float" in a.dtype + b.dtype else te.truncmod(a, b)


add = _binary("add", operator.add)
subtract = _binary("subtract", operator.sub)
multiply = _binary("multiply", operator.mul)
divide = _binary("divide", te.div)
floor_divide = _binary("floor_divide", operator.floordiv)
mod = _binary("mod", _truncated_remainder)
floor_mod = _binary("floor_mod", operator.mod)
maximum = _binary("maximum", te.max)
minimum = _binary("minimum", te.min)
power = _binary("power", te.power)
left_shift = _binary("left_shift", operator.lshift)
right_shift = _binary("right_shift", operator.rshift)
greater = _binary("greater", operator.gt)
less = _binary("less", operator.lt)
equal = _binary("equal", operator.eq)
not_equal = _binary("not_equal", operator.ne)
greater_equal = _binary("greater_equal", operator.ge)
less_equal = _binary("less_equal", operator.le)
logical_and = _binary("logical_and", lambda a, b: _truth(a) & _truth(b))
logical_or = _binary("logical_or", lambda a, b: _truth(a) | _truth(b))
logical_xor = _binary("logical_xor", lambda a, b: _truth(a) ^ _truth(b))
bitwise_and = _binary("bitwise_and", operator.and_)
bitwise_or = _binary("bitwise_or", operator.or_)
bitwise_xor = _binary("bitwise_xor", operator.xor)


def logical_not(data: Any) -> Any:
    return elementwise(lambda value: ~_truth(value), data, name="T_logical_not")


def bitwise_not(data: Any) -> Any:
    return elementwise(operator.invert, data, name="T_bitwise_not")


def where(condition: Any, x: Any, y: Any) -> Any:
    return elementwise(lambda c, a, b: te.if_then_else(_truth(c), a, b), condition, x, y, name="T_where")


def broadcast_to(data: Any, shape: Any) -> Any:
    old, new = shape_of(data, "broadcast_to"), items(shape)
    if len(new) < len(old):
        raise InputError(f"broadcast_to cannot drop dimensions, from {old} to {new}")
    for extent, wanted in zip(reversed(old), reversed(new), strict=False):
        if known(extent) != 1:
            check_equal(extent, wanted, "in broadcast_to, an extent that is not 1 and its new value")
    return te.compute(new, lambda *at: data(*broadcast_indices(old, at)), "T_broadcast_to", "broadcast")
