"""Names the repeated parts of a large value, which could otherwise be exponentially long in writing."""

from collections import Counter
from collections.abc import Sequence

from tilewright.errors import ScheduleError
from tilewright.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Binary,
    Buffer,
    Expr,
    Load,
    Select,
    Var,
    eager_children,
    nodes,
    with_children,
)
from tilewright.ir.stmt import Allocate, If, Let, Stmt, Store, seq, store, transform

LARGE = 200
# Clang reads brackets 256 deep.
_DEEPEST = 40
_MOST_STEPS = 500_000


def share_values(stmt: Stmt) -> Stmt:
    def rule(node: Stmt) -> Stmt:
        if isinstance(node, Store) and any(map(_large, node.values)):
            steps, values = _Sharer(node.values).computed(node.values, {})
            return seq(*steps, Store(node.targets, values))
        return node

    return transform(stmt, rule)


def _large(value: Expr) -> bool:
    return value.size > LARGE or value.depth > _DEEPEST


class _Sharer:
    def __init__(self, values: Sequence[Expr]) -> None:
        self._uses = Counter([*values, *(child for node in nodes(values) for child in node.children)])
        self._names = self._steps = 0

    def computed(
        self, values: Sequence[Expr], outer: dict[Expr, Expr]
    ) -> tuple[list[Stmt], tuple[Expr, ...]]:
        """Statements after which short expressions give the values. `outer` has those known already."""
        certain = set(nodes(values, lambda node: () if node in outer else eager_children(node)))
        known, steps = dict(outer), list[Stmt]()
        # A read under a condition may be out of bounds without it, and so must stay there.
        conditional: dict[Expr, Expr] = {}
        for node in nodes(values, lambda node: () if node in outer else node.children):
            self._count_step()
            if node in outer:
                continue
            short = with_children(node, [known.get(child) or conditional[child] for child in node.children])
            waiting = any(child in conditional for child in node.children)
            if node not in certain and (waiting or isinstance(node, Load)):
                conditional[node] = short
            elif waiting and _large(short):
                known[node] = self._branched(node, known, steps)
            elif short.children and (self._uses[node] > 1 or short.depth > _DEEPEST):
                known[node] = name = Var(self._name(), node.dtype)
                steps.append(Let(name, short))
            else:
                known[node] = short
        return steps, tuple(known[value] for value in values)

    def _branched(self, node: Expr, known: dict[Expr, Expr], steps: list[Stmt]) -> Expr:
        """A select as an `if`, within which its reads are certain."""
        if isinstance(node, Binary):
            node = Select(node.a, node.b, FALSE) if node.op == "and" else Select(node.a, TRUE, node.b)
        condition, *sides = node.children
        result = Load(Buffer(self._name(), node.dtype, (ONE,), "local"), (ZERO,))
        branches = [self.computed([side], known) for side in sides]
        then, otherwise = (seq(*inner, store(result, value)) for inner, (value,) in branches)
        steps += [Allocate(result.buffer), If(known[condition], then, otherwise)]
        return result

    def _name(self) -> str:
        self._names += 1
        return f"t{self._names}"

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise ScheduleError(
                f"an expression has over {_MOST_STEPS:,} operations under its conditions; "
                "give part of it a stage of its own, with compute_root or compute_at"
            )
