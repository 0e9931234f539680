"""Predication: guards each memory access with a condition, instead of branching around whole loops.

Barriers and other stages among the statements are then still reached by every thread and lane.
"""

from dataclasses import replace

from tilewright.ir.expr import TRUE, ZERO, Binary, Expr, Select
from tilewright.ir.stmt import NOTHING, For, If, Prefetch, Stmt, Store, with_parts


def guard_stores(stmt: Stmt, condition: Expr) -> Stmt:
    if isinstance(stmt, If) and isinstance(stmt.body, Store) and stmt.otherwise is NOTHING:
        return If(Binary("and", condition, stmt.condition), stmt.body)
    return guard_own(with_parts(stmt, lambda part: guard_stores(part, condition)), condition)


def guard_own(stmt: Stmt, condition: Expr) -> Stmt:
    """Guards the memory that this statement touches itself, and not what its parts do."""
    match stmt:
        case _ if condition is TRUE:
            return stmt
        case Store() | Prefetch():
            return If(condition, stmt)
        case If(own) if own.buffers:
            return replace(stmt, condition=Binary("and", condition, own))
        case For(_, extent) if extent.buffers:
            return replace(stmt, extent=Select(condition, extent, ZERO))
    return stmt
