"""Names the repeated parts of a large value, which could otherwise be exponentially long in writing."""

from collections import Counter

from tilewright.errors import ScheduleError
from tilewright.ir.expr import Expr, Load, Var, eager_children, nodes, with_children
from tilewright.ir.stmt import Let, Stmt, Store, own_expressions, seq, transform

LARGE = 200
# Clang reads brackets 256 deep.
_DEEPEST = 40
_LONGEST = 200_000


def share_values(stmt: Stmt) -> Stmt:
    return transform(stmt, _shared)


def _shared(stmt: Stmt) -> Stmt:
    result = stmt
    if isinstance(stmt, Store) and any(value.size > LARGE or value.depth > _DEEPEST for value in stmt.values):
        result = _with_names(stmt)
    if any(
        expr.size > _LONGEST for item in getattr(result, "items", [result]) for expr in own_expressions(item)
    ):
        raise ScheduleError(
            f"an expression has over {_LONGEST:,} operations under its conditions; "
            "give part of it a stage of its own, with compute_root or compute_at"
        )
    return result


def _with_names(stmt: Store) -> Stmt:
    order = list(nodes(stmt.values))
    uses = Counter([*stmt.values, *(child for node in order for child in node.children)])
    certain = set(nodes(stmt.values, eager_children))
    # A read under a condition may be out of bounds without it, and so must stay there.
    conditional: set[Expr] = set()
    named: dict[Expr, Expr] = {}
    lets: list[Stmt] = []
    for node in order:
        if node not in certain and (isinstance(node, Load) or not conditional.isdisjoint(node.children)):
            conditional.add(node)
        short = named[node] = with_children(node, [named[child] for child in node.children])
        if node not in conditional and short.children and (uses[node] > 1 or short.depth > _DEEPEST):
            named[node] = name = Var(f"t{len(lets)}", node.dtype)
            lets.append(Let(name, short))
    return seq(*lets, Store(stmt.targets, tuple(named[value] for value in stmt.values)))
