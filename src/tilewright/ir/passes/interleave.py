"""Loop distribution: moves a loop of independent iterations inwards, to surround each statement.

A buffer whose contents differ between the iterations gains a dimension. A statement that is the same in
all of them runs once, which is how virtual threads come to share a fetch.
"""

from dataclasses import replace

from tilewright.ir.expr import Buffer, Expr, Load, redirecting
from tilewright.ir.stmt import (
    VIRTUAL,
    Allocate,
    For,
    If,
    Stmt,
    Store,
    find,
    map_loops,
    own_expressions,
    parts,
    with_buffers,
    with_parts,
)


def interleave_virtual_threads(stmt: Stmt) -> Stmt:
    def rule(loop: For) -> Stmt:
        return interleave(replace(loop, kind="unrolled"), innermost=False)

    return map_loops(stmt, rule, VIRTUAL)


def interleave(loop: For, innermost: bool) -> Stmt:
    """`innermost` puts the new dimension last, where a vector's lanes lie side by side."""
    wider = {buffer: _widened(buffer, loop.extent, innermost) for buffer in _differing(loop)}

    def moved(load: Load) -> Load:
        return Load(wider[load.buffer], (*load.indices, loop.var) if innermost else (loop.var, *load.indices))

    def depends(node: Stmt) -> bool:
        return any(loop.var in expr.variables for expr in own_expressions(node))

    def sink(node: Stmt) -> Stmt:
        # A guard stays with its store, and a vector loop stays whole.
        atomic = isinstance(node, For) and node.kind == "vectorized"
        atomic |= isinstance(node, If) and isinstance(node.body, Store)
        if any(map(depends, find(node, Stmt) if atomic else [node])):
            return replace(loop, body=node, label=None)
        return with_parts(node, sink)

    return sink(with_buffers(loop.body, wider, redirecting(wider, moved)))


def _widened(buffer: Buffer, extent: Expr, innermost: bool) -> Buffer:
    if not innermost:
        return replace(buffer, shape=(extent, *buffer.shape))
    shifted = tuple((dimension + 1, factor, offset) for dimension, factor, offset in buffer.alignments)
    return replace(buffer, shape=(*buffer.shape, extent), alignments=shifted)


def _differing(loop: For) -> set[Buffer]:
    """The buffers made inside the loop whose contents depend on its variable."""
    own = {node.buffer for node in find(loop.body, Allocate)}
    found: set[Buffer] = set()

    def visit(node: Stmt, differs: bool) -> None:
        differs |= any(loop.var in expr.variables or expr.buffers & found for expr in own_expressions(node))
        if differs and isinstance(node, Store):
            found.update(target.buffer for target in node.targets if target.buffer in own)
        for part in parts(node):
            visit(part, differs)

    before = -1
    while own and before < len(found):
        before = len(found)
        visit(loop.body, False)
    return found
