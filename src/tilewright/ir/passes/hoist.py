"""Loop unswitching: moves a test out of the loops that it does not depend on.

Only a test that is a loop's whole body moves, so none comes to enclose a barrier or another stage.
"""

from dataclasses import replace

from tilewright.ir.expr import Expr, conjunction, conjuncts
from tilewright.ir.stmt import BLOCKS, NOTHING, THREADS, For, If, Stmt, guarded, map_loops


def hoist_guards(stmt: Stmt) -> Stmt:
    return map_loops(stmt, _hoisted)


def _hoisted(loop: For) -> Stmt:
    if loop.kind in (*BLOCKS, *THREADS, "scan") or not isinstance(loop.body, If):
        return loop
    test, var = loop.body, loop.var

    def movable(condition: Expr) -> bool:
        # A read may be safe only inside the loop, or after the conditions before it.
        return var not in condition.variables and not condition.buffers

    def around(body: Stmt) -> Stmt:
        return _hoisted(replace(loop, body=body))

    if test.otherwise is not NOTHING:
        if not movable(test.condition):
            return loop
        return If(test.condition, around(test.body), around(test.otherwise))
    outer = [part for part in conjuncts(test.condition) if movable(part)]
    inner = conjunction(part for part in conjuncts(test.condition) if not movable(part))
    return If(conjunction(outer), around(guarded(inner, test.body))) if outer else loop
