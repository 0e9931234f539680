"""Applies the pragma `in_place`: a temporary is kept in the elements that are computed from it.

A softmax then writes its exponentials to the output and divides them there, with one row less in the cache.
"""

from tilewright.ir.expr import ONE, Buffer, Expr, Load, Var, loads, redirecting, substituting
from tilewright.ir.stmt import (
    BLOCKS,
    THREADS,
    Allocate,
    For,
    Pragma,
    Produce,
    Stmt,
    Store,
    expressions,
    find,
    items_of,
    seq,
    transform,
    with_buffers,
)


def compute_in_place(stmt: Stmt) -> Stmt:
    def without_pragma(node: Stmt) -> Stmt:
        return node.body if isinstance(node, Pragma) and node.key == "in_place" else node

    if not any(each.key == "in_place" for each in find(stmt, Pragma)):
        return stmt
    return transform(seq(*map(_in_root_stage, items_of(stmt))), without_pragma)


def _in_root_stage(stage: Stmt) -> Stmt:
    """Within another stage, or on a GPU, several threads may compute the same elements."""
    if not isinstance(stage, Produce) or any(each.kind in BLOCKS + THREADS for each in find(stage, For)):
        return stage
    results = stage.buffers

    def rule(node: Stmt) -> Stmt:
        for position, item in enumerate(items := items_of(node)):
            if _is_asked(item) and (moved := _moved(items, position, results)):
                return moved
        return node

    return transform(stage, rule)


def _is_asked(stmt: Stmt) -> bool:
    return isinstance(stmt, Pragma) and (bool(stmt.value) if stmt.key == "in_place" else _is_asked(stmt.body))


def _moved(items: tuple[Stmt, ...], position: int, results: tuple[Buffer, ...]) -> Stmt | None:
    """The statements without one of their temporaries, if the loop nest at `position` allows that."""
    inner, extents = items[position], {}
    while isinstance(inner, For | Pragma):
        if isinstance(inner, For) and inner.extent is not ONE:
            extents[inner.var] = inner.extent
        inner = inner.body
    if not isinstance(inner, Store) or len(inner.targets) > 1 or inner.targets[0].buffer not in results:
        return None
    [target], reads = inner.targets, set(loads(inner.values))
    if any(each.buffer is target.buffer for each in reads) or not _is_each_once(target, extents):
        return None
    for start, item in enumerate(items[:position]):
        if not isinstance(item, Allocate) or item.buffer.dtype != target.dtype:
            continue
        own = [each for each in reads if each.buffer is item.buffer]
        if (
            len(own) == 1
            and _covers(own[0], extents)
            and not _uses(items[start:position], target.buffer)
            and not _uses(items[position + 1 :], item.buffer)
        ):
            return _redirected(seq(*items[:start], *items[start + 1 :]), own[0], target, extents)
    return None


def _is_each_once(access: Load, extents: dict[Var, Expr]) -> bool:
    """Whether each loop is one whole index, and is in no other."""
    varying = [index for index in access.indices if not index.variables.isdisjoint(extents)]
    return len(varying) == len(extents) and set(varying) == set(extents)


def _covers(read: Load, extents: dict[Var, Expr]) -> bool:
    """Whether the loops read every element of its buffer."""
    return _is_each_once(read, extents) and all(
        size is (extents.get(index, ONE) if isinstance(index, Var) else ONE)
        for index, size in zip(read.indices, read.buffer.shape, strict=True)
    )


def _uses(items: tuple[Stmt, ...], buffer: Buffer) -> bool:
    return any(buffer in expr.buffers for item in items for expr in expressions(item))


def _redirected(stmt: Stmt, read: Load, target: Load, extents: dict[Var, Expr]) -> Stmt:
    dimensions = {var: read.indices.index(var) for var in extents}

    def in_target(access: Load) -> Expr:
        return substituting({var: access.indices[at] for var, at in dimensions.items()})(target)

    return with_buffers(stmt, {read.buffer: target.buffer}, redirecting([read.buffer], in_target))
