"""Puts a barrier between the writes of a shared buffer and the reads before and after them.

Each element has one writer, so writes never conflict with each other, nor with a reduction's reads of its
own sum.
"""

from dataclasses import dataclass, replace

from tilewright.ir.expr import Buffer, constant
from tilewright.ir.stmt import (
    NOTHING,
    Barrier,
    For,
    If,
    Pragma,
    Produce,
    Seq,
    Stmt,
    Store,
    find,
    items_of,
    own_expressions,
    seq,
)

_Accesses = frozenset[tuple[str, Buffer]]
"""Each is a read, a write, or a write ahead: one to the half that this iteration does not read."""
_NONE: _Accesses = frozenset()


@dataclass(frozen=True)
class _Synced:
    """A statement with its barriers inserted, and its accesses that no barrier separates from others."""

    stmt: Stmt
    head: _Accesses
    """The accesses that may happen before its first barrier."""
    tail: _Accesses
    """The accesses that may happen after its last barrier."""
    has_barrier: bool = False
    """Whether every path through it has one."""


def insert_barriers(kernel: Stmt, close_loops: bool) -> Stmt:
    """With `close_loops`, a loop body or branch that has a barrier also ends with one.

    PoCL 3 miscompiles a branch on the thread's index between such a body's last barrier and its end.
    """

    def visit(stmt: Stmt, ahead: tuple[Buffer, ...]) -> _Synced:
        own = _own(stmt, ahead)
        match stmt:
            case Seq(items):
                total = _Synced(NOTHING, _NONE, _NONE)
                steps: list[Stmt] = []
                for item in items:
                    following = visit(item, ahead)
                    if _conflict(total.tail, following.head):
                        steps.append(Barrier())
                        total = _then(total, _BARRIER)
                    steps.append(following.stmt)
                    total = _then(total, following)
                return replace(total, stmt=seq(*steps))
            case Produce() | Pragma():
                if isinstance(stmt, Produce) and stmt.ahead:
                    ahead += stmt.buffers
                inner = visit(stmt.body, ahead)
                return replace(inner, stmt=replace(stmt, body=inner.stmt))
            case If(condition, body, otherwise):
                a, b = (closed(visit(branch, ahead)) for branch in (body, otherwise))
                made = If(condition, a.stmt, b.stmt)
                return _Synced(
                    made, own | a.head | b.head, own | a.tail | b.tail, a.has_barrier and b.has_barrier
                )
            case For(_, extent, _, body):
                inner = visit(body, ahead)
                inner = replace(
                    inner,
                    head=_across_iterations(inner.head, ahead),
                    tail=_across_iterations(inner.tail, ahead),
                )
                inner = _ended(inner) if _conflict(inner.tail, inner.head) else closed(inner)
                has_barrier = inner.has_barrier and (constant(extent) or 0) > 0
                return _Synced(
                    replace(stmt, body=inner.stmt), own | inner.head, own | inner.tail, has_barrier
                )
        return _Synced(stmt, own, own, isinstance(stmt, Barrier))

    def closed(inner: _Synced) -> _Synced:
        open_ended = any(find(inner.stmt, Barrier)) and not isinstance(items_of(inner.stmt)[-1], Barrier)
        return _ended(inner) if close_loops and open_ended else inner

    return visit(kernel, ()).stmt


_BARRIER = _Synced(Barrier(), _NONE, _NONE, True)


def _then(a: _Synced, b: _Synced) -> _Synced:
    head, tail = a.head if a.has_barrier else a.head | b.head, b.tail if b.has_barrier else a.tail | b.tail
    return _Synced(a.stmt, head, tail, a.has_barrier or b.has_barrier)


def _ended(inner: _Synced) -> _Synced:
    return replace(_then(inner, _BARRIER), stmt=seq(inner.stmt, Barrier()))


def _own(stmt: Stmt, ahead: tuple[Buffer, ...]) -> _Accesses:
    written = {target.buffer for target in stmt.targets} if isinstance(stmt, Store) else set()
    touched = {
        buffer for expr in own_expressions(stmt) for buffer in expr.buffers if buffer.scope == "shared"
    }
    return frozenset(("read" if b not in written else "ahead" if b in ahead else "write", b) for b in touched)


def _across_iterations(accesses: _Accesses, ahead: tuple[Buffer, ...]) -> _Accesses:
    """Between iterations of its own loop, a write ahead is a write like any other."""
    return frozenset(("write" if kind == "ahead" and b not in ahead else kind, b) for kind, b in accesses)


def _conflict(earlier: _Accesses, later: _Accesses) -> bool:
    opposite = {"read": "write", "write": "read"}
    return any((opposite.get(kind), buffer) in later for kind, buffer in earlier)
