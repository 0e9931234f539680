"""Simplifies every expression, and removes dead branches and loops of one iteration."""

from tilewright.ir.expr import FALSE, ONE, TRUE, ZERO, Binary, negation
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    BLOCKS,
    NOTHING,
    THREADS,
    Elect,
    For,
    If,
    Pragma,
    Produce,
    Stmt,
    iteration,
    with_own_expressions,
    with_parts,
)

# Loops of these kinds define a launch, so they stay even with one iteration or none.
_KEPT = (*BLOCKS, *THREADS, "scan")


def tidy(stmt: Stmt, simplify: Simplifier) -> Stmt:
    stmt = with_own_expressions(stmt, simplify)
    match stmt:
        case If(condition, body, otherwise):
            if condition in (TRUE, FALSE):
                return tidy(body if condition is TRUE else otherwise, simplify)
            body = tidy(body, simplify.assuming(condition))
            if otherwise is not NOTHING:
                otherwise = tidy(otherwise, simplify.assuming(simplify(negation(condition))))
            if otherwise is NOTHING and isinstance(body, If) and body.otherwise is NOTHING:
                return If(Binary("and", condition, body.condition), body.body)
            return NOTHING if body is otherwise is NOTHING else If(condition, body, otherwise)
        case For(_, extent, kind) if kind not in _KEPT and extent is ONE:
            return tidy(iteration(stmt, ZERO), simplify)
        case For(_, extent, kind) if kind not in _KEPT and simplify.interval(extent)[1] <= 0:
            return NOTHING
    stmt = with_parts(stmt, lambda part: tidy(part, simplify))
    return NOTHING if isinstance(stmt, For | Produce | Elect | Pragma) and stmt.body is NOTHING else stmt
