"""Writes bounds checks into an op's definition, where every schedule then carries them along.

A read `A[J[i]]` becomes `if_then_else(uint64(J[i]) < n, A[J[i]], out_of_bounds())`. So it is checked just
where it happens, and against the shape that the user gave A, even if A is later inlined or cached in parts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.ir import expr as ir
from tilewright.ir.bounds_check import is_arithmetic
from tilewright.ir.dtypes import FLOATS, INDEX, LIMITS
from tilewright.ir.facts import Facts, Interval
from tilewright.ir.linear import linear
from tilewright.ir.simplify import Simplifier
from tilewright.te.schedule.reads import Bound
from tilewright.te.tensor.expr import allow_depth
from tilewright.te.tensor.operations import ComputeOp

MAX_SIZE = 1 << 40
MAX_INDEX = 1 << 62
# An index in this range is in bounds just if its low 64 bits are.
_UNAMBIGUOUS = (MAX_INDEX - (1 << 64), (1 << 64) - 1)
_REMEDY = "correct the data that the index comes from, or guard the read with te.if_then_else"

_Check = tuple[ir.Expr, str, tuple[ir.Expr, ir.Expr]]
"""A condition, and the message and details of the fault where it does not hold."""


def with_checks(op: ComputeOp, bounds: Sequence[Bound]) -> ComputeOp:
    magnitudes = _Magnitudes(op)
    by_load: dict[ir.Expr, list[Bound]] = {}
    for bound in dict.fromkeys(bounds):
        by_load.setdefault(bound.load, []).append(bound)
    checked: dict[ir.Expr, ir.Expr] = {}
    for node in ir.nodes(op.expressions):
        new = ir.with_children(node, [checked[child] for child in node.children])
        allow_depth(new.depth)
        checks = [
            check
            for bound in by_load.get(node, ())
            for check in _index_checks(op.name, bound, new.children[bound.dimension], magnitudes)
        ]
        checked[node] = _guarded(new, checks)
    values, fold = [checked[value] for value in op.values], op.fold and op.fold.rewritten(checked.__getitem__)
    if fold:
        extents = [
            _guarded(extent, list(_range_checks(op, axis.node, extent, bounds, magnitudes)))
            for axis, extent in zip(fold.axes, fold.extents, strict=True)
        ]
        fold = replace(fold, extents=tuple(extents))
    return op.redefined(values, fold)


def _guarded(value: ir.Expr, checks: Sequence[_Check]) -> ir.Expr:
    """One branch tests all the checks together. Only if it fails are they tested one by one."""
    if not checks:
        return value
    *earlier, (_, message, details) = checks
    fault: ir.Expr = ir.Fault(message, details, value.dtype)
    for condition, message, details in reversed(earlier):
        fault = ir.Select(condition, fault, ir.Fault(message, details, value.dtype))
    return ir.Select(ir.conjunction(condition for condition, _, _ in checks), value, fault)


def _index_checks(reader: str, bound: Bound, index: ir.Expr, magnitudes: Facts) -> Iterator[_Check]:
    start, source = f"{_literal(reader)} reads out of bounds", _literal(bound.source)
    for condition in _no_overflow(index, _UNAMBIGUOUS, magnitudes):
        message = f"{start}: an index into {source} is NaN, or too large for its integer type; {_REMEDY}"
        yield condition, message, (ir.ZERO, ir.ZERO)
    # As an unsigned number a negative index is a large one, so one comparison covers both ends.
    unsigned = _computed_in(index, "uint64")
    message = f"{start}: index {{}}, and {source} has {{}} elements; {_REMEDY}"
    yield ir.Binary("<", unsigned, ir.Cast(bound.extent, "uint64")), message, (index, bound.extent)


def _range_checks(
    op: ComputeOp, axis: ir.Var, extent: ir.Expr, bounds: Sequence[Bound], magnitudes: Facts
) -> Iterator[_Check]:
    """Fails a range that is longer than what it indexes, as a bad row pointer could take days to run."""
    assert op.fold
    if is_arithmetic(extent):
        return
    start = f"{_literal(op.name)} reads out of bounds: the range of its axis {_literal(axis.name)}"
    remedy = "correct the data that the range comes from"
    for condition in _no_overflow(extent, LIMITS[INDEX], magnitudes):
        yield condition, f"{start} is NaN, or too large for its integer type; {remedy}", (ir.ZERO, ir.ZERO)
    # What is evaluated for every value of the axis: the ranges inside it, or else `where`, or else the terms.
    inner = [each for each in op.fold.extents if axis in each.variables]
    roots = inner or (op.values if op.fold.where is ir.TRUE else [op.fold.where])
    always_read = set(ir.nodes(roots, ir.eager_children))
    # Unlike a loop's variable, a reduce axis may be negative.
    signed = {each.node: ir.Var(each.name) for each in op.fold.axes}
    for bound in (each for each in bounds if each.load in always_read):
        index = Simplifier()(ir.substituting(signed)(bound.load.indices[bound.dimension]))
        if linear(index).stride(signed[axis]):
            message = f"{start} has {{}} values, and {_literal(bound.source)} has {{}} elements; {remedy}"
            yield ir.binary("<=", extent, bound.extent), message, (extent, bound.extent)
            return


def _no_overflow(index: ir.Expr, safe: Interval, magnitudes: Facts) -> Iterator[ir.Expr]:
    """The conditions under which the integer that a kernel computes is the one that the program means."""

    def operands(node: ir.Expr) -> Sequence[ir.Expr]:
        exact = _is_polynomial(node) or (isinstance(node, ir.Cast) and node.value.dtype not in FLOATS)
        return node.children if exact else ()

    for node in ir.nodes([index], operands):
        if isinstance(node, ir.Cast) and node.value.dtype in FLOATS and node.dtype != "bool":
            least, most = LIMITS[node.dtype]
            yield _between(least - 1, node.value, most + 1)
        if isinstance(node, ir.Cast) and (node.value.dtype, node.dtype) == ("uint64", INDEX):
            yield ir.Binary("<", node.value, ir.const(MAX_INDEX, "uint64"))
    low, high = magnitudes.interval(index)
    if low < safe[0] or high > safe[1]:
        # Floats do not wrap, and are near enough to tell whether the integers have.
        yield _between(-MAX_INDEX, _computed_in(index, "float64"), MAX_INDEX)


def _between(low: float, value: ir.Expr, high: float) -> ir.Expr:
    least, most = (ir.const(float(end), value.dtype) for end in (low, high))
    return ir.Binary("and", ir.Binary("<", least, value), ir.Binary("<", value, most))


def _is_polynomial(node: ir.Expr) -> bool:
    return isinstance(node, ir.Binary) and node.op in ("+", "-", "*")


def _computed_in(index: ir.Expr, dtype: str) -> ir.Expr:
    """The outermost sums and products of an index, in a type whose overflow is defined."""

    def is_open(node: ir.Expr) -> bool:
        return _is_polynomial(node) and node.dtype == INDEX

    done: dict[ir.Expr, ir.Expr] = {}
    for node in ir.nodes([index], lambda node: node.children if is_open(node) else ()):
        if is_open(node):
            done[node] = ir.with_children(node, [done[child] for child in node.children])
        else:
            done[node] = ir.Cast(node.value if isinstance(node, ir.Cast) else node, dtype)
    return done[index]


def _literal(name: str) -> str:
    """Escapes a name for `str.format`."""
    return name.replace("{", "{{").replace("}", "}}")


class _Magnitudes(Facts):
    """Data may be anything that its type allows, while sizes are those of memory."""

    def __init__(self, op: ComputeOp) -> None:
        super().__init__()
        self._starts = {axis.node: start for axis, start, _ in op.ranges}

    def structural_interval(self, expr: ir.Expr) -> Interval:
        if isinstance(expr, ir.Var) and expr.dtype == INDEX:
            low, high = self.interval(self._starts.get(expr, ir.ZERO))
            return low - MAX_SIZE, high + MAX_SIZE
        return super().structural_interval(expr)
