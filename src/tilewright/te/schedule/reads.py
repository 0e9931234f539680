"""Sorts a program's reads by when their bounds can be settled: now, at each call, or only in the kernel.

Only the user's definitions are examined, since the stages that a schedule adds read no more than those.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tilewright.core.errors import ScheduleError
from tilewright.ir import expr as ir
from tilewright.ir.bounds_check import Prover, check_read, is_arithmetic
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.function import Read
from tilewright.ir.linear import linear
from tilewright.ir.regions import greatest
from tilewright.ir.simplify import Simplifier
from tilewright.ir.text import expr_text
from tilewright.te.tensor.operations import ComputeOp, Operation
from tilewright.te.tensor.recurrence import ScanOp

MAX_CORNER_AXES = 5
# The paths through nested conditions can be exponentially many, so a deeper read keeps only its innermost.
MAX_CONDITIONS = 8
MAX_INNERMOST_CONDITIONS = 3
# A read that takes longer than this to decide is left to the kernel.
MAX_BOXES = 256


@dataclass(frozen=True)
class Bound:
    """One index of a read must be from 0 to below `extent`. `source` names that dimension in messages."""

    load: ir.Load
    dimension: int
    extent: ir.Expr
    source: str


@dataclass
class Reads:
    """What is left once the reads that are always in bounds have been proved so."""

    build_errors: list[str] = field(default_factory=list)
    """One for each read that is certainly out of bounds."""
    at_call: list[Read] = field(default_factory=list)
    in_kernel: dict[ComputeOp, list[Bound]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Path:
    """The conditions on axes and sizes under which an expression is evaluated."""

    domain: ir.Expr
    conditions: tuple[ir.Expr, ...] = ()
    complete: bool = True
    """False if there are others, such as those on data. The expression may then be evaluated less often."""
    deep: bool = False


def sort_reads(ops: Sequence[Operation]) -> Reads:
    """`ops` has producers before their consumers."""
    sizes = [extent for op in ops for buffer in op.buffers for extent in buffer.shape]
    sizes += [op.steps for op in ops if isinstance(op, ScanOp)]
    facts = [linear(size) for size in dict.fromkeys(sizes) if size.variables]
    simplify, prove = Simplifier(facts), Prover(facts)
    scans = _scans_by_buffer(ops)
    reads = Reads()
    for op in (op for op in ops if isinstance(op, ComputeOp)):
        try:
            for bound, read, complete in _unproved(op, scans, simplify):
                is_settled = _settle(read, complete, reads.at_call, simplify)
                if not is_settled and prove(read.outside) is not ir.FALSE:
                    reads.in_kernel.setdefault(op, []).append(bound)
        except ScheduleError as error:
            reads.build_errors.append(str(error))
    return reads


def _settle(read: Read, complete: bool, at_call: list[Read], simplify: Simplifier) -> bool:
    """Whether the read is proved now, or added to `at_call`. Raises if it is surely out of bounds."""
    if not (is_arithmetic(read.outside) and is_arithmetic(read.index) and all(a.limit for a in read.axes)):
        return False
    # A device may round floats otherwise than NumPy does, by a fused multiply-add for one.
    exact = all(node.dtype not in FLOATS for node in ir.nodes([read.outside]))
    if all(var.loop for expr in [read.outside, *_limits(read)] for var in expr.variables):
        # Unless the path is complete, a point that is out of bounds may never be reached.
        with suppress(OverflowError, *(() if complete else (ScheduleError,))):
            return check_read(read, {}, MAX_BOXES) and exact
        return False
    if complete:
        _check_corners(read, simplify)
    if complete and exact:
        at_call.append(read)
    return complete and exact


def _limits(read: Read) -> list[ir.Expr]:
    return [axis.limit for axis in read.axes if axis.limit]


def _scans_by_buffer(ops: Sequence[Operation]) -> dict[ir.Buffer, ScanOp]:
    """The scan of each tensor that is computed step by step: an update, or one that depends on a state."""
    found: dict[ir.Buffer, ScanOp] = {}
    for scan in (op for op in ops if isinstance(op, ScanOp)):
        inside = {tensor.buffer for tensor in scan.state_placeholder + scan.update}
        for op in (op for op in ops if isinstance(op, ComputeOp)):
            if not inside.isdisjoint([*op.buffers, *(tensor.buffer for tensor in op.input_tensors)]):
                inside.update(op.buffers)
                found |= dict.fromkeys(op.buffers, scan)
    return found


def _unproved(
    op: ComputeOp, scans: dict[ir.Buffer, ScanOp], simplify: Simplifier
) -> Iterator[tuple[Bound, Read, bool]]:
    """Each index that the simplifier cannot prove, and whether its `Read` has all of its conditions."""
    ranges = op.ranges
    if scan := scans.get(op.buffers[0]):
        if not op.axis or ranges[0][2] is not scan.buffers[0].shape[0]:
            raise ScheduleError(
                f"{op.name} is part of {scan.name}, so its first dimension must be the scan's"
            )
        ranges[0] = op.axis[0], scan.start, scan.steps
    positions: dict[ir.Var, ir.Expr] = {}
    axes: list[ir.Var] = []
    in_range = []
    for axis, start, extent in ranges:
        extent = simplify(ir.substituting(positions)(extent))
        axes.append(
            ir.loop_var(axis.name, extent if extent.fixed else greatest(extent, axes, simplify) or extent)
        )
        in_range.append(ir.binary("<", axes[-1] if axes[-1].limit else 0, extent))
        positions[axis.node] = ir.binary("+", ir.substituting(positions)(start), axes[-1])
    placed = ir.substituting(positions)

    def resolve(expr: ir.Expr) -> ir.Expr:
        return simplify(placed(expr))

    for load, path in _conditional_loads(_roots(op, in_range, resolve), resolve):
        when = simplify(ir.conjunction([path.domain, *path.conditions]))
        for dimension, (index, size) in enumerate(zip(load.indices, load.buffer.shape, strict=True)):
            index = resolve(index)
            source = f"dimension {dimension} of {load.buffer.name}"
            if scan and dimension == 0:
                if any(load.buffer is state.buffer for state in scan.state_placeholder):
                    size, source = op.axis[0].node, f"the past of {load.buffer.name}"
                elif load.buffer in scans and index is not resolve(op.axis[0].node):
                    raise ScheduleError(
                        f"{op.name} reads {load.buffer.name} at another step of {scan.name}; "
                        "only a state keeps its earlier steps, so make it one"
                    )
            beyond = ir.Binary("or", ir.binary("<", index, 0), ir.binary("<=", resolve(size), index))
            if (outside := simplify(ir.Binary("and", when, beyond))) is not ir.FALSE:
                used = tuple(a for a in axes if a.limit or a in outside.variables | index.variables)
                read = Read(op.name, source, used, outside, index, resolve(size))
                yield Bound(load, dimension, size, source), read, path.complete


def _roots(op: ComputeOp, in_range: Sequence[ir.Expr], resolve: ir.Rewriter) -> list[tuple[ir.Expr, _Path]]:
    """The op's expressions. `in_range` has a condition for each axis, which holds within its range."""

    def under(conditions: Sequence[ir.Expr]) -> _Path:
        domain, complete = _known_part(resolve(ir.conjunction(conditions)))
        return _Path(domain, complete=complete)

    if not (fold := op.fold):
        return [(value, under(in_range)) for value in op.values]
    roots = [(value, under([*in_range, fold.where])) for value in op.values]
    roots += [(fold.where, under(in_range))]
    return roots + [(expr, under([])) for expr in (*fold.starts, *fold.extents, *fold.init)]


def _known_part(condition: ir.Expr) -> tuple[ir.Expr, bool]:
    """What a condition says of axes and sizes alone, and whether that is all of it."""
    parts = ir.conjuncts(condition)
    known = [part for part in parts if is_arithmetic(part)]
    return ir.conjunction(known), len(known) == len(parts)


def _conditional_loads(
    roots: Collection[tuple[ir.Expr, _Path]], resolve: ir.Rewriter
) -> Iterator[tuple[ir.Load, _Path]]:
    """Each read, once for each path to it."""
    seen = set()
    stack = list(roots)
    while stack:
        node, path = item = stack.pop()
        if item in seen or not node.buffers:
            continue
        seen.add(item)
        if isinstance(node, ir.Load):
            yield node, path
        eager = ir.eager_children(node)
        stack += [(child, path) for child in eager]
        if len(eager) < len(node.children):
            tests = [eager[0], ir.negation(eager[0])]
            if isinstance(node, ir.Binary) and node.op == "or":
                tests.reverse()
            for child, test in zip(node.children[1:], tests, strict=False):
                if child.buffers:
                    stack.append((child, _narrowed(path, resolve(test))))


def _narrowed(path: _Path, test: ir.Expr) -> _Path:
    known, complete = _known_part(test)
    conditions = path.conditions if known is ir.TRUE else (*path.conditions, known)
    if path.deep or len(conditions) > MAX_CONDITIONS:
        return _Path(path.domain, conditions[-MAX_INNERMOST_CONDITIONS:], complete=False, deep=True)
    return _Path(path.domain, conditions, path.complete and complete)


def _check_corners(read: Read, simplify: Simplifier) -> None:
    """Raises if the read is outside at a corner of its domain whatever the sizes are."""
    in_range = simplify.assuming(
        simplify(ir.conjunction(ir.binary("<", 0, limit) for limit in _limits(read)))
    )
    axes = [axis for axis in read.axes if axis in read.outside.variables | read.index.variables]
    if any(simplify.proves("<=", limit, 0) for limit in _limits(read)) or len(axes) > MAX_CORNER_AXES:
        return
    for corner in itertools.product(*[(ir.ZERO, ir.binary("-", axis.limit or 0, 1)) for axis in axes]):
        there = ir.substituting(dict(zip(axes, corner, strict=True)))
        if in_range(there(read.outside)) is ir.TRUE:
            index, extent = (expr_text(in_range(there(expr))) for expr in (read.index, read.extent))
            raise read.error(index, extent, axes)
