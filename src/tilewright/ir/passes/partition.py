"""Applies the pragma `partition`: full tiles run a copy of the loops, with no index tested or clamped."""

from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Expr,
    Select,
    binary,
    conjunction,
    conjuncts,
    nodes,
    rewriter,
)
from tilewright.ir.passes.tidy import tidy
from tilewright.ir.regions import greatest
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import (
    AllReduce,
    For,
    If,
    Pragma,
    Produce,
    Stmt,
    expressions,
    find,
    rewrite,
    transform,
)


def partition_loops(stmt: Stmt, simplify: Simplifier) -> Stmt:
    def rule(node: Stmt) -> Stmt:
        if not isinstance(node, Pragma) or node.key != "partition":
            return node
        # Threads that work together must take the same branch.
        cooperates = any(find(node, AllReduce)) or any(
            buffer.scope in ("shared", "thread") for made in find(node, Produce) for buffer in made.buffers
        )
        return _partitioned(node.body, simplify) if node.value and not cooperates else node.body

    return transform(stmt, rule)


def _partitioned(nest: Stmt, simplify: Simplifier) -> Stmt:
    inner = {loop.var for loop in find(nest, For)}
    conditions = [test.condition for test in find(nest, If)]
    conditions += [node.condition for node in nodes(expressions(nest)) if isinstance(node, Select)]
    always: list[Expr] = []
    known: dict[Expr, Expr] = {}

    def assume(op: str, a: Expr, b: Expr, node: Expr, value: Expr) -> None:
        """If every iteration can have `a op b`, then in a full tile the node is that value."""
        worst = greatest(simplify(binary("-", a, b)), inner, simplify)
        if worst and (holds := simplify(binary(op, worst, 0))) is not FALSE:
            always.append(holds)
            known[node] = value

    for test in (part for condition in conditions for part in conjuncts(condition)):
        if isinstance(test, Binary) and test.op in ("<", "<=") and test.a.dtype == INDEX:
            assume(test.op, test.a, test.b, test, TRUE)
    for node in nodes(expressions(nest)):
        if isinstance(node, Binary) and (node.op, node.dtype) == ("min", INDEX) and node.b.fixed:
            assume("<=", node.a, node.b, node, node.a)
    if not always:
        return nest
    full = rewrite(nest, rewriter(lambda node: known.get(node, node), lambda node: node.children))
    return tidy(If(conjunction(always), full, nest), simplify)
