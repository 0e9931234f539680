"""Finds the reads of a program's definition that are out of bounds, or may be for some sizes."""

import itertools
from collections.abc import Iterator, Sequence

from tilewright.errors import ScheduleError
from tilewright.ir import expr as ir
from tilewright.ir.function import Read
from tilewright.ir.regions import greatest
from tilewright.ir.simplify import Simplifier
from tilewright.ir.text import expr_text
from tilewright.ir.witness import check_read, is_arithmetic
from tilewright.te.lowering.graph import Graph
from tilewright.te.recurrence import ScanOp
from tilewright.te.schedule import Schedule
from tilewright.te.stage import Stage
from tilewright.te.tensor import ComputeOp

_MOST_CORNER_AXES = 5
_MOST_CONDITIONS = 8


def doubtful_reads(schedule: Schedule, graph: Graph, simplify: Simplifier) -> Iterator[Read]:
    """Raises on a read that is surely outside, and yields those that only a call's sizes can settle.

    It goes by what the user wrote: the stages that a schedule adds read no more than that.
    """
    for op in schedule.written:
        if isinstance(op, ComputeOp):
            for read in _reads(op, schedule[op], schedule, graph, simplify):
                if all(var.loop for e in [read.outside, *_limits(read)] for var in e.variables):
                    check_read(read, {})
                else:
                    _check_corners(read, simplify)
                    yield read


def _limits(read: Read) -> list[ir.Expr]:
    return [axis.limit for axis in read.axes if axis.limit]


def _reads(
    op: ComputeOp, stage: Stage, schedule: Schedule, graph: Graph, simplify: Simplifier
) -> Iterator[Read]:
    scan = graph.recurrent[stage].op if stage in graph.recurrent else None
    ranges = op.ranges
    if isinstance(scan, ScanOp):
        if not op.axis or ranges[0][2] is not scan.buffers[0].shape[0]:
            raise ScheduleError(
                f"{op.name} is part of {scan.name}, so its first dimension must be the scan's"
            )
        ranges[0] = op.axis[0], scan.start, scan.steps
    places: dict[ir.Var, ir.Expr] = {}
    axes: list[ir.Var] = []
    inhabited = []
    for axis, start, extent in ranges:
        extent = simplify(ir.substituting(places)(extent))
        axes.append(
            ir.loop_var(axis.name, extent if extent.fixed else greatest(extent, axes, simplify) or extent)
        )
        inhabited.append(ir.binary("<", axes[-1] if axes[-1].limit else 0, extent))
        places[axis.node] = ir.binary("+", ir.substituting(places)(start), axes[-1])
    placed = ir.substituting(places)
    where = op.fold.where if op.fold else ir.TRUE
    roots = [(value, (ir.conjunction([*inhabited, where]),)) for value in op.values]
    roots += [(where, (ir.conjunction(inhabited),))]
    roots += [(e, (ir.TRUE,)) for e in (op.fold.expressions if op.fold else ()) if e is not where]
    for load, conditions in _conditional_loads(roots):
        when = simplify(placed(ir.conjunction(conditions)))
        for dimension, (index, size) in enumerate(zip(load.indices, load.buffer.shape, strict=True)):
            index = simplify(placed(index))
            source = f"dimension {dimension} of {load.buffer.name}"
            if isinstance(scan, ScanOp) and dimension == 0:
                now = simplify(places[op.axis[0].node])
                if any(load.buffer is state.buffer for state in scan.state_placeholder):
                    size, source = now, f"the past of {load.buffer.name}"
                elif schedule.by_buffer[load.buffer] in graph.recurrent and index is not now:
                    raise ScheduleError(
                        f"{op.name} reads {load.buffer.name} at another step of {scan.name}; "
                        "only a state keeps its earlier steps, so make it one"
                    )
            beyond = ir.Binary("or", ir.binary("<", index, 0), ir.binary("<=", size, index))
            outside = simplify(ir.Binary("and", when, beyond))
            # What depends on data cannot be judged here.
            if outside is not ir.FALSE and is_arithmetic(outside) and is_arithmetic(index):
                used = tuple(
                    axis for axis in axes if axis.limit or axis in outside.variables | index.variables
                )
                if all(axis.limit for axis in used):
                    yield Read(op.name, source, used, outside, index, size)


def _conditional_loads(
    roots: Sequence[tuple[ir.Expr, tuple[ir.Expr, ...]]],
) -> Iterator[tuple[ir.Load, tuple[ir.Expr, ...]]]:
    """Each read, with the conditions under which it happens."""
    seen = set()
    stack = list(roots)
    while stack:
        node, conditions = item = stack.pop()
        if item in seen or not node.buffers or len(conditions) > _MOST_CONDITIONS:
            continue
        seen.add(item)
        if isinstance(node, ir.Load):
            yield node, conditions
        eager = ir.eager_children(node)
        stack += [(child, conditions) for child in eager]
        if len(eager) < len(node.children) and not eager[0].buffers:
            tests = [eager[0], ir.negation(eager[0])][isinstance(node, ir.Binary) and node.op == "or" :]
            stack += [
                (child, (*conditions, test)) for child, test in zip(node.children[1:], tests, strict=False)
            ]


def _check_corners(read: Read, simplify: Simplifier) -> None:
    """Raises if the read is outside at a corner of its domain whatever the sizes are."""
    inhabited = simplify.assuming(
        simplify(ir.conjunction(ir.binary("<", 0, limit) for limit in _limits(read)))
    )
    axes = [axis for axis in read.axes if axis in read.outside.variables | read.index.variables]
    if any(simplify.proves("<=", limit, 0) for limit in _limits(read)) or len(axes) > _MOST_CORNER_AXES:
        return
    for corner in itertools.product(*[(ir.ZERO, ir.binary("-", axis.limit or 0, 1)) for axis in axes]):
        there = ir.substituting(dict(zip(axes, corner, strict=True)))
        if inhabited(there(read.outside)) is ir.TRUE:
            index, extent = (expr_text(inhabited(there(expr))) for expr in (read.index, read.extent))
            raise read.error(index, extent, axes)
