"""Index arithmetic is exact only while it fits in 64 bits. This finds what a call must meet for that."""

from collections.abc import Iterator

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INDEX, LIMITS
from tilewright.ir.function import Size
from tilewright.ir.simplify import Simplifier
from tilewright.ir.text import expr_text
from tilewright.te.tensor import ComputeOp

# Sizes are at most this, being those of memory. What fits with them all so large needs no check.
_LARGEST_SIZE = 1 << 40


def overflow_limits(op: ComputeOp) -> Iterator[Size]:
    bounds: dict[ir.Expr, ir.Expr] = {a.node: n for a, n in zip(op.axis, op.buffers[0].shape, strict=True)}
    ends = zip(op.fold.axes, op.fold.starts, op.fold.extents, strict=True) if op.fold else ()
    simplify = Simplifier()
    for axis, start, extent in ends:
        if start.fixed and extent.fixed:
            bounds[axis.node] = simplify(
                ir.binary("max", ir.binary("+", start, extent), ir.binary("-", 0, start))
            )
    grown: list[ir.Expr] = []
    for node in ir.nodes(op.expressions):
        if node.dtype == INDEX and node not in bounds:
            bounds[node] = _bound(node, bounds)
            if isinstance(node, ir.Binary) and node.op in ("+", "-", "*", "<<"):
                grown.append(node)
    worst: dict[ir.Expr, int] = {}
    for node in ir.nodes(bounds[each] for each in grown):
        worst[node] = _at_largest(node, worst)
    for node in grown:
        if worst[bounds[node]] > LIMITS[INDEX][1]:
            yield Size(
                ir.binary("-", LIMITS[INDEX][1], bounds[node]),
                f"{expr_text(node)} in {op.name} must fit in 64 bits, unless astype makes it wrap",
            )


def _bound(node: ir.Expr, bounds: dict[ir.Expr, ir.Expr]) -> ir.Expr:
    """Of its absolute value. Data counts as small: an index that is read is the program's own affair."""
    match node:
        case ir.Const(value):
            return ir.const(abs(value))
        case ir.Var(loop=False):
            return ir.binary("max", node, ir.binary("-", 0, node))
        case ir.Binary("+" | "-" | "|" | "^" | "&" | "*" | "<<" as op, a, b):
            shift = ir.binary("min", bounds[b], 63)
            return (
                ir.Binary("<<", bounds[a], shift)
                if op == "<<"
                else ir.Binary("*" if op == "*" else "+", bounds[a], bounds[b])
            )
        case ir.Binary("%" | "rem", _, b):
            return bounds[b]
        case ir.Binary("//" | "div" | ">>", a, b):
            return (
                ir.Binary("//" if node.op == "div" else node.op, bounds[a], b)
                if (ir.constant(b) or 0) > 0
                else bounds[a]
            )
        case ir.Binary(_, a, b) | ir.Select(_, a, b):
            return ir.Binary("max", bounds[a], bounds[b])
    return ir.ONE


def _at_largest(node: ir.Expr, worst: dict[ir.Expr, int]) -> int:
    if isinstance(node, ir.Binary) and node.dtype == INDEX:
        a, b = worst[node.a], worst[node.b]
        capped = {"*": a * b, "<<": a << min(b, 63), "+": a + b, "-": a + b}.get(node.op, max(a, b))
        return min(capped, 1 << 64)
    return abs(int(node.value)) if isinstance(node, ir.Const) and node.dtype == INDEX else _LARGEST_SIZE
