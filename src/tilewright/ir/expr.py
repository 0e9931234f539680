"""Expressions. They are hash-consed: equal ones are one object, so `is` compares them and dicts memoize them.

Both operands of an operation have one type. `//` and `%` floor, `div` and `rem` truncate, and all four give 0
for a divisor of 0. `min` and `max` propagate NaN. `and`, `or` and `Select` short-circuit.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tilewright.ir.dtypes import BOOL, INDEX, Number, converted

T = TypeVar("T")
COMPARISONS = ("<", "<=", "==", "!=")

_serials = itertools.count()
_nodes: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Expr:
    dtype: str
    children: tuple["Expr", ...] = ()
    variables: frozenset["Var"] = frozenset()
    buffers: frozenset["Buffer"] = frozenset()
    size = 1
    """The number of nodes, with shared subexpressions counted each time."""
    depth = 1

    def _adopt(self, *children: "Expr", **facts: Any) -> None:
        variables, buffers, size, depth = self.variables, facts.pop("buffers", self.buffers), 1, 0
        for child in children:
            variables = variables | child.variables if variables else child.variables
            buffers = buffers | child.buffers if buffers else child.buffers
            size, depth = size + child.size, max(depth, child.depth)
        vars(self).update(
            facts, children=children, variables=variables, buffers=buffers, size=size, depth=depth + 1
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Unpickled through its constructor, it is again the one object of its value."""
        if isinstance(type(self), _Interned):
            return type(self), tuple(getattr(self, name) for name in vars(type(self))["__match_args__"])
        return super().__reduce_ex__(protocol)

    @property
    def fixed(self) -> bool:
        """Whether it is known once a call's sizes are."""
        return not self.buffers and all(not var.loop and var.dtype == INDEX for var in self.variables)


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        # Keyed by id: a key that held the fields would keep alive a tensor that refers to its own body.
        key = (fields[0], id(fields[1]), id(fields[2])) if cls is Binary else (cls, *map(_identity, fields))
        node = _nodes.get(key)
        return node or _nodes.setdefault(key, super().__call__(*fields))


def _identity(part: Any) -> Any:
    kind = type(part)
    if kind is str or kind is int or kind is bool:
        return part
    return tuple(map(id, part)) if kind is tuple else part.hex() if kind is float else id(part)


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A loop variable, or a size or scalar of the call. It is always below `limit`, a fixed expression."""

    name: str
    dtype: str = INDEX
    loop: bool = False
    limit: Expr | None = None
    serial: int = field(default_factory=_serials.__next__, repr=False)

    def __post_init__(self) -> None:
        vars(self)["variables"] = frozenset([self])


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: str
    shape: tuple[Expr, ...]
    scope: str = "global"
    alignments: tuple[tuple[int, int, int], ...] = ()
    """(dimension from the end, factor, offset): that dimension's stride is `offset` modulo `factor`."""


@dataclass(frozen=True, eq=False)
class Const(Expr, metaclass=_Interned):
    value: Number
    dtype: str


@dataclass(frozen=True, eq=False)
class Binary(Expr, metaclass=_Interned):
    op: str
    a: Expr
    b: Expr

    def __post_init__(self) -> None:
        assert self.a.dtype == self.b.dtype, (self.op, self.a.dtype, self.b.dtype)
        self._adopt(self.a, self.b, dtype=BOOL if self.op in COMPARISONS else self.a.dtype)


@dataclass(frozen=True, eq=False)
class Call(Expr, metaclass=_Interned):
    """A function of C's math library or of the back end. It has its first argument's type."""

    name: str
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._adopt(*self.args, dtype=self.args[0].dtype)


@dataclass(frozen=True, eq=False)
class Cast(Expr, metaclass=_Interned):
    value: Expr
    dtype: str

    def __post_init__(self) -> None:
        self._adopt(self.value)


@dataclass(frozen=True, eq=False)
class Select(Expr, metaclass=_Interned):
    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        self._adopt(self.condition, self.then, self.otherwise, dtype=self.then.dtype)


@dataclass(frozen=True, eq=False)
class Load(Expr, metaclass=_Interned):
    buffer: Buffer
    indices: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._adopt(*self.indices, dtype=self.buffer.dtype, buffers=frozenset([self.buffer]))


STATUS = Buffer("status", "int64", ())
"""Where a kernel records a `Fault`. Word 0 is its number n, from 1; words 2n - 1 and 2n are its details."""


@dataclass(frozen=True, eq=False)
class Fault(Expr, metaclass=_Interned):
    """What stands in for a read that has failed its bounds check. Evaluating it makes the call fail.

    `message` is a template for `str.format`, which takes the two `details`, such as an index and an extent.
    A kernel records the fault in `STATUS`, and goes on with NaN, or with 0 if `dtype` has no NaN.
    """

    message: str
    details: tuple[Expr, Expr]
    dtype: str

    def __post_init__(self) -> None:
        self._adopt(*self.details, buffers=frozenset([STATUS]))


def const(value: Number, dtype: str = INDEX) -> Const:
    return Const(converted(value, dtype), dtype)


TRUE, FALSE, ZERO, ONE = const(True, BOOL), const(False, BOOL), const(0), const(1)


def binary(op: str, a: Expr | int, b: Expr | int) -> Binary:
    """For index arithmetic, where either side may be a plain number."""
    return Binary(op, a if isinstance(a, Expr) else const(a), b if isinstance(b, Expr) else const(b))


def affine(outer: Expr, stride: Expr | int, inner: Expr | int) -> Expr:
    return binary("+", binary("*", outer, stride), inner)


def ceil_div(a: Expr, b: Expr | int) -> Expr:
    return binary("//", binary("+", a, binary("-", b, 1)), b)


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(partial(Binary, "*"), [ONE, *factors])


def strides(buffer: Buffer) -> list[Expr]:
    rules = {dimension: rule for dimension, *rule in buffer.alignments}
    stride: Expr = ONE
    found = []
    for dimension, extent in enumerate(reversed(buffer.shape)):
        if dimension in rules:
            factor, offset = rules[dimension]
            stride = binary("+", stride, binary("%", binary("-", offset, stride), factor))
        found.append(stride)
        stride = binary("*", stride, extent)
    return found[::-1]


def negation(condition: Expr) -> Expr:
    return Binary("==", condition, FALSE)


def conjunction(conditions: Iterable[Expr]) -> Expr:
    needed = [part for part in dict.fromkeys(conditions) if part is not TRUE]
    return reduce(partial(Binary, "and"), needed) if needed else TRUE


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Binary) and condition.op == "and":
        return list(dict.fromkeys(conjuncts(condition.a) + conjuncts(condition.b)))
    return [] if condition is TRUE else [condition]


def constant(expr: Expr) -> int | None:
    return int(expr.value) if isinstance(expr, Const) else None


def loop_var(name: str, extent: Expr) -> Var:
    return Var(name, loop=True, limit=extent if extent.fixed else None)


def with_children(expr: Expr, children: Sequence[Expr]) -> Expr:
    match expr:
        case Binary():
            return Binary(expr.op, *children)
        case Load():
            return Load(expr.buffer, tuple(children))
        case Call():
            return Call(expr.name, tuple(children))
        case Cast():
            return Cast(children[0], expr.dtype)
        case Select():
            return Select(*children)
        case Fault():
            return Fault(expr.message, (children[0], children[1]), expr.dtype)
    return expr


def eager_children(expr: Expr) -> tuple[Expr, ...]:
    """The children that are evaluated whenever `expr` is."""
    lazy = isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("and", "or"))
    return expr.children[:1] if lazy else expr.children


def nodes(roots: Iterable[Expr], below: Callable[[Expr], Sequence[Expr]] | None = None) -> Iterator[Expr]:
    """Each distinct node once, after its children, or after those of them that `below` gives."""
    return post_order(roots, below or attrgetter("children"))


def post_order(roots: Iterable[T], below: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """A depth-first traversal of any acyclic graph, without recursion."""
    seen: set[T] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(child, False) for child in reversed(below(node))]


def loads(roots: Iterable[Expr]) -> list[Load]:
    found = nodes(roots, lambda node: node.children if node.buffers else ())
    return [node for node in found if isinstance(node, Load)]


Rewriter = Callable[[Expr], Expr]


def rewriter(rule: Rewriter, concerns: Callable[[Expr], object]) -> Rewriter:
    """Applies `rule` bottom-up, once for each node, skipping subtrees for which `concerns` is false."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if not concerns(node):
            return node
        if node not in done:
            children = tuple([visit(child) for child in node.children])
            done[node] = rule(node if children == node.children else with_children(node, children))
        return done[node]

    return visit


def substituting(values: Mapping[Var, Expr]) -> Rewriter:
    return rewriter(
        lambda node: values.get(node, node) if isinstance(node, Var) else node,
        lambda node: not node.variables.isdisjoint(values),
    )


def redirecting(buffers: Iterable[Buffer], rule: Callable[[Load], Expr]) -> Rewriter:
    """Replaces each access to one of the buffers."""
    chosen = frozenset(buffers)
    return rewriter(
        lambda node: rule(node) if isinstance(node, Load) and node.buffer in chosen else node,
        lambda node: not node.buffers.isdisjoint(chosen),
    )
