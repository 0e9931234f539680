"""Symbolic derivatives of expressions of floats."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS


def logistic_power(node: ir.Expr) -> ir.Expr | None:
    """The p of `a / (1 + exp2(p))`. Taken as a whole, that stays finite where its divisor overflows."""
    match node:
        case ir.Binary("/", _, ir.Binary("+", ir.Const(1), ir.Call("exp2", (power,)))):
            return power
        case ir.Binary("/", _, ir.Binary("+", ir.Call("exp2", (power,)), ir.Const(1))):
            return power
    return None


class _Term:
    """Python's operators over float32 nodes, for writing the rules."""

    def __init__(self, value: "ir.Expr | _Term | float") -> None:
        node = value.node if isinstance(value, _Term) else value
        if not isinstance(node, ir.Expr):
            node = ir.const(node, "float32")
        self.node: ir.Expr = node if node.dtype == "float32" else ir.Cast(node, "float32")

    def combined(self, op: str, other: "_Term | float") -> "_Term":
        return _Term(ir.Binary(op, self.node, _Term(other).node))

    def __add__(self, other: "_Term | float") -> "_Term":
        return self.combined("+", other)

    def __sub__(self, other: "_Term | float") -> "_Term":
        return self.combined("-", other)

    def __mul__(self, other: "_Term | float") -> "_Term":
        return self.combined("*", other)

    def __truediv__(self, other: "_Term | float") -> "_Term":
        return self.combined("/", other)


def _call(name: str, *args: _Term) -> _Term:
    return _Term(ir.Call(name, tuple(each.node for each in args)))


def _sign(x: _Term) -> _Term:
    return _ZERO.combined("<", x) - x.combined("<", 0)


_ZERO, _ONE = _Term(0), _Term(1)
# From the result y and the arguments, the slope along each argument. The other functions are steps.
_SLOPES: dict[str, Callable[..., Sequence[_Term]]] = {
    "+": lambda y, a, b: (_ONE, _ONE),
    "-": lambda y, a, b: (_ONE, _Term(-1)),
    "*": lambda y, a, b: (b, a),
    "/": lambda y, a, b: (_ONE / b, y / b * -1),
    "exp": lambda y, x: [y],
    "exp2": lambda y, x: [y * math.log(2)],
    "expm1": lambda y, x: [y + 1],
    "log": lambda y, x: [_ONE / x],
    "log2": lambda y, x: [_ONE / x / math.log(2)],
    "log10": lambda y, x: [_ONE / x / math.log(10)],
    "log1p": lambda y, x: [_ONE / (x + 1)],
    "sqrt": lambda y, x: [_Term(0.5) / y],
    "sin": lambda y, x: [_call("cos", x)],
    "cos": lambda y, x: [_call("sin", x) * -1],
    "tan": lambda y, x: [y * y + 1],
    "sinh": lambda y, x: [_call("cosh", x)],
    "cosh": lambda y, x: [_call("sinh", x)],
    "tanh": lambda y, x: [_ONE - y * y],
    "asin": lambda y, x: [_ONE / _call("sqrt", _ONE - x * x)],
    "acos": lambda y, x: [_Term(-1) / _call("sqrt", _ONE - x * x)],
    "atan": lambda y, x: [_ONE / (x * x + 1)],
    "asinh": lambda y, x: [_ONE / _call("sqrt", x * x + 1)],
    "acosh": lambda y, x: [_ONE / _call("sqrt", x * x - 1)],
    "atanh": lambda y, x: [_ONE / (_ONE - x * x)],
    "atan2": lambda y, a, b: (b / (a * a + b * b), a / (a * a + b * b) * -1),
    "erf": lambda y, x: [_call("exp", x * x * -1) * (2 / math.sqrt(math.pi))],
    "fabs": lambda y, x: [_sign(x)],
    "fmod": lambda y, a, b: (_ONE, _call("trunc", a / b) * -1),
    "hypot": lambda y, a, b: (a / y, b / y),
    "copysign": lambda y, a, b: (_sign(a) * _sign(y), _ZERO),
    "pow": lambda y, a, b: (b * _call("pow", a, b - 1), y * _call("log", a)),
}


def derivative(root: ir.Expr, variable: ir.Var) -> ir.Expr:
    """In float32. At a tie, `max(a, b)` and `min(a, b)` follow b, so ReLU's slope at 0 is 0."""
    found: dict[ir.Expr, _Term] = {variable: _ONE}
    for node in ir.nodes([root]):
        if node in found or node.dtype not in FLOATS or not any(each in found for each in node.children):
            continue
        operands, slopes = list(node.children), list[_Term]()
        match node:
            case ir.Select(condition, a, b):
                found[node] = _Term(ir.Select(condition, *(found.get(each, _ZERO).node for each in (a, b))))
            case ir.Binary("min" | "max" as op, a, b):
                wins = ir.Binary("<", *((a, b) if op == "min" else (b, a)))
                found[node] = _Term(ir.Select(wins, *(found.get(each, _ZERO).node for each in (a, b))))
            case ir.Cast(value):
                found[node] = found[value]
            case ir.Binary(_, a, b) if power := logistic_power(node):
                share = _ONE / _Term(b)
                operands, slopes = [a, power], [share, _Term(a) * share * (share - 1) * math.log(2)]
            case ir.Binary(name) | ir.Call(name) if name in _SLOPES:
                slopes += _SLOPES[name](_Term(node), *map(_Term, operands))
        if terms := [
            slope * found[each] for each, slope in zip(operands, slopes, strict=False) if each in found
        ]:
            found[node] = reduce(_Term.__add__, terms)
    return found.get(root, _ZERO).node
