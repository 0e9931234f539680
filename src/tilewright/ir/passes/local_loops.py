"""Unrolls short loops over a local buffer, since a GPU needs constant indices to keep it in registers."""

from dataclasses import replace

from tilewright.ir.expr import loads
from tilewright.ir.passes.unroll import steps
from tilewright.ir.stmt import For, Stmt, expressions, map_loops

MAX_STEPS = 256


def unroll_over_locals(stmt: Stmt) -> Stmt:
    def rule(loop: For) -> Stmt:
        if steps(loop) <= MAX_STEPS:
            accesses = loads(expressions(loop.body))
            if any(at.buffer.scope == "local" and loop.var in at.variables for at in accesses):
                return replace(loop, kind="unrolled")
        return loop

    return map_loops(stmt, rule, "serial")
