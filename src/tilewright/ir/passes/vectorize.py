"""Leaves each vectorized loop with a constant extent around one store, and free of guards where it can be.

Where a guard cuts a vector short, the full vectors keep a vector body, and the rest run in a scalar tail.
"""

from dataclasses import replace

from tilewright.ir.expr import (
    TRUE,
    ZERO,
    Binary,
    Expr,
    Select,
    affine,
    binary,
    ceil_div,
    conjunction,
    conjuncts,
    constant,
    eager_children,
    nodes,
    rewriter,
    substituting,
)
from tilewright.ir.linear import linear
from tilewright.ir.passes.guard import guard_stores
from tilewright.ir.passes.interleave import interleave
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    NOTHING,
    Allocate,
    For,
    If,
    Stmt,
    Store,
    find,
    guarded,
    iteration,
    loop,
    map_loops,
    rewrite,
)

_STRIP = 16
_WIDEST_WITH_BUFFERS = 64
MAX_SPLITS = 2


def vectorize(stmt: Stmt, simplify: Simplifier) -> Stmt:
    def spread(node: For) -> Stmt:
        lanes = constant(node.extent)
        if lanes is None or (lanes > _WIDEST_WITH_BUFFERS and any(find(node, Allocate))):
            return _strip_mined(node, simplify)
        return interleave(node, innermost=True)

    stmt = map_loops(stmt, spread, "vectorized")
    return map_loops(stmt, _partitioned, "vectorized")


def _strip_mined(whole: For, simplify: Simplifier) -> Stmt:
    def strip(outer: Expr) -> Stmt:
        def lane(inner: Expr) -> Stmt:
            at = affine(outer, _STRIP, inner)
            return rewrite(guard_stores(iteration(whole, at), binary("<", at, whole.extent)), simplify)

        return interleave(loop(f"{whole.var.name}.inner", _STRIP, "vectorized", lane), innermost=True)

    return loop(f"{whole.var.name}.outer", simplify(ceil_div(whole.extent, _STRIP)), "serial", strip)


def _partitioned(whole: For) -> Stmt:
    guard: Expr = TRUE
    body = whole.body
    if isinstance(body, If) and body.otherwise is NOTHING:
        guard, body = body.condition, body.body
    scalar = replace(whole, kind="serial")
    if not isinstance(body, Store):
        return scalar
    # A select between a read and padding cuts a vector short just as a guard does.
    selects = [n for n in nodes(body.values, eager_children) if isinstance(n, Select) and n.then.buffers]
    tests = [part for test in [guard, *(n.condition for n in selects)] for part in conjuncts(test)]
    edges = {test: last for test in tests if (last := _on_extreme_lane(test, whole))}
    passed = rewriter(lambda node: TRUE if node in edges else node, lambda node: whole.var in node.variables)
    rest = conjuncts(guard)
    varying = [test for test in rest if test not in edges and (whole.var in test.variables or test.buffers)]
    fixed = [test for test in rest if test not in edges and test not in varying]
    full = replace(whole, body=guarded(conjunction(varying), rewrite(body, passed)))
    vector = guarded(conjunction(fixed), full)
    return If(conjunction(edges.values()), vector, scalar) if edges else vector


def _on_extreme_lane(test: Expr, whole: For) -> Expr | None:
    """The test on the first or last lane, if passing there means passing on all; else None."""
    if not isinstance(test, Binary) or test.op not in ("<", "<=") or test.buffers or test.a.dtype != "index":
        return None
    stride = linear(test.a).plus(linear(test.b), -1).stride(whole.var)
    if not stride:
        return None
    return substituting({whole.var: binary("-", whole.extent, 1) if stride > 0 else ZERO})(test)


def branch_on_selects(stmt: Stmt) -> Stmt:
    """Turns a select that is the same for all lanes into a branch, so that its reads can be vectors."""
    return map_loops(stmt, lambda whole: _branched(whole, MAX_SPLITS), "vectorized")


def _branched(whole: For, splits: int) -> Stmt:
    if splits and isinstance(whole.body, Store):
        for node in nodes(whole.body.values, eager_children):
            if isinstance(node, Select) and whole.var in node.variables - node.condition.variables:
                branches = [_choosing(whole, node, side) for side in (node.then, node.otherwise)]
                return If(node.condition, *[_branched(branch, splits - 1) for branch in branches])
    return whole


def _choosing(whole: For, select: Select, side: Expr) -> For:
    choose = rewriter(lambda node: side if node is select else node, lambda node: node.size >= select.size)
    return replace(whole, body=rewrite(whole.body, choose))
