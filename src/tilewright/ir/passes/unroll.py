"""Applies the unrolling pragmas, and writes out the iterations of unrolled loops."""

from dataclasses import replace

from tilewright.ir.expr import const, constant
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    For,
    Pragma,
    Stmt,
    Store,
    find,
    iteration,
    parts,
    seq,
    transform,
    with_parts,
)

# Past this many stores a loop is left for the C compiler to unroll.
MOST_WRITTEN = 256


def mark_small_loops(stmt: Stmt, most_steps: int = 0) -> Stmt:
    """Marks as unrolled each loop under `auto_unroll_max_step` that runs at most that many stores."""
    if isinstance(stmt, Pragma) and stmt.key == "auto_unroll_max_step":
        return mark_small_loops(stmt.body, stmt.value)
    if most_steps and isinstance(stmt, For) and stmt.kind == "serial" and steps(stmt) <= most_steps:
        stmt = replace(stmt, kind="unrolled")
    return with_parts(stmt, lambda part: mark_small_loops(part, most_steps))


def write_out_where_asked(stmt: Stmt) -> Stmt:
    """Applies `unroll_explicit`."""
    if isinstance(stmt, Pragma):
        body = write_out_where_asked(stmt.body)
        return write_out(body) if stmt.value else body
    return with_parts(stmt, write_out_where_asked)


def steps(stmt: Stmt) -> float:
    """How many stores one thread runs."""
    inner = sum(map(steps, parts(stmt))) + isinstance(stmt, Store)
    if isinstance(stmt, For) and stmt.kind not in (*BLOCKS, *THREADS, "vectorized"):
        count = constant(stmt.extent)
        return float("inf") if count is None else count * inner
    return inner


def write_out(stmt: Stmt) -> Stmt:
    def rule(node: Stmt) -> Stmt:
        if isinstance(node, For) and node.kind == "unrolled":
            count = constant(node.extent)
            if count is not None and count * len(list(find(node, Store))) <= MOST_WRITTEN:
                return seq(*[iteration(node, const(turn)) for turn in range(count)])
        return node

    return transform(stmt, rule)
