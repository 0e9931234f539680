"""Applies the unrolling pragmas, and writes out the iterations of unrolled loops."""

from dataclasses import replace

from tilewright.ir.expr import Expr, Var, const, constant, substituting
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    For,
    Pragma,
    Stmt,
    Store,
    parts,
    seq,
    with_own_expressions,
    with_parts,
)

# Past this many stores a loop is left for the C compiler to unroll.
MAX_WRITTEN = 256


def mark_small_loops(stmt: Stmt, max_steps: int = 0) -> Stmt:
    """Marks as unrolled each loop under `auto_unroll_max_step` that runs at most that many stores."""
    if isinstance(stmt, Pragma) and stmt.key == "auto_unroll_max_step":
        return mark_small_loops(stmt.body, stmt.value)
    if max_steps and isinstance(stmt, For) and stmt.kind == "serial" and steps(stmt) <= max_steps:
        stmt = replace(stmt, kind="unrolled")
    return with_parts(stmt, lambda part: mark_small_loops(part, max_steps))


def write_out_where_asked(stmt: Stmt) -> Stmt:
    """Applies `unroll_explicit`, and drops every pragma."""
    if isinstance(stmt, Pragma):
        body = write_out_where_asked(stmt.body)
        return write_out(body) if stmt.key == "unroll_explicit" and stmt.value else body
    return with_parts(stmt, write_out_where_asked)


def steps(stmt: Stmt) -> float:
    """How many stores one thread runs."""
    inner = 1 if isinstance(stmt, Store) else sum(map(steps, parts(stmt)))
    if isinstance(stmt, For) and stmt.kind not in (*BLOCKS, *THREADS, "vectorized"):
        count = constant(stmt.extent)
        return float("inf") if count is None else count * inner
    return inner


def write_out(stmt: Stmt) -> Stmt:
    def visit(node: Stmt, values: dict[Var, Expr]) -> Stmt:
        if isinstance(node, For) and (count := _copies(node)):
            return seq(
                *[visit(node.body, {**values, node.var: const(step_index)}) for step_index in range(count)]
            )
        node = with_own_expressions(node, substituting(values)) if values else node
        return with_parts(node, lambda part: visit(part, values))

    return visit(stmt, {})


def _copies(loop: For) -> int | None:
    """How many times its body is written out, if it is."""
    count = constant(loop.extent) if loop.kind == "unrolled" else None
    return count if count and count * _written(loop.body) <= MAX_WRITTEN else None


def _written(stmt: Stmt) -> int:
    """How many stores it has once it is written out."""
    if isinstance(stmt, Store):
        return 1
    stores = sum(map(_written, parts(stmt)))
    count = constant(stmt.extent) if isinstance(stmt, For) and stmt.kind == "unrolled" else None
    return count * stores if count and count * stores <= MAX_WRITTEN else stores
