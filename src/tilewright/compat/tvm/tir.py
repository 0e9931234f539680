"""`tvm.tir`: the part of it that tensor expressions are written with."""

import math
import sys
from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOATS
from tilewright.te import *  # noqa: F403
from tilewright.te import all, any, const, if_then_else, max, min, power, var
from tilewright.te.tensor.expr import Expr, IterVar, condition_of, expr_of
from tilewright.te.tensor.reduction import Reduce

__all__ = ["IterVar", "Reduce"]
__getattr__ = missing_names("tvm.tir")

PrimExpr = Expr
Select, And, Or, Max, Min, pow = if_then_else, all, any, max, min, power
expr = sys.modules[__name__]


class _Kind(type):
    """A class to make an expression with, and to test one against."""

    make: Any
    test: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, Expr) and cls.test(thing)


def _immediate(dtype: str, value: Any) -> Expr:
    return const(value, dtype)


class Var(metaclass=_Kind):
    make, test = var, lambda e: isinstance(e.node, ir.Var) and not isinstance(e, IterVar)


class IntImm(metaclass=_Kind):
    make, test = _immediate, lambda e: isinstance(e.node, ir.Const) and e.dtype not in FLOATS


class FloatImm(metaclass=_Kind):
    make, test = _immediate, lambda e: isinstance(e.node, ir.Const) and e.dtype in FLOATS


SizeVar = Var


def infinity(dtype: str) -> Expr:
    return const(math.inf, dtype)


def Cast(dtype: str, value: Any) -> Expr:
    return expr_of(value).astype(dtype)


def Not(a: Any) -> Expr:
    return ~Expr(condition_of(a, "the operand of Not"))


def likely(cond: Any) -> Expr:
    return expr_of(cond)
