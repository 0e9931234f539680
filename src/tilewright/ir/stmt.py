"""Statements.

Until `passes.threads` runs, a program means what it would if every loop ran in order on one thread, whatever
its kind. That is what lets the interpreter check a GPU schedule.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from tilewright.ir.expr import TRUE, Buffer, Expr, Load, Rewriter, Var, const, loop_var, substituting

BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
VIRTUAL = "vthread"


class Stmt:
    pass


@dataclass(frozen=True, eq=False)
class Seq(Stmt):
    items: tuple[Stmt, ...]


NOTHING = Seq(())


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Every value is computed before any target is written."""

    targets: tuple[Load, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """`var` runs from 0 to below `extent`.

    The kind is serial, scan, unrolled, parallel, vectorized, or the name of a thread axis. Back ends
    turn vectorized into vector, which is one machine vector, and simd, which is left to the C compiler.
    """

    var: Var
    extent: Expr
    kind: str
    body: Stmt
    label: object = None


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    body: Stmt
    otherwise: Stmt = NOTHING


@dataclass(frozen=True, eq=False)
class Allocate(Stmt):
    """Uninitialised memory for the statements that follow."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Produce(Stmt):
    """One stage's loops. If its buffers are shared, all threads of a block run it together.

    `ahead` says that it fills the half of a double buffer that the next iteration reads.
    """

    name: str
    buffers: tuple[Buffer, ...]
    body: Stmt
    double: bool = False
    ahead: bool = False

    @property
    def cooperative(self) -> bool:
        return self.buffers[0].scope == "shared"


@dataclass(frozen=True, eq=False)
class Elect(Stmt):
    """TVM's store predicate: of the threads that hold one value, the first that meets it does the store.

    The predicate's variables are named as thread axes are.
    """

    predicate: Expr
    body: Stmt


@dataclass(frozen=True, eq=False)
class Pragma(Stmt):
    key: str
    value: int
    body: Stmt


@dataclass(frozen=True)
class Reducer:
    """`results` combine the values `left` and `right`."""

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identities: tuple[Expr, ...]

    def combine(self, left: Iterable[Expr], right: Iterable[Expr]) -> tuple[Expr, ...]:
        values = dict(zip(self.left + self.right, [*left, *right], strict=True))
        return tuple(map(substituting(values), self.results))


@dataclass(frozen=True, eq=False)
class AllReduce(Stmt):
    """Leaves in every thread's `slots` their reduction over all the threads along `axes`."""

    reducer: Reducer
    slots: tuple[Load, ...]
    axes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Prefetch(Stmt):
    element: Load


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    of_cluster: bool = False
    """Whether it is for all blocks of a cluster."""


S = TypeVar("S", bound=Stmt)
Pass = Callable[[Stmt], Stmt]


def seq(*items: Stmt) -> Stmt:
    flat = tuple(part for item in items for part in items_of(item))
    return flat[0] if len(flat) == 1 else Seq(flat) if flat else NOTHING


def items_of(stmt: Stmt) -> tuple[Stmt, ...]:
    return stmt.items if isinstance(stmt, Seq) else (stmt,)


def store(target: Load, value: Expr) -> Store:
    return Store((target,), (value,))


def guarded(condition: Expr, body: Stmt) -> Stmt:
    return body if condition is TRUE else If(condition, body)


def loop(name: str, extent: Expr | int, kind: str, body: Callable[[Var], Stmt]) -> For:
    extent = extent if isinstance(extent, Expr) else const(extent)
    var = loop_var(name, extent)
    return For(var, extent, kind, body(var))


def parts(stmt: Stmt) -> tuple[Stmt, ...]:
    match stmt:
        case For() | Produce() | Elect() | Pragma():
            return (stmt.body,)
        case If():
            return stmt.body, stmt.otherwise
        case Seq():
            return stmt.items
    return ()


def own_expressions(stmt: Stmt) -> tuple[Expr, ...]:
    match stmt:
        case Store():
            return stmt.targets + stmt.values
        case For():
            return (stmt.extent,)
        case If():
            return (stmt.condition,)
        case Let():
            return (stmt.value,)
        case AllReduce():
            return stmt.slots
        case Prefetch():
            return (stmt.element,)
    return ()


def find(stmt: Stmt, kind: type[S]) -> Iterator[S]:
    """The statements of one class, outermost first."""
    stack = [stmt]
    while stack:
        if isinstance(node := stack.pop(), kind):
            yield node
        stack += reversed(parts(node))


def expressions(stmt: Stmt) -> list[Expr]:
    return [expr for node in find(stmt, Stmt) for expr in own_expressions(node)]


def with_parts(stmt: Stmt, change: Pass) -> Stmt:
    match stmt:
        case For():
            return For(stmt.var, stmt.extent, stmt.kind, change(stmt.body), stmt.label)
        case Produce() | Elect() | Pragma():
            body = change(stmt.body)
            return stmt if body is stmt.body else replace(stmt, body=body)
        case If():
            return If(stmt.condition, change(stmt.body), change(stmt.otherwise))
        case Seq():
            return seq(*[change(item) for item in stmt.items])
    return stmt


def with_own_expressions(stmt: Stmt, change: Rewriter) -> Stmt:
    def each(items: Iterable[Expr]) -> Any:
        return tuple([change(item) for item in items])

    match stmt:
        case Store():
            return Store(each(stmt.targets), each(stmt.values))
        case For():
            return For(stmt.var, change(stmt.extent), stmt.kind, stmt.body, stmt.label)
        case If():
            return If(change(stmt.condition), stmt.body, stmt.otherwise)
        case Let():
            return Let(stmt.var, change(stmt.value))
        case AllReduce():
            return replace(stmt, slots=each(stmt.slots))
        case Prefetch():
            return Prefetch(cast(Load, change(stmt.element)))
    return stmt


def transform(stmt: Stmt, rule: Pass) -> Stmt:
    """Applies `rule` to every statement, innermost first."""

    def visit(node: Stmt) -> Stmt:
        return rule(with_parts(node, visit))

    return visit(stmt)


def map_loops(stmt: Stmt, rule: Callable[[For], Stmt], kind: str | None = None) -> Stmt:
    """Applies `rule` to every loop, or to those of one kind, innermost first."""

    def visit(node: Stmt) -> Stmt:
        return rule(node) if isinstance(node, For) and kind in (None, node.kind) else node

    return transform(stmt, visit)


def with_buffers(stmt: Stmt, new: Mapping[Buffer, Buffer], change: Rewriter) -> Stmt:
    """Allocates and produces the `new` buffers in the place of the old. `change` moves the accesses."""

    def rule(node: Stmt) -> Stmt:
        if isinstance(node, Allocate):
            return Allocate(new.get(node.buffer, node.buffer))
        if isinstance(node, Produce):
            return replace(node, buffers=tuple(new.get(buffer, buffer) for buffer in node.buffers))
        return with_own_expressions(node, change)

    return transform(stmt, rule)


def rewrite(stmt: Stmt, change: Rewriter) -> Stmt:
    return transform(stmt, lambda node: with_own_expressions(node, change))


def iteration(of: For, value: Expr) -> Stmt:
    """A loop's body with `value` in the place of its variable."""
    return rewrite(of.body, substituting({of.var: value}))
