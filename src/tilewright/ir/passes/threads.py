"""Turns the loops over thread axes into the program of one thread.

An axis is launched with the largest extent that is bound to it, and shorter loops are guarded. Where several
threads hold a value that goes to memory they share, one of them stores it.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.core.errors import ScheduleError
from tilewright.ir.arithmetic import evaluate
from tilewright.ir.expr import Expr, Var, binary, conjunction, constant, loop_var, substituting
from tilewright.ir.passes.guard import guard_own
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    Elect,
    For,
    Produce,
    Stmt,
    Store,
    find,
    guarded,
    with_own_expressions,
    with_parts,
)
from tilewright.ir.text import expr_text

Axes = Mapping[str, Var]
"""A launch's thread axes by name. Each one's limit is its extent."""


def extent_of(axis: Var) -> Expr:
    assert axis.limit
    return axis.limit


def launch_axes(kernel: Stmt, simplify: Simplifier) -> Axes:
    extents: dict[str, Expr] = {}
    for loop in find(kernel, For):
        if loop.kind in BLOCKS + THREADS:
            # A reduction over no threads still has its identity to store.
            known = extents.get(loop.kind, int(loop.kind in THREADS))
            extents[loop.kind] = simplify(binary("max", known, loop.extent))
    return {name: loop_var(name, extents[name]) for name in BLOCKS + THREADS if name in extents}


@dataclass(frozen=True)
class _Scope:
    stage: str
    values: Mapping[Var, Expr]
    within: Mapping[str, Expr]
    """For each thread axis bound by an enclosing loop, the condition that this thread has an iteration."""
    writer: Mapping[str, int]


def bind_threads(kernel: Stmt, axes: Axes, stage: str) -> Stmt:
    def visit(stmt: Stmt, at: _Scope) -> Stmt:
        match stmt:
            case For(var, extent, kind, body) if kind in axes:
                within = {**at.within, kind: binary("<", axes[kind], extent)}
                return visit(body, _Scope(at.stage, {**at.values, var: axes[kind]}, within, at.writer))
            case Elect(predicate, body):
                return visit(body, _Scope(at.stage, at.values, at.within, _elected(predicate, axes, at)))
            case Produce(name):
                within = {k: v for k, v in at.within.items() if k in BLOCKS or not stmt.cooperative}
                at = _Scope(name, at.values, within, {})
        stmt = with_parts(with_own_expressions(stmt, substituting(at.values)), lambda part: visit(part, at))
        if isinstance(stmt, Store) and any(at.buffer.scope in ("global", "shared") for at in stmt.targets):
            idle = [name for name in THREADS if name in axes and name not in at.within]
            chosen = [binary("==", axes[name], at.writer.get(name, 0)) for name in idle]
            return guarded(conjunction([*at.within.values(), *chosen]), stmt)
        return guard_own(stmt, conjunction(at.within.values()))

    return visit(kernel, _Scope(stage, {}, {}, {}))


def _elected(predicate: Expr, axes: Axes, at: _Scope) -> dict[str, int]:
    start = f"cannot store {at.stage} only where {expr_text(predicate)}"
    named = sorted(predicate.variables, key=lambda var: var.name)
    counts = []
    for var in named:
        # The first thread of an axis of unknown extent is the only one sure to exist.
        counts.append((constant(extent_of(axes[var.name])) or 1) if var.name in axes else 1)
        if var.name in at.within and constant(extent_of(axes[var.name])) != 1:
            raise ScheduleError(
                f"{start}: the threads along {var.name} compute different elements, so some would be lost; "
                "test only a thread axis that the stage reduces over"
            )
    for thread in itertools.product(*map(range, counts)):
        if evaluate(predicate, dict(zip(named, thread, strict=True))):
            return {var.name: index for var, index in zip(named, thread, strict=True)}
    raise ScheduleError(f"{start}: no thread meets that; use a predicate such as threadIdx.x == 0")
