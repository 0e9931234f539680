"""Adds the prefetch statements that `Stage.prefetch` asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.errors import ScheduleError
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import ITEM_BYTES
from tilewright.ir.regions import Span, region
from tilewright.ir.simplify import Simplifier
from tilewright.ir.stmt import For, Prefetch, Stmt, find, guarded, loop, seq, with_parts
from tilewright.te.schedule.stage import Stage
from tilewright.te.tensor.expr import IterVar

_LINE_BYTES = 64


def add_prefetches(
    program: Stmt, stages: Sequence[Stage], homes: Mapping[ir.Buffer, ir.Buffer], simplify: Simplifier
) -> Stmt:
    asked = {
        (stage, axis): n.prefetches
        for stage in stages
        for axis, n in stage.annotations.items()
        if n.prefetches
    }

    def visit(node: Stmt, around: Mapping[IterVar, ir.Var]) -> Stmt:
        if not isinstance(node, For) or not isinstance(node.label, tuple):
            return with_parts(node, lambda part: visit(part, around))
        stage, axis = node.label
        inside = {**around, axis: node.var}
        return with_requests(replace(node, body=visit(node.body, inside)), stage, axis, inside)

    def with_requests(site: For, stage: Stage, axis: IterVar, around: Mapping[IterVar, ir.Var]) -> Stmt:
        requests = []
        for tensor, distance, along in asked.get((stage, axis), ()):
            if along not in around:
                raise ScheduleError(
                    f"cannot prefetch {tensor.name} along axis {along.name}: "
                    f"it is no loop around axis {site.var.name} of {stage.name}"
                )
            buffer = homes.get(tensor.buffer, tensor.buffer)
            box = region(site.body, [buffer], {inner.var for inner in find(site.body, For)}, simplify)
            if box is None:
                raise ScheduleError(
                    f"cannot prefetch {tensor.name} along axis {site.var.name} of {stage.name}: "
                    "that loop does not read it from an argument or a root stage; prefetch one that it does"
                )
            later = ir.substituting({around[along]: ir.binary("+", around[along], distance)})
            requests.append(_requests(buffer, [Span(later(span.start), span.extent) for span in box], ()))
        return replace(site, body=seq(*requests, site.body))

    return visit(program, {}) if asked else program


def _requests(buffer: ir.Buffer, box: Sequence[Span], at: tuple[ir.Expr, ...]) -> Stmt:
    if not box:
        ends = zip(at, buffer.shape, strict=True)
        tests = [test for i, size in ends for test in (ir.binary("<=", 0, i), ir.binary("<", i, size))]
        return guarded(ir.conjunction(tests), Prefetch(ir.Load(buffer, at)))
    step = _LINE_BYTES // ITEM_BYTES[buffer.dtype] if len(box) == 1 else 1

    def inner(step_index: ir.Expr) -> Stmt:
        return _requests(buffer, box[1:], (*at, ir.affine(step_index, step, box[0].start)))

    return loop(
        "line" if len(box) == 1 else "row", Simplifier()(ir.ceil_div(box[0].extent, step)), "serial", inner
    )
