"""`topi.utils`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.compat.tvm.topi.arguments import integer
from tilewright.compat.tvm.topi.tag import is_injective
from tilewright.ir.simplify import Simplifier
from tilewright.te.tensor.broadcasting import known
from tilewright.te.tensor.expr import Expr, expr_of

__getattr__ = missing_names("tvm.topi.utils")

prod = math.prod


def get_const_int(expr: Any) -> int:
    return integer(expr, "the argument of get_const_int")


def get_const_float(expr: Any) -> float:
    return expr if isinstance(expr, float) else float(expr_of(expr))


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """An item that depends on a var stays as it is."""
    return tuple(each if (number := known(each)) is None else number for each in in_tuple)


def equal_const_int(expr: Any, value: int) -> bool:
    return known(expr) == value


def simplify(expr: Any) -> Any:
    return Expr(Simplifier()(expr.node), expr.dtype) if isinstance(expr, Expr) else expr


def traverse_inline(s: Any, final_op: Any, callback: Callable[[Any], Any]) -> None:
    """Inlines the injective stages that lead to `final_op`, and calls back with those and their producers."""
    seen = set()

    def visit(op: Any) -> None:
        seen.add(op)
        if is_injective(op.tag):
            if op not in s.outputs:
                s[op].compute_inline()
            for producer in (tensor.op for tensor in op.input_tensors):
                if producer not in seen and hasattr(producer, "axis"):
                    visit(producer)
        callback(op)

    visit(final_op)
