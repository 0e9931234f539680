"""What each operation gives on numbers. The interpreter and the simplifier both go by this."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.core.errors import InputError
from tilewright.ir.dtypes import FLOATS, ITEM_BYTES, Number, converted
from tilewright.ir.expr import COMPARISONS, Binary, Call, Cast, Const, Expr, Fault, Load, Select, Var


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def _floating(function: Callable[..., Any]) -> Callable[..., float]:
    def quiet(*numbers: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*map(np.float64, numbers)))

    return quiet


OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _floating(np.divide),
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "div": _truncated,
    "rem": lambda a, b: a - _truncated(a, b) * b if b else 0,
    "min": lambda a, b: a if a < b or a != a else b,
    "max": lambda a, b: a if a > b or a != a else b,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << b if 0 <= b < 64 else 0,
    ">>": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh floor ceil trunc rint"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_SAME_NAME} fabs fmod hypot copysign".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh tan2".split()},  # noqa: SIM905
    "pow": np.power,
    "erf": math.erf,
    "round": lambda x: np.copysign(np.floor(abs(x)) + (abs(x) % 1 >= 0.5), x),
}


def apply(op: str, a: Number, b: Number, dtype: str) -> Number:
    """`dtype` is the operands'. Python's floats round a float32 or float16 operation just as those do."""
    result: Number = OPERATIONS[op](a, b)
    return result if op in COMPARISONS else converted(result, dtype)


def evaluate(
    expr: Expr, values: Mapping[Var, Number], read: Callable[[Load, tuple[int, ...]], Number] | None = None
) -> Any:
    match expr:
        case Var():
            return values[expr]
        case Const():
            return expr.value
        case Binary(op, a, b):
            left = evaluate(a, values, read)
            if op == ("or" if left else "and"):
                return left
            return apply(op, left, evaluate(b, values, read), a.dtype)
        case Load(_, indices) if read:
            return read(expr, tuple([evaluate(index, values, read) for index in indices]))
        case Select(condition, then, otherwise):
            return evaluate(then if evaluate(condition, values, read) else otherwise, values, read)
        case Cast(value, dtype):
            number = evaluate(value, values, read)
            return converted(number if dtype in (*FLOATS, "bool") or math.isfinite(number) else 0, dtype)
        case Call("popcount", (value,)):
            return (evaluate(value, values, read) % (1 << 8 * ITEM_BYTES[value.dtype])).bit_count()
        case Call(name, args):
            numbers = [evaluate(arg, values, read) for arg in args]
            return converted(_floating(FUNCTIONS[name])(*numbers), expr.dtype)
        case Fault(message, details):
            raise InputError(message.format(*[evaluate(detail, values, read) for detail in details]))
    raise AssertionError(f"cannot evaluate {expr}")
