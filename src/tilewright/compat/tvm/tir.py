"""`tvm.tir`: the part of it that tensor expressions are written with."""

from typing import Any

from tilewright.compat.lacking import missing_names
from tilewright.te import *  # noqa: F403
from tilewright.te import all, any, const, if_then_else, max, min, power, size_var, var
from tilewright.te.expr import Expr, IterVar, condition_of, expr_of
from tilewright.te.reduction import Reduce

__all__ = ["IterVar", "Reduce"]
__getattr__ = missing_names("tvm.tir")

PrimExpr = Expr
Select, And, Or, Max, Min, pow = if_then_else, all, any, max, min, power
Var, SizeVar = var, size_var


def IntImm(dtype: str, value: Any) -> Expr:
    return const(value, dtype)


FloatImm = IntImm


def Cast(dtype: str, value: Any) -> Expr:
    return expr_of(value).astype(dtype)


def Not(a: Any) -> Expr:
    return ~Expr(condition_of(a, "the operand of Not"))


def likely(cond: Any) -> Expr:
    return expr_of(cond)
