"""Index arithmetic is exact only within 64 bits. This finds the preconditions on sizes that ensure it."""

from collections.abc import Iterator

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INDEX, LIMITS
from tilewright.ir.facts import Facts, Interval
from tilewright.ir.function import Size
from tilewright.ir.text import expr_text
from tilewright.te.tensor.operations import ComputeOp

# No array is larger. An expression that fits with all sizes this large needs no check.
_LARGEST_SIZE = 1 << 40


class _Plausible(Facts):
    """Treats loaded values as small, since the bounds checks deal with indices that come from data."""

    def structural_interval(self, expr: ir.Expr) -> Interval:
        if isinstance(expr, ir.Var) and not expr.loop:
            return -_LARGEST_SIZE, _LARGEST_SIZE
        return (0, 1) if isinstance(expr, ir.Cast) else super().structural_interval(expr)


def overflow_limits(op: ComputeOp) -> Iterator[Size]:
    positions: dict[ir.Var, ir.Expr] = {}
    for axis, start, extent in op.ranges:
        absolute = ir.substituting(positions)
        positions[axis.node] = ir.binary(
            "+", absolute(start), ir.Var(axis.name, loop=True, limit=absolute(extent))
        )
    absolute, plausible, bounds = ir.substituting(positions), _Plausible(), dict[ir.Expr, ir.Expr]()
    least, most = LIMITS[INDEX]
    for node in ir.nodes(op.expressions):
        if isinstance(node, ir.Binary) and node.dtype == INDEX and node.op in ("+", "-", "*", "<<"):
            low, high = plausible.interval(absolute(node))
            if low < least or high > most:
                yield Size(
                    ir.binary("-", most, _bound(absolute(node), bounds)),
                    f"{expr_text(node)} in {op.name} must fit in 64 bits, unless astype makes it wrap",
                )


def _bound(node: ir.Expr, bounds: dict[ir.Expr, ir.Expr]) -> ir.Expr:
    """A bound on its absolute value, in terms of the sizes."""

    def of(part: ir.Expr) -> ir.Expr:
        return bounds.get(part) or bounds.setdefault(part, _bound(part, bounds))

    match node:
        case ir.Const(value):
            return ir.const(abs(value))
        case ir.Var(limit=ir.Expr() as extent) | ir.Binary("%" | "rem", _, extent):
            return ir.binary("-", of(extent), 1)
        case ir.Var(loop=False):
            return ir.binary("max", node, ir.binary("-", 0, node))
        case ir.Binary("<<", a, b):
            return ir.Binary("<<", of(a), ir.binary("min", of(b), 63))
        case ir.Binary("+" | "-" | "|" | "^" | "&" | "*" as op, a, b):
            return ir.Binary("*" if op == "*" else "+", of(a), of(b))
        case ir.Binary("//" | "div" | ">>" as op, a, b):
            return ir.Binary(op, of(a), b) if (ir.constant(b) or 0) > 0 else of(a)
        case ir.Binary(_, a, b) | ir.Select(_, a, b):
            return ir.Binary("max", of(a), of(b))
    return ir.ONE
