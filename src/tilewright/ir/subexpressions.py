"""Common subexpression elimination for large values, whose text could otherwise be exponentially long."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tilewright.core.errors import ScheduleError
from tilewright.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Binary,
    Buffer,
    Expr,
    Fault,
    Load,
    Select,
    Var,
    eager_children,
    nodes,
    with_children,
)
from tilewright.ir.stmt import Allocate, If, Let, Stmt, Store, seq, store, transform, with_own_expressions

LARGE = 200
# Clang allows brackets to nest only 256 deep.
_DEEPEST = 40
MAX_STEPS = 500_000


def share_values(stmt: Stmt) -> Stmt:
    return transform(stmt, lambda node: seq(*shared(node)))


def shared(stmt: Stmt) -> list[Stmt]:
    """Statements that compute parts of a store's values or of a condition, then the shortened statement."""
    values = stmt.values if isinstance(stmt, Store) else (stmt.condition,) if isinstance(stmt, If) else ()
    if not any(map(_large, values)):
        return [stmt]
    steps, short = _Sharer(values).computed(values, {})
    if isinstance(stmt, Store):
        return [*steps, Store(stmt.targets, short)]
    return [*steps, with_own_expressions(stmt, lambda _: short[0])]


def _large(value: Expr) -> bool:
    return value.size > LARGE or value.depth > _DEEPEST


def _certain(values: Sequence[Expr], known: dict[Expr, Expr]) -> set[Expr]:
    """What is evaluated whichever way the conditions go."""

    def eager(roots: Iterable[Expr]) -> set[Expr]:
        return set(nodes(roots, lambda node: () if node in known or node in found else eager_children(node)))

    found: set[Expr] = set()
    new = eager(values)
    while new:
        found |= new
        selects = [node for node in new if isinstance(node, Select) and node not in known]
        new = {node for each in selects for node in eager([each.then]) & eager([each.otherwise])} - found
    return found


class _Sharer:
    def __init__(self, values: Sequence[Expr]) -> None:
        self._uses = Counter([*values, *(child for node in nodes(values) for child in node.children)])
        self._names = self._steps = 0

    def computed(
        self, values: Sequence[Expr], outer: dict[Expr, Expr], into: Load | None = None
    ) -> tuple[list[Stmt], tuple[Expr, ...]]:
        """Statements, and short expressions that then give the values. `outer` has the names in scope."""
        certain = _certain(values, outer)
        known, steps = dict(outer), list[Stmt]()
        # A read under a condition may be out of bounds without it, and so must stay there.
        conditional: dict[Expr, Expr] = {}
        for node in nodes(values, lambda node: () if node in outer else node.children):
            self._count_step()
            if node in outer:
                continue
            short = with_children(node, [known.get(child) or conditional[child] for child in node.children])
            waiting = any(child in conditional for child in node.children)
            if node not in certain and (waiting or isinstance(node, Load | Fault)):
                conditional[node] = short
            elif waiting and _large(short):
                known[node] = self._branched(node, known, steps, into if node in values else None)
            elif short.children and (self._uses[node] > 1 or short.depth > _DEEPEST):
                known[node] = name = Var(self._name(), node.dtype)
                steps.append(Let(name, short))
            else:
                known[node] = short
        return steps, tuple(known[value] for value in values)

    def _branched(self, node: Expr, known: dict[Expr, Expr], steps: list[Stmt], into: Load | None) -> Expr:
        """Turns a select into an `if`, inside which its reads are unconditional and can be named."""
        if isinstance(node, Binary):
            node = Select(node.a, node.b, FALSE) if node.op == "and" else Select(node.a, TRUE, node.b)
        condition, *sides = node.children
        result = into or Load(Buffer(self._name(), node.dtype, (ONE,), "local"), (ZERO,))
        branches = []
        for side in sides:
            inner, (value,) = self.computed([side], known, result)
            branches.append(seq(*inner) if value is result else seq(*inner, store(result, value)))
        if into is None:
            steps.append(Allocate(result.buffer))
        steps.append(If(known[condition], *branches))
        return result

    def _name(self) -> str:
        self._names += 1
        return f"t{self._names}"

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise ScheduleError(
                f"an expression has over {MAX_STEPS:,} operations under its conditions; "
                "give part of it a stage of its own, with compute_root or compute_at"
            )
