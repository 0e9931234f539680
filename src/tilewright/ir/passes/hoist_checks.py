"""Makes an innermost loop's bounds checks once, before the loop, so that it can run at full speed.

    for j in range(n):                          if 0 < n and J[i] is in bounds:
        B[i, j] = checked(A[J[i], j])               for j in range(n): B[i, j] = A[J[i], j]
                                                else:
                                                    the loop as it was, which finds the fault

This works for a check that is loop-invariant, and for one whose index changes by 1 each iteration.
"""

from dataclasses import replace

from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import (
    STATUS,
    ZERO,
    Binary,
    Cast,
    Expr,
    Fault,
    Select,
    Var,
    binary,
    conjunction,
    conjuncts,
    eager_children,
    nodes,
    substituting,
    with_children,
)
from tilewright.ir.stmt import For, If, Stmt, Store, map_loops


def hoist_checks(stmt: Stmt) -> Stmt:
    return map_loops(stmt, _hoisted)


def _hoisted(loop: For) -> Stmt:
    if loop.kind == "parallel" or not isinstance(loop.body, Store):
        return loop
    values = loop.body.values
    if all(STATUS not in value.buffers for value in values):
        return loop
    always_evaluated = set(nodes(values, eager_children))
    written = {target.buffer for target in loop.body.targets}
    ends = [substituting({loop.var: end}) for end in (ZERO, binary("-", loop.extent, 1))]
    tests: list[Expr] = []
    unchecked: dict[Expr, Expr] = {}
    for node in nodes(values):
        new = with_children(node, [unchecked[child] for child in node.children])
        if node in always_evaluated and isinstance(new, Select) and _is_fault(new.otherwise):
            parts = conjuncts(new.condition)
            if written.isdisjoint(new.condition.buffers) and all(_ends_decide(p, loop.var) for p in parts):
                tests += [at_end(part) for part in parts for at_end in ends]
                new = new.then
        unchecked[node] = new
    if not tests:
        return loop
    fast = replace(loop, body=replace(loop.body, values=tuple(unchecked[value] for value in values)))
    return If(conjunction([binary("<", 0, loop.extent), *tests]), fast, replace(loop, kind="serial"))


def _is_fault(expr: Expr) -> bool:
    if isinstance(expr, Select):
        return _is_fault(expr.otherwise) and _is_fault(expr.then)
    return isinstance(expr, Fault)


def _ends_decide(test: Expr, var: Var) -> bool:
    """Whether a test that holds in the first and the last iteration holds in all."""
    if var not in test.variables:
        return True
    return isinstance(test, Binary) and test.op == "<" and var not in test.b.variables and _steps(test.a, var)


def _steps(index: Expr, var: Var) -> bool:
    """Whether it is `var`, or its negation, plus something that does not change."""
    match index:
        case Cast(value, "uint64") if value.dtype == INDEX:
            return _steps(value, var)
        case Binary("+" | "-"):
            moving = [side for side in index.children if var in side.variables]
            return len(moving) == 1 and _steps(moving[0], var)
    return index is var
