"""Names each division by a size where its operands are first known.

Its function has branches, so a compiler would neither move it out of the loops within nor vectorize those.
This is the last pass: nothing is known of the new variables.
"""

from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Binary, Const, Expr, Var, nodes, rewriter
from tilewright.ir.stmt import For, Let, Stmt, expressions, find, rewrite, seq, with_parts


def hoist_divisions(stmt: Stmt) -> Stmt:
    """Those that depend on no loop within the statement go before it, and the rest into their loops."""
    inner = {loop.var for loop in find(stmt, For)}

    def is_division(node: Expr) -> bool:
        is_slow = isinstance(node, Binary) and node.op in ("//", "%") and not isinstance(node.b, Const)
        return is_slow and node.dtype == INDEX and not node.buffers and node.variables.isdisjoint(inner)

    if not any(map(is_division, nodes(expressions(stmt)))):
        return _within_loops(stmt) if inner else stmt
    names: dict[Expr, Var] = {}

    def named(node: Expr) -> Expr:
        return names.setdefault(node, Var("index")) if is_division(node) else node

    body = rewrite(stmt, rewriter(named, lambda node: node.children))
    return seq(*(Let(name, value) for value, name in names.items()), _within_loops(body))


def _within_loops(stmt: Stmt) -> Stmt:
    if isinstance(stmt, For):
        has_loops = any(find(stmt.body, For))
        return with_parts(stmt, hoist_divisions) if has_loops else stmt
    return with_parts(stmt, _within_loops)
